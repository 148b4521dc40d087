"""The policy that outside actors fetch."""

import threading
from dataclasses import replace

from distreplay.errors import ActorLost
from distreplay.export.model import OnnxModel
from distreplay.loops.messages import AgentPlan, Snapshot
from distreplay.loops.tensors import TorchStream, make_agent

WEIGHTS_SECONDS = 4.0


class ServedPolicy:
    """The driver sets `snapshot` and `epsilon`. A snapshot becomes a file only when an actor asks for it."""

    def __init__(self, plan: AgentPlan) -> None:
        plan = replace(plan, prior=None)
        # A model that explores cannot be compared with torch, but its deterministic twin can.
        twin, weights = OnnxModel(plan), make_agent(plan, TorchStream(1)).weights()
        twin.check(twin.with_weights(weights), weights)
        self._model, self._lock = OnnxModel(plan, explores=True), threading.Lock()
        self.memory_size, self.epsilon = self._model.memory_size, 1.0
        self.snapshot: Snapshot | None = None
        self._made: tuple[Snapshot, bytes] | None = None

    def newest(self) -> tuple[int, bytes]:
        """Return the count of updates, and the model's file."""
        with self._lock:
            snapshot = self.snapshot
            is_new = snapshot and not (self._made and self._made[0] is snapshot)
            if snapshot and is_new and (weights := snapshot.fetch(True, WEIGHTS_SECONDS)):
                self._made = snapshot, self._model.with_weights(weights.arrays, {"updates": weights.updates})
            if not self._made:
                raise ActorLost("The learner is starting, and has no policy yet.")
            return self._made[0].updates, self._made[1]
