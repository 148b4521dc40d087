"""Base classes of the agents that learn a Q function: inputs, an encoder, a critic, and their target networks."""

import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from distreplay.agents.actions import BoxActions
from distreplay.agents.augment.pipeline import Augment
from distreplay.agents.base import Agent, Obs, Transitions, Update
from distreplay.agents.cameras import make_encoder
from distreplay.agents.choices import weighted
from distreplay.agents.critic_only import paths_under
from distreplay.agents.inputs import Inputs, Packed
from distreplay.agents.networks.dinov2 import Dinov2
from distreplay.agents.networks.encoders import OwnEncoder
from distreplay.agents.networks.features import FeatureEncoder
from distreplay.agents.networks.heads import q_values
from distreplay.agents.networks.torsos import Torso, make_torso
from distreplay.agents.optimizers import Adam, TargetNetworks, trainable
from distreplay.agents.rates import Rate
from distreplay.agents.settings import ActorCriticSettings, AgentSettings
from distreplay.core.schedule import Schedule
from distreplay.core.spaces import Space

Critic = TypeVar("Critic", bound=nn.Module)


class QAgent(Agent, Generic[Critic]):
    """A subclass implements `q`, `next_value`, `act` and `update`. Only the critic's loss trains the encoder."""

    critic_parts: ClassVar[tuple[str, ...]] = ("target_encoder", "target_critic")

    def __init__(self, settings: AgentSettings, obs: Space, make_critic: Callable[[int], Critic]) -> None:
        super().__init__()
        self.settings = settings
        self._periods = [settings.target_every, getattr(settings, "actor_every", 1)]  # and any other of `due`
        augment = Augment(settings.augment, obs, settings.image_layout, settings.images)
        settings.check_encoders(augment.images)  # for a user's subclass, whose settings have not checked them
        hidden = paths_under(settings.critic_only, obs)
        self.inputs = Inputs(augment, settings, obs.leaves.keys() - hidden)
        backbones: dict[str, Dinov2] = {}
        self.encoder: FeatureEncoder = (
            OwnEncoder(settings.encoder.name, settings.encoder.args, self.inputs.shapes)
            if settings.encoder.name
            else make_encoder(self.inputs, backbones)
        )
        if hidden:
            inputs = self.inputs.critic_only = Inputs(augment, settings, hidden)
            encoder = make_encoder(inputs, backbones)
            self.encoder.add_critic_only(encoder, actor_parts=len(self.inputs.shapes))
        self.critic = make_critic(self.encoder.width)
        self.targets = TargetNetworks()
        self.tau = Rate(settings.tau)
        self.target_encoder = self.targets.add(self.encoder)
        self.target_critic = self.targets.add(self.critic)
        self.optimizers["critic"] = self.adam(self.encoder, self.critic)

    def is_critic(self, name: str) -> bool:
        return super().is_critic(name) or name.startswith(("inputs.critic_only.", "encoder.critic_only."))

    def adam(self, *networks: nn.Module, lr: float | Schedule | None = None) -> Adam:
        """An optimiser for these networks, as the settings describe it. `lr` replaces theirs."""
        settings = self.settings
        rate = settings.lr if lr is None else lr
        return Adam(trainable(*networks), rate, settings.grad_clip, settings.weight_decay, settings.adam_eps)

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        """Each critic's value (critics, B) of actions as the env takes them."""
        raise NotImplementedError

    def next_value(self, next_obs: Packed) -> Tensor:
        """The value (B,) that the target bootstraps from."""
        raise NotImplementedError

    def clean_q(self, obs: Obs, action: Tensor) -> Tensor:
        """`q` of observations with no augmentation."""
        return self.q(self.encoder(self.inputs.clean(obs)), action)

    def branch_weights(self, obs: Obs) -> Tensor | None:
        """If `q` has a row for each branch of choices, their `Choices.weights`."""
        return None

    def action_value(self, obs: Obs, action: Tensor, memory: Tensor | None = None) -> Tensor:
        """Q (N,) of actions as the env takes them. A recurrent agent is given its memory from before `obs`."""
        return weighted(self.clean_q(obs, action), self.branch_weights(obs)).mean(0)

    @property
    def gives_first_priorities(self) -> bool:
        """Whether it has a `td_error` of its own, or what the one here calls.

        Not with a frozen encoder, which a worker would then run three times for each step.
        """
        if any(part.frozen for part in self.inputs.modules() if isinstance(part, Inputs)):
            return False
        names = "td_error", "q", "target", "next_value"
        own = {name for name in names if getattr(type(self), name) is not getattr(QAgent, name)}
        return "td_error" in own or ("q" in own and len(own) > 1)

    @torch.no_grad()
    def target(self, batch: Transitions, next_obs: Packed) -> Tensor:
        return torch.addcmul(batch.reward, batch.discount, self.next_value(next_obs))

    @torch.no_grad()
    def td_error(self, batch: Transitions) -> Tensor:
        q = self.clean_q(batch.obs, batch.action)
        errors = (q - self.target(batch, self.inputs.clean(batch.next_obs))).abs_()
        return weighted(errors, self.branch_weights(batch.obs)).mean(0)

    def preview(self, batch: Transitions) -> np.ndarray | None:
        return self.inputs.preview(batch.obs)

    def finish(self, q: Tensor, target: Tensor, loss: Tensor) -> Update:
        """End an update: count it, move the targets when they are due, and report.

        A loss that is not taken at every update is reported at its latest value.
        """
        self.updates.add_(1)
        if self.due(self.settings.target_every):
            self.targets.move(self.tau.value)
        q = q.detach()
        self.metrics.update({"loss/critic": loss.detach(), "agent/q": q.mean()})
        return Update((q - target).abs_().mean(0), dict(self.metrics))

    def phase(self) -> Hashable:
        count = int(self.updates)
        return tuple((count % every == 0, (count + 1) % every == 0) for every in self._periods)

    def period(self) -> int:
        return math.lcm(*self._periods)

    def due(self, every: int) -> bool:
        """Whether the count of updates is a multiple of `every`. From then on, `phase` tells such updates apart."""
        if every not in self._periods:
            self._periods.append(every)
        count: Any = self.updates.tolist()  # a trace would take `int` for a read that no phase covers
        return count % every == 0


