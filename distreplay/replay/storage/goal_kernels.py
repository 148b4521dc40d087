"""Numba kernels for hindsight, over a ring of packed rows. `words` is the ring as (rows, 4-byte words) of int32."""

import numpy as np

from distreplay.core.jit import UNCOUNTED, kernel
from distreplay.replay.storage.intrinsics import prefetch
from distreplay.replay.storage.kernels import copy_field
from distreplay.replay.storage.layout import AHEAD, BEHIND, STEP

FUTURE = 0  # the strategies, by their index in `STRATEGIES`
EPISODE = 2
_LEAD = 32  # how many steps ahead to prefetch


@kernel(**UNCOUNTED)
def pick_goals(
    words: np.ndarray, slots: np.ndarray, fractions: np.ndarray, strategy: int, oldest: int, goals: np.ndarray
) -> None:
    """Fill `goals` with the slot whose achieved goal each row gets, by `future`, `final` or `episode`.

    `oldest` is the slot of the ring's oldest row: an episode's start may be gone.
    """
    address = np.int64(words.ctypes.data)
    stride = words.strides[0]
    for slot in slots:
        prefetch(address + slot * stride + 4 * AHEAD)
    for i, slot in enumerate(slots):
        last = words[slot, AHEAD]
        first = 1 if strategy == FUTURE else last
        if strategy == EPISODE:
            first = -min(words[slot, STEP] - 1, words[slot, BEHIND], (slot - oldest) % len(words))
        goal = slot + min(first + int(fractions[i] * (last - first + 1)), last)
        goals[i] = goal if 0 <= goal < len(words) else goal % len(words)


@kernel(**UNCOUNTED)
def first_at_goal(following: np.ndarray, owner: np.ndarray, goal_slots: np.ndarray) -> int:
    """Return the first step that leads to the very slot that its goal is from, or 0 if none does."""
    for i in range(len(following)):
        if following[i] == goal_slots[owner[i]]:
            return i
    return 0


@kernel(**UNCOUNTED)
def pair_goals(
    words: np.ndarray, at: np.ndarray, offset: int, goals: np.ndarray, owner: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` (2, steps, bytes) with the goal that each step achieves, and with its owner's of the bytes `goals`.

    `offset` is that of the achieved goal in a row.
    """
    source = np.int64(words.ctypes.data) + offset
    stride = words.strides[0]
    size = out.shape[2]
    achieved = np.int64(out.ctypes.data)
    desired = achieved + len(at) * size
    for i in range(len(at)):
        if i + _LEAD < len(at):
            prefetch(source + (at[i + _LEAD] + 1) * stride)
            prefetch(source + (at[i + _LEAD] + 1) * stride + size - 1)
        following = at[i] + 1 if at[i] + 1 < len(words) else 0
        copy_field(achieved + i * size, source + following * stride, size)
        copy_field(desired + i * size, np.int64(goals.ctypes.data) + owner[i] * size, size)


@kernel(**UNCOUNTED)
def all_finite(values: np.ndarray) -> bool:
    finite = True
    for i in range(len(values)):  # with no exit, the loop is vectorised
        finite &= abs(values[i]) < np.inf
    return finite
