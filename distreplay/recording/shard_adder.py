"""A worker's adder. Its steps get any learned rewards and first priorities, and go to the shards."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.steps import Steps
from distreplay.recording.labelling import MAX_WAITING, LabelQueue
from distreplay.recording.piece_length import PUSHES_IN_SHARD
from distreplay.recording.rows import RowAdder, split_rows, steps_in
from distreplay.replay.buffer import ReplayBuffer
from distreplay.rewards.plan import ENV_REWARD

# Short episodes share a push of that many rows, or of more up to that many bytes.
PUSH_ROWS = 256
PUSH_BYTES = 2**22
PAUSE_SECONDS = 0.1  # that it waits for shards which are behind
LABEL_SECONDS = 1.0  # and for labellers


@dataclass
class Pushed:
    """What an adder has done since it was last asked."""

    steps: int = 0  # sent to the shards
    rewards: list[np.ndarray] = field(default_factory=list)  # (2, T) for each labelled block: learned, and the env's
    labelling_seconds: float = 0.0  # spent waiting for labels


class ShardAdder:
    """Call `push` to send what is complete. `priorities` gives a value for each of some rows, and `audit` may raise."""

    def __init__(
        self,
        *,
        rows: RowAdder,
        replay: ReplayBuffer,
        labels: LabelQueue | None = None,
        priorities: Callable[[np.ndarray], np.ndarray] | None = None,
        audit: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        self._rows = rows
        self._replay = replay
        self.router = replay.router
        self.labels = labels
        self.priorities = priorities
        self._audit = audit
        self._unpushed: deque[np.ndarray] = deque()  # the rows of each push; an error leaves them for the next call
        self._pushed = Pushed()

    def begin(self, envs: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
        self._rows.begin(envs, obs)

    def add(self, steps: Steps) -> None:
        self._rows.add(steps, None if self.labels is None else self.labels.notes(steps))

    def pay_late(self, reward: np.ndarray, may_get_more: np.ndarray) -> None:
        self._rows.pay_late(reward, may_get_more)

    def cut(self, envs: np.ndarray) -> None:
        self._rows.cut(envs)

    def push(self, wait_for_labels: bool = False, audit: bool = True) -> None:
        """Send the episodes and pieces that are complete, and have any learned rewards."""
        blocks = self._labelled(LABEL_SECONDS if wait_for_labels else 0.0)
        for rows in blocks:
            self._unpushed += split_rows(rows, self._push_rows(rows))
        while self._unpushed:
            rows = self._unpushed[0]
            self._replay.add_rows([rows], [self.priorities(rows)[:-1]] if self.priorities else None)
            self._pushed.steps += steps_in(self._unpushed.popleft())
        if audit and self._audit:  # after the push, so that an error loses no step
            for rows in blocks:
                self._require_capacity(rows)
                self._audit(rows)

    def has_room(self) -> bool:
        """Whether the labellers and the shards are keeping up. If not, it waits a moment for them."""
        if self._at_labellers >= MAX_WAITING:
            self.push(wait_for_labels=True)
        if self.router.backlogged:
            time.sleep(PAUSE_SECONDS)
            self.router.settle()
        return self._at_labellers < MAX_WAITING and not self.router.backlogged

    def settle(self, everything: bool = False) -> int:
        """Collect acknowledgements. Returns how many pushes have none yet, or are at the labellers."""
        return self.router.settle(everything) + self._at_labellers

    def held_steps(self) -> int:
        """The steps that were pushed, and wait for a shard that is away or full."""
        return sum(map(steps_in, self.router.held_rows()))

    def take_pushed(self) -> Pushed:
        pushed, self._pushed = self._pushed, Pushed()
        return pushed

    def drop_checks(self) -> None:
        """After an error, send what is left without the priorities or the audit that may have caused it."""
        self.priorities = None
        self._audit = None

    @property
    def _at_labellers(self) -> int:
        return 0 if self.labels is None else len(self.labels)

    def _require_capacity(self, rows: np.ndarray) -> None:
        """Refuse whole episodes that evicted each other. With no known time limit, the start could not foresee it."""
        plan = self._replay.plan
        if len(rows) > plan.capacity and (option := plan.spec.needs_whole(plan.hindsight)):
            raise InputError(
                f"Episodes of {len(rows):,} observations in all ended at once, and {option} needs them whole, but "
                f"replay.capacity is {plan.capacity:,}. Raise it, or lower workers.envs."
            )

    def _push_rows(self, rows: np.ndarray) -> int:
        """The rows in one push: a shard's share of these, within the limits."""
        share = min(-(-len(rows) // self._replay.plan.shards), PUSH_BYTES // rows.itemsize)
        return min(max(PUSH_ROWS, share), self._replay.shard_capacity // PUSHES_IN_SHARD)

    def _labelled(self, timeout: float) -> list[np.ndarray]:
        """Take the complete rows. With a learned reward, they are those whose labels come within the timeout."""
        complete = self._rows.take()
        if self.labels is None:
            return [complete.rows] if complete else []
        start = time.monotonic()
        if complete:
            self.labels.put(complete)
        blocks = self.labels.take(timeout)
        self._pushed.labelling_seconds += time.monotonic() - start
        for rows in blocks:
            steps = rows[rows["ahead"] > 0]
            self._pushed.rewards.append(np.array([steps["reward"], steps[f"extra/{ENV_REWARD}"]]))
        return blocks