class ActorCritic(QAgent[Torso]):
    """An actor and stacked critics, for Box actions.

    With `members` there are that many stacked actors, and critic c of member i is row c·members + i.
    """

    critic_parts: ClassVar[tuple[str, ...]] = (*QAgent.critic_parts, "critic")

    def __init__(self, settings: ActorCriticSettings, obs: Space, action: Space, members: int | None = None) -> None:
        actions = BoxActions(action.leaves[action.root])
        critics = settings.critics * (members or 1)
        outputs = settings.critic_outputs
        super().__init__(settings, obs, lambda width: make_torso(settings, width + actions.width, outputs, critics))
        self.actions = actions
        width = settings.actor_outputs * actions.width
        self.actor = make_torso(settings, self.encoder.actor_width, width, members, settings.actor_layers)
        self.optimizers["actor"] = self.adam(self.actor, lr=settings.actor_lr)

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        return q_values(self.critic, features, self.actions.from_env(action))

    def fit_critic(self, q: Tensor, target: Tensor, weight: Tensor, plus: Tensor | None = None) -> Tensor:
        """Take a step on the weighted squared error of `q` (..., B), and return that. `plus` is a loss to add."""
        error = q - target
        loss = (error * error * weight).mean()
        self.optimizers["critic"].minimize(loss if plus is None else loss + plus)
        return loss

    def fit_actor(self, losses: Tensor, weight: Tensor, plus: Tensor | None = None) -> None:
        """Take a step on the weighted mean of the rows' `losses` (..., B). `plus` is a loss to add."""
        loss = (losses * weight).mean()
        self.optimizers["actor"].minimize(loss if plus is None else loss + plus)
        self.metrics["loss/actor"] = loss.detach()
