"""The priorities that a worker sends with its new steps."""

import numpy as np

from distreplay.acting.torch_actor import TorchActor
from distreplay.core.errors import RunError
from distreplay.learning.batches import transitions
from distreplay.replay.batch import Unpacker
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.reader import Reader
from distreplay.replay.storage.store import as_words

# One forward pass takes that many bytes of rows, but at least and at most these many rows.
PASS_BYTES = 2**20
LEAST_ROWS = 256
MOST_ROWS = 1024


class FirstPriorities:
    """Computes |δ| with the weights that an actor has, of n-step transitions that are built as a shard builds them."""

    def __init__(self, actor: TorchActor, replay: BufferPlan) -> None:
        self._actor = actor
        self._reader = Reader(replay.layout, replay.hindsight)
        self._unpack = Unpacker(replay.layout, replay.hindsight)
        self._pass_rows = min(max(PASS_BYTES // replay.layout.dtype.itemsize, LEAST_ROWS), MOST_ROWS)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return a value for each row. A segment's last row gets 0."""
        actor = self._actor
        words = as_words(rows)
        slots = np.flatnonzero(rows["ahead"])
        errors = np.zeros(len(rows))
        for start in range(0, len(slots), self._pass_rows):
            part = slots[start : start + self._pass_rows]
            columns = {**self._reader.steps(words, part), "key": part, "probability": np.ones(len(part))}
            batch = transitions(self._unpack(columns, None, 0.0, decode=False), actor.plan.obs, actor.parts)
            errors[part] = actor.passes.td_error(batch, full=len(part) == self._pass_rows)
        if not np.isfinite(errors).all():
            raise RunError(f"The critic of update {actor.updates:,} gave a NaN error. Lower agent.lr.")
        return errors
