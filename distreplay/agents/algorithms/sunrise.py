"""SUNRISE (Lee et al. 2021): an ensemble of SAC agents, computed as one batched network."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from distreplay.agents.algorithms.sac import SAC
from distreplay.agents.algorithms.sunrise_settings import SunriseSettings
from distreplay.agents.base import Obs, Transitions, Update
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.heads import q_values
from distreplay.agents.networks.layers import Statistics
from distreplay.agents.networks.torsos import Torso
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space


class Sunrise(SAC):
    """N members with C critics each. Where there are images, they share one encoder."""

    critic_parts = ("target_encoder", "target_critic", "log_temperature")  # exploring by UCB reads `critic`
    settings: SunriseSettings

    def __init__(self, settings: SunriseSettings, obs: Space, action: Space) -> None:
        super().__init__(settings, obs, action, settings.members)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        features = self.encoder(self.inputs.clean(obs))
        proposals = self.propose(features, explore)  # (N, B, A)
        if not explore:
            return self.actions.to_env(proposals.mean(0))
        best = self.merits(features, proposals).argmax(0)
        return self.actions.to_env(proposals[best, torch.arange(proposals.shape[1], device=best.device)])

    def merits(self, features: Tensor, proposals: Tensor) -> Tensor:
        """Each proposal's upper confidence bound (N, B). Critics that see more than the actor leave it to chance."""
        if self.settings.critic_only:
            return torch.randn_like(proposals[:, :, 0])
        members, rows, _ = proposals.shape
        q = q_values(self.critic, features.repeat(members, 1), proposals.flatten(0, 1))
        q = q.view(-1, members, members, rows).mean(0)  # by judge, proposal and row
        return q.mean(0).add_(_spread(q), alpha=self.settings.ucb)

    def is_critic(self, name: str) -> bool:
        return super().is_critic(name) or bool(self.settings.critic_only and name.startswith("critic."))

    @torch.no_grad()
    def td_error(self, batch: Transitions) -> Tensor:
        target, _ = self.backups(batch, self.inputs.clean(batch.next_obs))
        q = self.q(self.encoder(self.inputs.clean(batch.obs)), batch.action)
        return (q.view(-1, *target.shape) - target).abs_().mean((0, 1))

    def update(self, batch: Transitions) -> Update:
        bootstrap_mask = self._bootstrap_mask(batch)
        obs, next_obs = self.inputs.augmented(batch)
        target, confidence = self.backups(batch, next_obs)

        # From here on each member sees only its own R rows, which saves half the work.
        rows = _own_rows(bootstrap_mask)
        own = bootstrap_mask.gather(1, rows).float()
        weight = own * batch.weight[rows] * rows.shape[1] / self.team.mean(own.sum(1, keepdim=True)).clamp_(min=1e-8)
        features = _pick(self.encoder(obs), rows)
        target = target.gather(1, rows)
        q = self.policy_values(self.critic, features, _pick(self.actions.from_env(batch.action), rows))
        loss = self.fit_critic(q, target, weight * confidence[rows])
        if self.due(self.settings.actor_every):
            self.improve_policy(features.detach(), weight)

        self.metrics["agent/backup_weight"] = confidence.mean()
        update = self.finish(q, target, loss)
        errors = torch.zeros_like(bootstrap_mask, dtype=own.dtype).scatter_(1, rows, update.td_error * own)
        update.td_error = errors.sum(0) / bootstrap_mask.sum(0).clamp_(min=1)
        return update

    def shapes(self, batch: Transitions) -> Hashable:
        return _most_rows(self._bootstrap_mask(batch))

    @torch.no_grad()
    def backups(self, batch: Transitions, next_obs: Packed) -> tuple[Tensor, Tensor]:
        """Each member's target (N, B), and the weight (B,) of each row's Bellman errors."""
        action, log_prob = self.sample(self.encoder.actor_features(next_obs))
        features = self.target_encoder(next_obs).expand(len(action), -1, -1)
        q = self.policy_values(self.target_critic, features, action).amin(0)
        confidence = _spread(q).mul_(-self.settings.backup_temperature).sigmoid_().add_(0.5)
        q.addcmul_(log_prob, self.log_temperature.exp(), value=-1)
        return torch.addcmul(batch.reward, batch.discount, q), confidence

    def actor_value(self, features: Tensor, unit_action: Tensor) -> Tensor:
        return self.policy_values(self.critic, features, unit_action, "running").min(0).values

    def policy_values(
        self, critic: Torso, features: Tensor, unit_action: Tensor, statistics: Statistics | None = None
    ) -> Tensor:
        """The values (C, N, R) that each member's critics give to its own rows (N, R, ...)."""
        critics = self.settings.critics
        inputs = torch.cat([features, unit_action], 2)
        return critic(inputs.expand(critics, -1, -1, -1).flatten(0, 1), statistics).view(critics, *inputs.shape[:2])

    def _bootstrap_mask(self, batch: Transitions) -> Tensor:
        bootstrap_mask = batch.needed("mask", "sunrise")
        shape = (len(batch.reward), self.settings.members)
        if bootstrap_mask.shape != shape:
            raise InputError(
                f"agent.members is {shape[1]}, so the batch's mask must have shape {shape}, not "
                f"{tuple(bootstrap_mask.shape)}. Use the number of members that the steps were stored with."
            )
        return bootstrap_mask.bool().T.contiguous()


def _own_rows(bootstrap_mask: Tensor) -> Tensor:
    """For a mask (N, B), indices (N, R): each member's rows, padded with rows that it does not have."""
    # Some releases of torch cannot sort booleans on CUDA.
    rows = bootstrap_mask.byte().argsort(dim=1, descending=True, stable=True)
    # On a GPU, waiting for the count would cost more than the padding does.
    return rows[:, : _most_rows(bootstrap_mask)] if bootstrap_mask.is_cpu else rows


def _most_rows(bootstrap_mask: Tensor) -> int:
    """The most rows of any member, rounded up to a sixteenth of the batch so that few sizes need compiling."""
    grain = max(bootstrap_mask.shape[1] // 16, 1)
    return max(math.ceil(bootstrap_mask.numpy().sum(1).max() / grain), 1) * grain


def _pick(x: Tensor, rows: Tensor) -> Tensor:
    if x.is_cpu:
        return x.index_select(0, rows.flatten()).view(*rows.shape, -1)
    # A GPU would add the members' gradients of a row in any order, so each member picks from a copy of its own.
    x = x.reshape(len(x), -1)
    return x.expand(len(rows), -1, -1).gather(1, rows[:, :, None].expand(-1, -1, x.shape[1]))


def _spread(x: Tensor) -> Tensor:
    """The deviation along the first axis; `Tensor.std` is many times slower there."""
    return (x - x.mean(0)).square_().mean(0).sqrt_()
