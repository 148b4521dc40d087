"""The weights that the learner publishes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreplay.core.errors import ActorLost
from distreplay.core.rpc import Answered, Reply

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Weights:
    updates: int
    arrays: Arrays


@dataclass(frozen=True)
class Snapshot:
    """Weights that the learner published. On Ray they stay in the object store, and a node fetches each part once."""

    updates: int
    policy: Reply[Arrays]  # all that acting reads
    critics: Reply[Arrays]  # the rest

    @classmethod
    def of(cls, weights: Weights) -> Snapshot:
        return cls(weights.updates, Answered(weights.arrays), Answered({}))

    def fetch(self, critics: bool, timeout: float | None = None) -> Weights | None:
        """Read the weights, or return None if a part is lost or does not come within `timeout` seconds."""
        parts = (self.policy, self.critics) if critics else (self.policy,)
        try:
            if all(part.wait(timeout) for part in parts):
                return Weights(self.updates, {name: array for part in parts for name, array in part.result().items()})
        except ActorLost:
            pass
        return None
