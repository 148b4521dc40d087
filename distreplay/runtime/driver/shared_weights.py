"""The agent's frozen weights, of which all snapshots share one copy."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from distreplay.core.rpc import Reply
from distreplay.core.snapshot import Arrays, Snapshot, Weights


class SharedWeights:
    """The driver `put`s them into the object store itself, so that they outlast any learner and its node."""

    def __init__(self, put: Callable[[Arrays], Reply[Arrays]]) -> None:
        self._put = put
        self.arrays: Arrays | None = None  # until the first learner has handed them over
        self.reference: Reply[Arrays] | None = None  # None also where there are none

    def hold(self, arrays: Arrays) -> None:
        self.arrays = arrays
        if arrays:
            self.reference = self._put(arrays)
            self.arrays = self.reference.result()

    def whole(self, weights: Weights) -> Weights:
        """Put the frozen arrays back into weights that an actor has sent without them."""
        if not weights.frozen:
            return weights
        assert self.arrays
        return replace(weights, arrays=self.arrays | weights.arrays)

    def snapshot_of(self, weights: Weights) -> Snapshot:
        """A snapshot of whole weights, which carries only what differs from the frozen ones."""
        if not self.arrays:
            return Snapshot.of(weights)
        same = (name for name, x in self.arrays.items() if np.array_equal(x, weights.arrays[name]))
        rest = Weights(weights.updates, weights.arrays, frozenset(same)).without_frozen()
        return replace(Snapshot.of(rest), frozen=self.reference)
