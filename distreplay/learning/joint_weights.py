"""Importance weights with which several learners' mean gradient is that of one learner on one buffer.

Before each update, every learner makes an *offer* of numbers. It gets back the largest of all offers at each place,
and sets the weights of its batches from those.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from distreplay.learning.source import Drawn
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.pool import PoolTotals
from distreplay.replay.storage.store import shard_of


class JointWeights(Protocol):
    width: int  # of the offer for one batch

    def offer(self, batch: Drawn) -> Sequence[float]:
        """Return numbers that are not negative."""

    def reweigh(self, batch: Drawn, maxima: Sequence[float], beta: float) -> None: ...


class SharedShards:
    """All learners draw from all shards. So their weights need only be divided by the largest that any of them has."""

    width = 1

    def offer(self, batch: Drawn) -> Sequence[float]:
        return [batch.weight_scale]

    def reweigh(self, batch: Drawn, maxima: Sequence[float], beta: float) -> None:
        batch.tensors.weight.mul_(batch.weight_scale / maxima[0])


class _Share(NamedTuple):
    """One of a batch's two shares, the run's own steps or the demonstrations, as one learner sees it."""

    rows: slice
    private: PoolTotals  # in its own shard
    shared: PoolTotals  # in the store of the demonstrations, which all learners draw from
    priorities: np.ndarray  # p^α of its rows


class OwnShards:
    """Learner `rank` of `count` draws from its own shard, and from any store of demonstrations.

    Each draws as many rows, however little its shard holds. So a row gets the weight that it would have in one buffer,
    times its chance of being drawn there, over its chance here. With no demonstrations, that factor is the mass of the
    row's shard over the mean mass.
    """

    _NUMBERS = 3  # that a learner offers for each share: its shard's mass and size, and 1 / the least priority

    def __init__(self, plan: BufferPlan, rank: int, count: int) -> None:
        self._demo_share = plan.spec.demo_share
        self._shards = plan.shards
        self._rank = rank
        self._count = count
        self.width = count * 2 * self._NUMBERS

    def offer(self, batch: Drawn) -> Sequence[float]:
        """Each learner fills its own places, so that the maxima are everyone's numbers."""
        numbers = np.zeros((self._count, 2, self._NUMBERS))
        for index, share in enumerate(self._shares(batch)):
            least = share.priorities.min(initial=min(share.private.min_weight, share.shared.min_weight))
            numbers[self._rank, index] = share.private.mass, share.private.size, 1 / least
        return numbers.ravel().tolist()

    def reweigh(self, batch: Drawn, maxima: Sequence[float], beta: float) -> None:
        shares = self._shares(batch)
        offers = np.reshape(maxima, (self._count, 2, self._NUMBERS))
        masses = offers[..., 0].sum(0) + [share.shared.mass for share in shares]
        sizes = offers[..., 1].sum(0) + [share.shared.size for share in shares]
        inverse_least = offers[..., 2].max(0)
        filled = [index for index in (0, 1) if masses[index] and inverse_least[index]]
        rarest = min(sizes[index] / masses[index] / inverse_least[index] for index in filled)  # the least N·P

        size = len(batch.probability)
        demo_rows = round(size * self._demo_share) if masses.all() else size * bool(masses[1])
        weights = np.empty(size, np.float32)
        for share, mass, steps, rows in zip(shares, masses, sizes, (size - demo_rows, demo_rows), strict=True):
            if not len(share.priorities):
                continue
            within = share.priorities / mass
            in_one_buffer = within * rows / size
            here = batch.probability[share.rows] / self._dilution(batch, share)
            weights[share.rows] = (rarest / (steps * within)) ** beta * in_one_buffer / here
        batch.tensors.weight = torch.from_numpy(weights)

    def _dilution(self, batch: Drawn, share: _Share) -> np.ndarray | int:
        """What divides a row's chance in the joint batch: `count` if only this learner can draw it, and else 1."""
        if not share.shared.mass:
            return self._count
        keys = batch.keys[share.rows]
        last_keys = keys.reshape(len(keys), -1).max(1)  # a window's padding has -1
        return np.where(shard_of(last_keys) == self._shards, 1, self._count)

    def _shares(self, batch: Drawn) -> list[_Share]:
        nothing = PoolTotals()
        totals = batch.totals
        own = totals[self._rank if self._demo_share else 0]
        shared = totals[-1].demos if self._demo_share else nothing
        size = len(batch.probability)
        own_rows = size if own.own.mass else 0
        if own.own.mass and (own.demos.mass or shared.mass):
            own_rows -= round(size * self._demo_share)

        def share(rows: slice, private: PoolTotals, shared: PoolTotals) -> _Share:
            chances = batch.probability[rows]
            mass = private.mass + shared.mass
            return _Share(rows, private, shared, chances * (mass * size / max(len(chances), 1)))

        return [share(slice(own_rows), own.own, nothing), share(slice(own_rows, size), own.demos, shared)]
