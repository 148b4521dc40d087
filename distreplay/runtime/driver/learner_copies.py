"""Copies of the learner's state, for its replacement to start from and for the recent checkpoints."""

import time
from collections import deque
from dataclasses import replace

from distreplay.learning.messages import LearnerState
from distreplay.runtime.driver.actor_pool import Call, ManagedActor
from distreplay.runtime.roles import LearnerRole

COPY_SECONDS = 5.0  # between copies, which leaves as long again to write one before 10 s of training are at stake
MOST_SHARE = 0.015  # of the learner's time, to copy and write them
COPIES_ON_THE_WAY = 3  # the learner's own, and Ray's into the object store and out of it


class LearnerCopies:
    """`newest` is asked for every `COPY_SECONDS`, or less often where that would take too much of the time."""

    def __init__(self, learner: ManagedActor[LearnerRole], saved: LearnerState | None) -> None:
        self.newest = saved
        self._learner = learner
        self._question: Call | None = None
        self._asked = time.monotonic()
        self._copy_seconds: deque[float] = deque(maxlen=3)
        self._write_seconds: deque[float] = deque(maxlen=3)

    @property
    def interval(self) -> float:
        """The seconds between copies. Each cost is the least of the last few, as a busy machine adds to any one."""
        cost = COPIES_ON_THE_WAY * min(self._copy_seconds, default=0) + min(self._write_seconds, default=0)
        return max(COPY_SECONDS, cost / MOST_SHARE)

    def ask_if_due(self, now: float, updates: int) -> None:
        """Ask for a copy if it is time, and the learner, which is at `updates`, has moved on from the last."""
        moved_on = self.newest is not None and updates > self.newest.updates
        free = self._learner.running and self._question not in self._learner.calls
        if moved_on and free and now - self._asked >= self.interval:
            self._asked = now
            self._question = self._learner.send(self._answered, LearnerRole.timed_state)

    def hold(self, state: LearnerState) -> None:
        """Keep a copy, as arrays that came through Ray would occupy its object store. Frozen ones are the last's."""
        arrays = {name: array.copy() for name, array in state.arrays.items()}
        if state.left_out:
            assert self.newest
            arrays |= {name: self.newest.arrays[name] for name in state.left_out}
        self.newest = replace(state, arrays=arrays, left_out=frozenset())

    def written(self, cpu_seconds: float) -> None:
        """Count what it cost to write a copy, as that may take a core from the learner."""
        self._write_seconds.append(cpu_seconds)

    def _answered(self, answer: tuple[LearnerState, float]) -> None:
        state, cpu_seconds = answer
        self.hold(state)
        self._copy_seconds.append(cpu_seconds)
