"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math

import torch
from torch import Tensor, nn

from distreplay.agents.algorithms.q_agent import ActorCritic
from distreplay.agents.algorithms.sac_settings import SoftSettings
from distreplay.agents.base import Obs, Transitions, Update
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.heads import gaussian, q_values, squashed_sample
from distreplay.agents.optimizers import Adam
from distreplay.core.spaces import Space


class SAC(ActorCritic):
    critic_parts = (*ActorCritic.critic_parts, "log_temperature")
    settings: SoftSettings

    def __init__(self, settings: SoftSettings, obs: Space, action: Space, members: int | None = None) -> None:
        super().__init__(settings, obs, action, members)
        start = torch.full(() if members is None else (members, 1), math.log(settings.temperature))
        self.log_temperature = nn.Parameter(start, requires_grad=False)
        entropy = settings.target_entropy
        lr = settings.temperature_lr
        self.target_entropy = settings.entropy_per_dimension * self.actions.width if entropy is None else entropy
        self.optimizers["temperature"] = Adam([self.log_temperature], settings.lr if lr is None else lr)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        return self.actions.to_env(self.propose(self.encoder(self.inputs.clean(obs)), explore))

    def propose(self, features: Tensor, explore: bool) -> Tensor:
        """Actions in -1..1 to act with: a draw from the policy, or its squashed mean."""
        u, log_std = self.policy(self.actor(self.encoder.for_actor(features)))
        if explore:
            u = torch.addcmul(u, log_std.exp_(), torch.randn_like(log_std))
        return u.tanh()

    def policy(self, out: Tensor) -> tuple[Tensor, Tensor]:
        """The actor's output as a mean and a log deviation."""
        return gaussian(out)

    def update(self, batch: Transitions) -> Update:
        obs, next_obs = self.inputs.augmented(batch)
        target = self.target(batch, next_obs)
        features = self.encoder(obs)
        q = self.q(features, batch.action)
        loss = self.fit_critic(q, target, batch.weight)
        if self.due(self.settings.actor_every):
            self.improve_policy(features.detach(), batch.weight)
        return self.finish(q, target, loss)

    def improve_policy(self, features: Tensor, weight: Tensor, plus: Tensor | None = None) -> Tensor:
        """Take a step for the actor and one for the temperature. Returns Q (..., B) of the policy's actions."""
        action, log_prob = self.sample(features)
        value = self.actor_value(features, action)
        self.fit_policy(log_prob, value, weight, plus)
        return value.detach()

    def fit_policy(self, log_prob: Tensor, value: Tensor, weight: Tensor, plus: Tensor | None = None) -> None:
        temperature = self.log_temperature.exp()
        entropy = -log_prob.detach()
        self.fit_actor(temperature * log_prob - value, weight, plus)
        excess = ((entropy - self.wanted_entropy()) * weight).mean(-1).view_as(temperature)
        self.optimizers["temperature"].step([self.temperature_gradient(excess)])
        self.metrics.update({"agent/temperature": temperature.mean(), "agent/entropy": entropy.mean()})

    def wanted_entropy(self) -> float | Tensor:
        return self.target_entropy

    def temperature_gradient(self, excess: Tensor) -> Tensor:
        """The loss log(temperature) · (entropy - target) is linear, so its gradient is the excess entropy itself."""
        return excess

    def actor_value(self, features: Tensor, unit_action: Tensor) -> Tensor:
        """The value (..., B) that the actor raises, of the actions that `sample` drew."""
        return q_values(self.critic, features, unit_action, "running").min(0).values

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in -1..1 from the policy, and their log densities (B,)."""
        return squashed_sample(*self.policy(self.actor(self.encoder.for_actor(features))))

    def next_value(self, next_obs: Packed) -> Tensor:
        action, log_prob = self.sample(self.encoder.actor_features(next_obs))
        q = q_values(self.target_critic, self.target_encoder(next_obs), action).amin(0)
        return q.addcmul_(log_prob, self.log_temperature.exp(), value=-1)
