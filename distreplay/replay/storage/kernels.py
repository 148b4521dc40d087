"""Numba kernels over a ring of packed rows. `words` is the ring as (rows, 4-byte words) of int32."""

import numpy as np
from numba import njit

from distreplay.replay.storage.intrinsics import copy_bytes, prefetch
from distreplay.replay.storage.layout import AHEAD, BEHIND, CONTINUES, FLAGS, IS_STEP, REWARD, STEP, TERMINATED
from distreplay.replay.storage.powers import raise_to

_LEAD = 12  # how many rows ahead to prefetch


@njit(cache=True, nogil=True)
def gather(words: np.ndarray, slots: np.ndarray, offset: int, size: int, out: np.ndarray) -> None:
    """Copy `size` bytes of each slot's row into the flat bytes `out`; zeros for a slot of -1."""
    source, target = np.int64(words.ctypes.data) + offset, np.int64(out.ctypes.data)
    stride = words.strides[0]
    for i in range(len(slots)):
        if i + _LEAD < len(slots):
            prefetch(source + slots[i + _LEAD] * stride)
            prefetch(source + slots[i + _LEAD] * stride + size - 1)
        if slots[i] < 0:
            for j in range(i * size, (i + 1) * size):
                out[j] = 0
        elif size == 4:  # a copy of a fixed size is one instruction, and not a call
            copy_bytes(target + i * 4, source + slots[i] * stride, 4)
        elif size == 8:
            copy_bytes(target + i * 8, source + slots[i] * stride, 8)
        else:
            copy_bytes(target + i * size, source + slots[i] * stride, size)


@njit(cache=True, nogil=True)
def gather_all(words: np.ndarray, slots: np.ndarray, following: np.ndarray, plan: np.ndarray, out: np.ndarray) -> None:
    """Gather many fields. A row of `plan` is (whether to read `following`, offset, size, start in `out`)."""
    for k in range(len(plan)):
        gather(words, following if plan[k, 0] else slots, plan[k, 1], plan[k, 2], out[plan[k, 3] :])


