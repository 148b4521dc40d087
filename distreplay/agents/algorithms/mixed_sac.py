"""SAC on choices (Christodoulou 2019), and on choices beside continuous values (Delalleau et al. 2019)."""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from distreplay.agents.algorithms.q_agent import Critic, QAgent
from distreplay.agents.algorithms.sac_settings import MixedSettings
from distreplay.agents.base import Obs, Transitions, Update
from distreplay.agents.inputs import Packed
from distreplay.agents.mixed_actions import Draw, MixedActions
from distreplay.agents.networks.torsos import Torso, make_torso
from distreplay.agents.optimizers import Adam
from distreplay.core.spaces import Space


class SoftAgent(QAgent[Critic]):
    """SAC's losses for actions of any kind. The continuous values and the choices each have a temperature."""

    critic_parts: ClassVar[tuple[str, ...]] = (*QAgent.critic_parts, "log_temperature")
    settings: MixedSettings

    def __init__(
        self, settings: MixedSettings, obs: Space, actions: MixedActions, make_critic: Callable[[int], Critic]
    ) -> None:
        super().__init__(settings, obs, make_critic)
        self.actions = actions
        self.log_temperature = nn.Parameter(torch.full((2,), math.log(settings.temperature)), requires_grad=False)
        entropy = settings.target_entropy
        lr = settings.temperature_lr
        self.target_entropy = -actions.continuous if entropy is None or not actions.continuous else entropy
        self.optimizers["temperature"] = Adam([self.log_temperature], settings.lr if lr is None else lr)

    def make_critics(self, settings: MixedSettings, features: int, actions: MixedActions) -> Torso:
        return make_torso(settings, features + actions.continuous, actions.critic_outputs, settings.critics)

    def soft_value(self, critics: Torso, features: Tensor, draw: Draw) -> Tensor:
        """The soft value (B,) of a policy's draw."""
        q = self.actions.expected(critics(torch.cat([features, draw.unit], 1), "running"), draw).amin(0)
        return q + draw.entropy @ self.log_temperature.exp()

    def taken_value(self, critics: Torso, features: Tensor, action: Tensor, weights: Tensor | None) -> Tensor:
        """Each critic's value (critics, B) of actions as the env took them."""
        return self.actions.q(critics(torch.cat([features, self.actions.unit(action)], 1)), action, weights)

    def draw(self, out: Tensor, obs: Obs) -> Draw:
        """The policy that an actor's outputs give, within the masks."""
        return self.actions.draw(out, self.actions.legal(obs), self.actions.weights(obs))

    def improve_policy(self, critics: Torso, features: Tensor, out: Tensor, obs: Obs, share: Tensor) -> None:
        """Take a step for the actor and one for the temperatures. `share` is each row's weight in the losses."""
        draw = self.draw(out, obs)
        temperature = self.log_temperature.exp()
        loss = -(self.soft_value(critics, features, draw) * share).sum()
        self.optimizers["actor"].minimize(loss)
        entropy = draw.entropy.detach()
        most = draw.most_entropy
        wanted = torch.stack([torch.full_like(most, self.target_entropy), most * self.settings.choice_entropy], 1)
        self.optimizers["temperature"].step([share @ (entropy - wanted)])
        self.metrics["loss/actor"] = loss.detach()
        mean = share @ entropy / share.sum().clamp(min=1e-8)
        for index, (name, part) in enumerate((("", self.actions.box), ("choice_", self.actions.choices))):
            if part:
                self.metrics |= {f"agent/{name}temperature": temperature[index], f"agent/{name}entropy": mean[index]}


class MixedSAC(SoftAgent[Torso]):
    """What `sac` is for any action but one Box."""

    critic_parts = (*SoftAgent.critic_parts, "critic")

    def __init__(self, settings: MixedSettings, obs: Space, action: Space) -> None:
        actions = MixedActions(action)
        super().__init__(settings, obs, actions, lambda width: self.make_critics(settings, width, actions))
        self.actor = make_torso(settings, self.encoder.actor_width, actions.actor_outputs, hidden=settings.actor_layers)
        self.optimizers["actor"] = self.adam(self.actor, lr=settings.actor_lr)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        out = self.actor(self.encoder.actor_features(self.inputs.clean(obs)))
        return self.actions.act(out, self.actions.legal(obs), explore)

    def update(self, batch: Transitions) -> Update:
        obs, next_obs = self.inputs.augmented(batch)
        target = self.target(batch, next_obs)
        features = self.encoder(obs)
        q = self.q(features, batch.action, self.actions.weights(batch.obs))
        loss = ((q - target).square() * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        if self.due(self.settings.actor_every):
            features = features.detach()
            out = self.actor(self.encoder.for_actor(features))
            self.improve_policy(self.critic, features, out, batch.obs, batch.weight / len(target))
        return self.finish(q, target, loss)

    def q(self, features: Tensor, action: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.taken_value(self.critic, features, action, weights)

    def clean_q(self, obs: Obs, action: Tensor) -> Tensor:
        return self.q(self.encoder(self.inputs.clean(obs)), action, self.actions.weights(obs))

    @torch.no_grad()
    def target(self, batch: Transitions, next_obs: Packed) -> Tensor:
        draw = self.draw(self.actor(self.encoder.actor_features(next_obs)), batch.next_obs)
        value = self.soft_value(self.target_critic, self.target_encoder(next_obs), draw)
        return torch.addcmul(batch.reward, batch.discount, value)
