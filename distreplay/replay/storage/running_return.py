"""The running return of each step: G = γ·G + reward, from 0 at its episode's start.

An episode's pieces go to different shards. So whoever sends them in order writes into each the G that it starts from.
That goes in the place of the reward of its last row, which has no step. A shard works out the rest.
"""

import numpy as np

from distreplay.core.jit import kernel
from distreplay.replay.spec import Spec
from distreplay.replay.storage.layout import AHEAD, BEHIND, CONTINUES, FLAGS, IS_STEP, REWARD


class RunningReturns:
    """Carries the running return of each unfinished episode from one of its pieces to the next."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        # By episode, and then by step: G before its newest piece, in case that is sent again, and G after it.
        self._unfinished: dict[int, dict[int, float]] = {}

    def carry_into(self, rows: np.ndarray) -> None:
        """Write into each segment the G before its own steps, if the spec asks for it. After a gap, G is 0 again."""
        if not self._spec.running_return:
            return
        gamma = float(self._spec.gamma)
        own = np.flatnonzero(rows["flags"] & IS_STEP)
        lasts, starts, counts = np.unique(own + rows["ahead"][own], return_index=True, return_counts=True)
        later_steps = (starts + counts - 1).repeat(counts) - np.arange(len(own))
        rewards = rows["reward"][own].clip(*self._spec.step_bounds)
        sums = np.add.reduceat(rewards * gamma**later_steps, starts)

        firsts = own[starts]
        columns = rows["episode"][firsts], rows["step"][firsts], counts, sums, rows["flags"][firsts] & CONTINUES
        carried = []
        for episode, step, count, total, continues in zip(*(column.tolist() for column in columns), strict=True):
            before = self._unfinished.pop(episode, {}).get(step, 0.0)
            carried.append(before)
            if continues:
                self._unfinished[episode] = {step: before, step + count: gamma**count * before + total}
        rows["reward"][lasts] = carried


@kernel()
def fill_running_returns(
    words: np.ndarray, out: np.ndarray, tail: int, start: int, stop: int, gamma: float, low: float, high: float
) -> None:
    """Set G after each step of a ring, from position `tail` on, whose segment ends from `start` up to `stop`.

    A load may bring a segment in several parts, so each is summed once its last row is there.
    """
    floats = words.view(np.float32)
    size = len(words)
    for last in range(start, stop):
        if words[last % size, AHEAD]:
            continue
        total = float(floats[last % size, REWARD])
        for position in range(max(last - words[last % size, BEHIND], tail), last):
            slot = position % size
            if words[slot, FLAGS] & IS_STEP and words[slot, AHEAD] == last - position:
                total = gamma * total + min(max(floats[slot, REWARD], low), high)
                out[slot] = total
