"""A worker's adder. Its steps get any learned rewards and first priorities, and go to the shards."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.steps import Steps
from distreplay.recording.labelling import MAX_WAITING, LabelQueue
from distreplay.recording.piece_length import PUSHES_IN_SHARD
from distreplay.recording.rows import RowAdder, Rows, split_rows, steps_in
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.storage.shard import Shard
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
        self._unpushed: deque[Rows] = deque()  # one for each push; an error leaves them for the next call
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
        for block in blocks:
            self._unpushed += self._pushes_of(block)
        while self._unpushed:
            rows, _, on_device = self._unpushed[0]
            self._replay.add_rows([rows], [self.priorities(rows)[:-1]] if self.priorities else None)
            self._pushed.steps += steps_in(self._unpushed.popleft().rows)
            if on_device:
                self._mirror(rows, on_device)
        if audit and self._audit:  # after the push, so that an error loses no step
            for block in blocks:
                self._require_capacity(block.rows)
                self._audit(block.rows)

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

    def _pushes_of(self, block: Rows) -> Iterator[Rows]:
        start = 0
        for rows in split_rows(block.rows, self._push_rows(block.rows)):
            stop = start + len(rows)
            yield Rows(rows, None, {name: tensor[start:stop] for name, tensor in block.on_device.items()})
            start = stop

    def _mirror(self, rows: np.ndarray, on_device: Mapping[str, Any]) -> None:
        """Give the shard in this process the tensors of rows that it was just sent."""
        shard = self.router.handles[0]
        if not shard.remote:
            shard.call(Shard.mirror_newest, rows, on_device)

    def _push_rows(self, rows: np.ndarray) -> int:
        """The rows in one push: a shard's share of these, within the limits."""
        share = min(-(-len(rows) // self._replay.plan.shards), PUSH_BYTES // rows.itemsize)
        return min(max(PUSH_ROWS, share), self._replay.shard_capacity // PUSHES_IN_SHARD)

    def _labelled(self, timeout: float) -> list[Rows]:
        """Take the complete rows. With a learned reward, they are those whose labels come within the timeout."""
        complete = self._rows.take()
        if self.labels is None:
            return [complete] if complete else []
        start = time.monotonic()
        if complete:
            self.labels.put(complete)
        blocks = self.labels.take(timeout)
        self._pushed.labelling_seconds += time.monotonic() - start
        for rows in blocks:
            steps = rows[rows["ahead"] > 0]
            self._pushed.rewards.append(np.array([steps["reward"], steps[f"extra/{ENV_REWARD}"]]))
        return [Rows(rows, None) for rows in blocks]
