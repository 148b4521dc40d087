"""XQC (Palenicek et al.): SAC with batch norm, normalised weights and categorical critics.

FlashSAC's changes to it are settings.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from distreplay.agents.algorithms.sac import SAC
from distreplay.agents.algorithms.xqc_settings import XQCSettings
from distreplay.agents.base import Obs, Transitions, Update
from distreplay.agents.networks.distributions import Categorical
from distreplay.agents.networks.heads import gaussian, output_for, squashed_sample
from distreplay.agents.rates import Rate
from distreplay.agents.returns import ReturnScale
from distreplay.core.spaces import Space

UNIT_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


class XQC(SAC):
    """Values, and so `agent/q` and the priorities, are in scaled rewards."""

    # Running statistics are the online critics' alone, so first priorities bootstrap from those.
    learner_only = ("target_encoder", "target_critic")
    critic_parts = (*SAC.critic_parts, "returns")
    settings: XQCSettings

    def __init__(self, settings: XQCSettings, obs: Space, action: Space) -> None:
        super().__init__(settings, obs, action)
        self.head = Categorical(settings.atoms, -settings.value_limit, settings.value_limit)
        self.returns = ReturnScale(settings.value_limit if settings.reward_scale == "bounded" else None)
        if settings.weight_norm:
            for torso in (self.actor, self.critic, self.target_critic):
                torso.normalize_weights()
            self.optimizers["actor"].after_step = partial(self.actor.normalize_weights, settings.scales_actor_output)
            self.optimizers["critic"].after_step = self.critic.normalize_weights
        if (deviation := settings.target_deviation) is not None:
            self.target_deviation = Rate(deviation)
            self._start_still(float(self.target_deviation.value))

    @torch.no_grad()
    def _start_still(self, deviation: float) -> None:
        """Give the actor a mean of zero and this deviation everywhere."""
        self.actor.start_at(0)
        _, bias = self.actor.last
        _, log_std = bias.chunk(2, -1)
        log_std.fill_(output_for(deviation, smooth=self.settings.log_std == "tanh"))

    def start_from(self, weights: Mapping[str, np.ndarray]) -> None:
        """The reward scale is measured anew, as it never falls below what the largest return has made it."""
        super().start_from({name: x for name, x in weights.items() if not name.startswith("returns.")})

    def update(self, batch: Transitions) -> Update:
        if self.settings.measures_returns:
            self.returns.observe(batch)
            self.metrics["agent/reward_scale"] = self.returns.divisor.clone()
        rows = len(batch.reward)
        obs, next_obs = self.inputs.augmented(batch)
        # Critics get (s, a) and (s′, a′) as one batch, so that both halves are normalised alike.
        joint = [torch.cat(pair) for pair in zip(obs, next_obs, strict=True)]
        with torch.no_grad():
            next_action, log_prob = self.sample(self.encoder.actor_features(next_obs))
            actions = torch.cat([self.actions.from_env(batch.action), next_action])
            hidden = self.target_critic.features(torch.cat([self.target_encoder(joint), actions], 1), "batch")
            target = self.target_distribution(batch, self.target_critic.output(hidden[:, rows:]), log_prob)
        # With a gradient for one half alone, the encoder would chase a shift that the norm undoes, and saturate.
        features = self.encoder(joint)
        logits = self.critic.output(self.critic.features(torch.cat([features, actions], 1), "train")[:, :rows])
        loss = (self.head.loss(logits, target) * batch.weight).sum(0).mean()
        self.optimizers["critic"].minimize(loss)

        features = features.detach()
        seen = self.encoder.for_actor(features[: None if self.settings.joint_actor_batch else rows])
        if self.due(self.settings.actor_every):
            action, log_prob = squashed_sample(*self.policy(self.actor(seen, "train")[:rows]))
            self.fit_policy(log_prob, self.actor_value(features[:rows], action), batch.weight)
        else:
            with torch.no_grad():  # the actor's running statistics move at every update
                self.actor.features(seen, "train")
        return self.finish(self.head.value(logits.detach()), self.head.mean(target), loss)

    @torch.no_grad()
    def td_error(self, batch: Transitions) -> Tensor:
        features = self.encoder(self.inputs.clean(batch.next_obs))
        action, log_prob = self.sample(features)
        target = self.target_distribution(batch, self.critic(torch.cat([features, action], 1)), log_prob)
        q = self.q(self.encoder(self.inputs.clean(batch.obs)), batch.action)
        return (q - self.head.mean(target)).abs_().mean(0)

    def target_distribution(self, batch: Transitions, next_logits: Tensor, log_prob: Tensor) -> Tensor:
        """Back up the whole distribution of the critic with the least value. Returns probabilities (B, atoms)."""
        probabilities = next_logits.softmax(-1)
        least = self.head.mean(probabilities).argmin(0)
        chosen = probabilities.gather(0, least[None, :, None].expand(1, -1, self.head.width))[0]
        scale = self.settings.reward_scale
        reward = batch.reward / (self.returns.divisor if isinstance(scale, str) else scale)
        soft = self.head.atoms - (self.log_temperature.exp() * log_prob)[:, None]
        return self.head.project(chosen, torch.addcmul(reward[:, None], batch.discount[:, None], soft))

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        return self.head.value(self.critic(torch.cat([features, self.actions.from_env(action)], 1)))

    def action_value(self, obs: Obs, action: Tensor, memory: Tensor | None = None) -> Tensor:
        scale = self.settings.reward_scale
        return super().action_value(obs, action) * (self.returns.divisor if isinstance(scale, str) else scale)

    def actor_value(self, features: Tensor, unit_action: Tensor) -> Tensor:
        return self.head.value(self.critic(torch.cat([features, unit_action], 1), "running")).amin(0)

    def policy(self, out: Tensor) -> tuple[Tensor, Tensor]:
        return gaussian(out, smooth=self.settings.log_std == "tanh")

    def wanted_entropy(self) -> float | Tensor:
        if self.settings.target_deviation is None:
            return super().wanted_entropy()
        deviation = self.target_deviation.value
        log_deviation = deviation.log() if isinstance(deviation, Tensor) else math.log(deviation)
        return (log_deviation + UNIT_NORMAL_ENTROPY) * self.actions.width

    def temperature_gradient(self, excess: Tensor) -> Tensor:
        """The loss is temperature · (entropy - target), where SAC's has the temperature's logarithm."""
        return excess * self.log_temperature.exp()

    @torch.no_grad()
    def act_with_noise(self, obs: Obs, noise: Tensor) -> Tensor:
        """Explore with this standard normal noise (N, width), which an actor holds for several steps."""
        mean, log_std = self.policy(self.actor(self.encoder.actor_features(self.inputs.clean(obs))))
        return self.actions.to_env(torch.addcmul(mean, log_std.exp_(), noise).tanh_())