@njit(cache=True)
def write_field(words: np.ndarray, offset: int, size: int, values: np.ndarray) -> None:
    """Copy the flat bytes `values`, `size` at a time, into consecutive rows."""
    source, target, stride = np.int64(values.ctypes.data), np.int64(words.ctypes.data) + offset, words.strides[0]
    for i in range(len(values) // size):
        if size == 4:
            copy_bytes(target + i * stride, source + i * 4, 4)
        else:
            copy_bytes(target + i * stride, source + i * size, size)


@njit(cache=True)
def put_rows(target: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """Do `target[rows] = values` for C-ordered bytes (N, size), several times faster."""
    size, into, source = values.shape[1], np.int64(target.ctypes.data), np.int64(values.ctypes.data)
    for i, row in enumerate(rows):
        copy_bytes(into + row * size, source + i * size, size)


@njit(cache=True)
def write_floats(words: np.ndarray, offset: int, values: np.ndarray) -> bool:
    """Copy float32 `values` (N, ...) into consecutive rows, and return whether all are finite."""
    bits, largest = values.reshape(-1).view(np.int32), np.int32(0)
    for i in range(len(bits)):
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    write_field(words, offset, 4 * (len(bits) // len(values)), bits.view(np.uint8))
    return bool(largest < 0x7F800000)


@njit(cache=True)
def write_headers(words: np.ndarray, episode: int, start: int, flags: int, first: int, stop: int) -> None:
    """Write the headers of one segment, whose rows from `first` up to `stop` can be drawn.

    It also zeroes what no field will fill: the last row's step, and any padding.
    """
    words[-1] = 0
    identity = np.array([episode], np.int64).view(np.int32)
    for i in range(len(words)):
        words[i, -1], words[i, 0], words[i, 1] = 0, identity[0], identity[1]
        words[i, STEP], words[i, AHEAD], words[i, BEHIND] = start + i, len(words) - 1 - i, i
        words[i, FLAGS] = flags | IS_STEP if first <= i < stop else flags


@njit(cache=True)
def count_flag(words: np.ndarray, flag: int) -> int:
    """Count the rows that have a flag set."""
    count = 0
    for i in range(len(words)):
        count += words[i, FLAGS] & flag != 0
    return count


@njit(cache=True)
def max_window(words: np.ndarray, limit: int) -> int:
    """Return the longest window, up to `limit`, that no step of these rows loses to the end of its piece."""
    for i in range(len(words)):
        if words[i, FLAGS] & IS_STEP and words[i, FLAGS] & CONTINUES:
            limit = min(limit, words[i, AHEAD])
    return limit


@njit(cache=True)
def append(words: np.ndarray, drawable: np.ndarray, new: np.ndarray, slot: int) -> tuple[np.ndarray, int]:
    """Write rows from `slot` on, around the ring. Returns their slots, and the change in the steps to draw."""
    stride, before_wrap = words.strides[0], min(len(new), len(words) - slot)
    source, target = np.int64(new.ctypes.data), np.int64(words.ctypes.data)
    copy_bytes(target + slot * stride, source, before_wrap * stride)
    copy_bytes(target, source + before_wrap * stride, (len(new) - before_wrap) * stride)
    slots, change = np.empty(len(new), np.int64), 0
    for i in range(len(new)):
        slots[i] = at = slot + i if i < before_wrap else i - before_wrap
        owned = new[i, FLAGS] & IS_STEP != 0
        change += int(owned) - int(drawable[at])
        drawable[at] = owned
    return slots, change


@njit(cache=True)
def history_slots(words: np.ndarray, slots: np.ndarray, count: int, inclusive: bool) -> np.ndarray:
    """Return the (N, count) slots that lead up to each slot, oldest first.

    `inclusive` ends at the slot and repeats an episode's first row, as a frame stack does. Otherwise they end
    just before it, and are -1 before the episode's start.
    """
    out = np.full((len(slots), count), -1, np.int64)
    for i, slot in enumerate(slots):
        if slot >= 0:
            step = words[slot, STEP]
            for j in range(count):
                back = min(count - 1 - j, step) if inclusive else count - j
                if back <= step:
                    out[i, j] = (slot - back) % len(words)
    return out


@njit(cache=True, inline="always")
def _end_return(words: np.ndarray, slot: int, steps: int, ended: bool, power: float, i: int, out: tuple) -> None:
    taken, following, _, discount, terminated, truncated = out
    taken[i] = steps
    following[i] = slot + steps if slot + steps < len(words) else slot + steps - len(words)
    discount[i] = 0.0 if ended else power
    terminated[i] = ended
    truncated[i] = not ended and steps == words[slot, AHEAD] and not words[slot, FLAGS] & CONTINUES


@njit(cache=True)
def returns(words: np.ndarray, slots: np.ndarray, n: int, gamma: float, low: float, high: float, out: tuple) -> None:
    """Fill (steps, next slot, reward, discount, terminated, truncated) from up to n stored rewards.

    Each reward is clipped to `low`..`high`.
    """
    floats = words.view(np.float32)
    address, stride = np.int64(words.ctypes.data), words.strides[0]
    for i, slot in enumerate(slots):
        if i + _LEAD < len(slots):
            for line in range(0, min(2 * stride, 256) + 1, 64):
                prefetch(address + slots[i + _LEAD] * stride + line)
        ahead = words[slot, AHEAD]
        steps, total, power, at = min(n, ahead), 0.0, 1.0, slot
        for _ in range(steps):
            total += power * min(max(floats[at, REWARD], low), high)
            power *= gamma
            at = at + 1 if at + 1 < len(words) else 0
        out[2][i] = total
        _end_return(words, slot, steps, steps == ahead and words[slot, FLAGS] & TERMINATED != 0, power, i, out)


@njit(cache=True)
def relabelled_returns(
    words: np.ndarray, slots: np.ndarray, n: int, gamma: float, low: float, high: float, out: tuple, new: tuple
) -> None:
    """Like `returns` for the rows `which`, each from its next `counts[k]` entries of `rewards` and `ends`."""
    which, counts, rewards, ends = new
    first = 0
    for k, i in enumerate(which):
        steps, total, power, ended = 0, 0.0, 1.0, False
        while steps < min(n, counts[k]) and not ended:
            total += power * min(max(rewards[first + steps], low), high)
            power *= gamma
            ended = ends[first + steps]
            steps += 1
        out[2][i] = total
        _end_return(words, slots[i], steps, ended, power, i, out)
        first += counts[k]


@njit(cache=True)
def unroll(words: np.ndarray, slots: np.ndarray, limit: int) -> tuple:
    """List the next `limit` steps from each slot, or those that remain, end to end.

    Returns the count for each slot; and for each step the index of its slot, its own slot, the slot after it,
    and whether it was stored as a termination.
    """
    counts = np.empty(len(slots), np.int64)
    for i, slot in enumerate(slots):
        counts[i] = min(limit, words[slot, AHEAD])
    total = counts.sum()
    owner, at, following = np.empty(total, np.int64), np.empty(total, np.int64), np.empty(total, np.int64)
    ends = np.zeros(total, np.bool_)
    k = 0
    for i, slot in enumerate(slots):
        here = slot
        for _ in range(counts[i]):
            owner[k], at[k] = i, here
            here = here + 1 if here + 1 < len(words) else 0
            following[k] = here
            k += 1
        ends[k - 1] = counts[i] == words[slot, AHEAD] and words[slot, FLAGS] & TERMINATED != 0
    return counts, owner, at, following, ends


@njit(cache=True)
def goal_slots(words: np.ndarray, slots: np.ndarray, fractions: np.ndarray, strategy: int, oldest: int) -> np.ndarray:
    """Pick the slot whose achieved goal each row gets, by `future` (0), `final` (1) or `episode` (2).

    `oldest` is the slot of the ring's oldest row: an episode's start may be gone.
    """
    goals = np.empty(len(slots), np.int64)
    for slot in slots:
        prefetch(np.int64(words.ctypes.data) + slot * words.strides[0] + 4 * AHEAD)
    for i, slot in enumerate(slots):
        last = words[slot, AHEAD]
        first = 1 if strategy == 0 else last
        if strategy == 2:
            first = -min(words[slot, STEP] - 1, words[slot, BEHIND], (slot - oldest) % len(words))
        goals[i] = (slot + min(first + int(fractions[i] * (last - first + 1)), last)) % len(words)
    return goals


@njit(cache=True)
def segment_starts(words: np.ndarray, tail: int, head: int) -> np.ndarray:
    """Return the position of each segment's first row that is still held."""
    starts = []
    while tail < head:
        starts.append(tail)
        tail += words[tail % len(words), AHEAD] + 1
    return np.array(starts, np.int64)


@njit(cache=True)
def keys_of(slots: np.ndarray, prefix: int, tail: int, size: int) -> tuple:
    """Return each slot's key, and the sum of their distances from the tail."""
    keys = np.empty(len(slots), np.int64)
    oldest, total = tail % size, 0
    for i, slot in enumerate(slots):
        distance = slot - oldest if slot >= oldest else slot - oldest + size
        keys[i] = prefix + tail + distance
        total += distance
    return keys, total


@njit(cache=True)
def slots_of(keys: np.ndarray, prefix: int, tail: int, head: int, size: int) -> tuple:
    """Return each key's slot, or -1 where its row is gone; how many are gone; and how many keys are padding."""
    slots = np.empty(len(keys), np.int64)
    oldest, gone, padding = tail % size, 0, 0
    for i, key in enumerate(keys):
        if prefix + tail <= key < prefix + head:
            slot = oldest + key - prefix - tail
            slots[i] = slot if slot < size else slot - size
        else:
            slots[i] = -1
            gone += 1
            padding += key == -1
    return slots, gone, padding


@njit(cache=True)
def add_eps(values: np.ndarray, largest: float, eps: float) -> int:
    """Add `eps` to each value. Returns the index of the first that is not within 0..`largest`, or -1."""
    bad = False
    for i in range(len(values)):  # with no exit, the loop is vectorised
        bad |= not (values[i] >= 0) & (values[i] <= largest)
    if bad:
        return int(np.argmin((values >= 0) & (values <= largest)))
    values += eps
    return -1


@njit(cache=True)
def importance_weights(chances: np.ndarray, rarest: float, beta: float) -> tuple[np.ndarray, float]:
    """Return the weights (P / min P)^-β and the scale (min P)^-β. The minimum is over `chances` and `rarest`."""
    for chance in chances:
        rarest = min(rarest, chance)
    weights = rarest / chances if beta else np.ones(len(chances))
    raise_to(weights, beta)
    return weights.astype(np.float32), rarest**-beta
