"""The weights that the learner publishes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from distreplay.core.errors import ActorLost
from distreplay.core.rpc import Answered, Reply

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Weights:
    updates: int
    arrays: Arrays
    frozen: frozenset[str] = frozenset()  # the names of those that are as in the run's one copy of frozen weights

    def without_frozen(self) -> Weights:
        """These weights as they are sent to the driver, which has the frozen arrays already."""
        if not self.frozen:
            return self
        return replace(self, arrays={name: x for name, x in self.arrays.items() if name not in self.frozen})


@dataclass(frozen=True)
class Snapshot:
    """Weights that the learner published. On Ray they stay in the object store, and a node fetches each part once."""

    updates: int
    policy: Reply[Arrays]  # all that acting reads
    critics: Reply[Arrays]  # the rest
    frozen: Reply[Arrays] | None = None  # what those two leave out; the same for all of a run's snapshots

    @classmethod
    def of(cls, weights: Weights) -> Snapshot:
        return cls(weights.updates, Answered(weights.arrays), Answered({}))

    def fetch(self, critics: bool, timeout: float | None = None) -> Weights | None:
        """Read the weights, or return None if a part is lost or does not come within `timeout` seconds."""
        parts = (self.policy, self.critics) if critics else (self.policy,)
        try:
            if all(part.wait(timeout) for part in (*parts, self.frozen) if part):
                arrays = {name: array for part in parts for name, array in part.result().items()}
                frozen = self.frozen.result() if self.frozen else {}
                return Weights(self.updates, frozen | arrays, frozenset(frozen.keys() - arrays.keys()))
        except ActorLost:
            pass
        return None
