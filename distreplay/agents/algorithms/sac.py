"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distreplay.agents.adam import Adam
from distreplay.agents.algorithms.q_agent import ActorCritic, values
from distreplay.agents.base import Obs, Transitions, Update, Windows
from distreplay.agents.preprocessing.inputs import Packed
from distreplay.agents.settings import SoftSettings
from distreplay.spaces import Space

LOG_STD_RANGE = (-10.0, 2.0)
EDGE = 0.995  # a stored action nearer its bound is read as this: the bound itself has no density


def gaussian(out: Tensor) -> tuple[Tensor, Tensor]:
    """An actor's output (..., 2·A) as the mean and log deviation of its Gaussian."""
    mean, log_std = out.chunk(2, -1)
    return mean, F.hardtanh(log_std, *LOG_STD_RANGE)


def squashed_sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """A reparametrised draw tanh(u), and its log density summed over the last axis."""
    noise = torch.randn_like(log_std)
    u = torch.addcmul(mean, log_std.exp(), noise)
    return u.tanh(), _log_density(u, noise, log_std)


def squashed_log_prob(mean: Tensor, log_std: Tensor, action: Tensor) -> Tensor:
    """The log density of given actions in -1..1, summed over the last axis."""
    u = action.clamp(-EDGE, EDGE).atanh()
    return _log_density(u, (u - mean) / log_std.exp(), log_std)


def _log_density(u: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    # log(1 - tanh²u) = 2·(log 2 - u - softplus(-2u)), which stays finite where tanh rounds to 1.
    fixed = noise.square().mul_(-0.5).sub_(0.5 * math.log(2 * math.pi) + 2 * math.log(2))
    return (fixed - log_std).add(u + F.softplus(-2 * u), alpha=2).sum(-1)


class SAC(ActorCritic):
    critic_parts = (*ActorCritic.critic_parts, "log_temperature")
    settings: SoftSettings

    def __init__(self, settings: SoftSettings, obs: Space, action: Space, members: int | None = None) -> None:
        super().__init__(settings, obs, action, heads=2, members=members)
        start = torch.full(() if members is None else (members, 1), math.log(settings.temperature))
        self.log_temperature = nn.Parameter(start, requires_grad=False)
        entropy, lr = settings.target_entropy, settings.temperature_lr
        self.target_entropy = -self.actions.width if entropy is None else entropy
        self.optimizers["temperature"] = Adam([self.log_temperature], settings.lr if lr is None else lr)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        return self.actions.to_env(self.propose(self.encoder(self.inputs.clean(obs)), explore))

    def propose(self, features: Tensor, explore: bool) -> Tensor:
        """Actions in -1..1 to act with: a draw from the policy, or its squashed mean."""
        u, log_std = gaussian(self.actor(features))
        if explore:
            u = torch.addcmul(u, log_std.exp_(), torch.randn_like(log_std))
        return u.tanh()

    def update(self, batch: Transitions, side: Transitions | Windows | None = None) -> Update:
        obs, next_obs = self.inputs.augmented(batch)
        target = self.target(batch, next_obs)
        features = self.encoder(obs)
        q = self.q(features, batch.action)
        loss = self.fit_critic(q, target, batch.weight)
        if self.due(self.settings.actor_every):
            self.improve_policy(features.detach(), batch.weight)
        return self.finish(q, target, loss)

    def improve_policy(self, features: Tensor, weight: Tensor, plus: Tensor | None = None) -> Tensor:
        """A step for the actor, and one for the temperature. Returns Q (B,) of the policy's actions."""
        temperature = self.log_temperature.exp()
        action, log_prob = self.sample(features)
        value = values(self.critic, features, action).min(0).values
        self.fit_actor(temperature * log_prob - value, weight, plus)

        # The loss log(temperature) · (entropy - target) is linear, so its gradient needs no autograd.
        entropy = -log_prob.detach()
        self.optimizers["temperature"].step([((entropy - self.target_entropy) * weight).mean()])
        self.metrics.update({"agent/temperature": temperature, "agent/entropy": entropy.mean()})
        return value.detach()

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in -1..1 from the policy, and their log densities (B,)."""
        return squashed_sample(*gaussian(self.actor(features)))

    def next_value(self, next_obs: Packed) -> Tensor:
        action, log_prob = self.sample(self.encoder(next_obs))
        q = values(self.target_critic, self.target_encoder(next_obs), action).amin(0)
        return q.addcmul_(log_prob, self.log_temperature.exp(), value=-1)
