"""Heads, which read a network's outputs as Q values or as a tanh-squashed Gaussian policy."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from distreplay.agents.networks.layers import Statistics
from distreplay.agents.networks.torsos import Torso

LOG_STD_RANGE = (-10.0, 2.0)
EDGE = 0.995  # a stored action nearer its bound is read as this: the bound itself has no density


def q_values(critic: Torso, features: Tensor, unit_action: Tensor, statistics: Statistics | None = None) -> Tensor:
    """Each critic's value (critics, B) of actions in -1..1."""
    return critic(torch.cat([features, unit_action], 1), statistics).squeeze(2)


def dueling(out: Tensor) -> Tensor:
    """Q (B, actions, ...) from a state's value in the first column and the actions' advantages in the others."""
    value, advantage = out.split([1, out.shape[1] - 1], 1)
    return advantage + (value - advantage.mean(1, keepdim=True))


def gaussian(out: Tensor, smooth: bool = False) -> tuple[Tensor, Tensor]:
    """An actor's output (..., 2·A) as a mean and a log deviation, which is clipped or `smooth`ly squashed."""
    mean, log_std = out.chunk(2, -1)
    low, high = LOG_STD_RANGE
    if smooth:
        return mean, log_std.tanh() * ((high - low) / 2) + (high + low) / 2
    return mean, F.hardtanh(log_std, low, high)


def output_for(deviation: float, smooth: bool = False) -> float:
    """The output that `gaussian` reads as this deviation."""
    low, high = LOG_STD_RANGE
    log_std = math.log(deviation)
    return math.atanh((2 * log_std - high - low) / (high - low)) if smooth else log_std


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
