"""Numba kernels over a ring of packed rows. `words` is the ring as (rows, 4-byte words) of int32."""

from typing import Any

import numpy as np

from distreplay.core.jit import UNCOUNTED, kernel
from distreplay.replay.storage.intrinsics import copy_bytes, prefetch
from distreplay.replay.storage.layout import AHEAD, BEHIND, CONTINUES, FLAGS, IS_STEP, REWARD, STEP, TERMINATED
from distreplay.replay.storage.powers import raise_to
from distreplay.replay.storage.streaming import stream

Address = Any  # an int64
_LEAD = 12  # how many rows ahead to prefetch
_BLOCK = 16  # rows that `gather_all` takes at a time
_PREFETCHED_BYTES = 512  # of a field. The processor fetches the rest of a longer one ahead by itself.


@kernel(inline="always")
def _copy_ends(target: Address, source: Address, size: int, width: int) -> None:
    """Copy from `width` to twice as many bytes, as two runs that may overlap."""
    copy_bytes(target, source, width)
    copy_bytes(target + size - width, source + size - width, width)


@kernel(inline="always")
def copy_field(target: Address, source: Address, size: int) -> None:
    """Copy `size` bytes. A copy of a fixed size is a few instructions, and not a call."""
    if size == 4:
        copy_bytes(target, source, 4)
    elif size < 8 or size > 128:
        copy_bytes(target, source, size)
    elif size <= 16:
        _copy_ends(target, source, size, 8)
    elif size <= 32:
        _copy_ends(target, source, size, 16)
    elif size <= 64:
        _copy_ends(target, source, size, 32)
    else:
        _copy_ends(target, source, size, 64)


@kernel(nogil=True, **UNCOUNTED)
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
        else:
            copy_field(target + i * size, source + slots[i] * stride, size)


@kernel(nogil=True, **UNCOUNTED)
def gather_all(words: np.ndarray, slots: np.ndarray, following: np.ndarray, plan: np.ndarray, out: np.ndarray) -> None:
    """Gather many fields. A row of `plan` is (whether to read `following`, offset, size, start in `out`).

    It takes a few rows at a time, so that a row's fields are read while it is in the cache. Meanwhile it prefetches
    the same field of the next few.
    """
    stride = words.strides[0]
    count = len(slots)
    for first in range(0, count, _BLOCK):
        for k in range(len(plan)):
            rows = following if plan[k, 0] else slots
            source = np.int64(words.ctypes.data) + plan[k, 1]
            size = plan[k, 2]
            target = np.int64(out.ctypes.data) + plan[k, 3]
            prefetched = min(size, _PREFETCHED_BYTES)
            for i in range(first, min(first + _BLOCK, count)):
                ahead = source + rows[min(i + _BLOCK, count - 1)] * stride
                for at in range(0, prefetched, 64):
                    prefetch(ahead + at)
                prefetch(ahead + prefetched - 1)
                copy_field(target + i * size, source + rows[i] * stride, size)


@kernel()
def write_field(words: np.ndarray, offset: int, size: int, values: np.ndarray) -> None:
    """Copy the flat bytes `values`, `size` at a time, into consecutive rows."""
    source, target, stride = np.int64(values.ctypes.data), np.int64(words.ctypes.data) + offset, words.strides[0]
    for i in range(len(values) // size):
        copy_field(target + i * stride, source + i * size, size)


@kernel()
def put_rows(target: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """Do `target[rows] = values` for C-ordered bytes (N, size), several times faster."""
    size, into, source = values.shape[1], np.int64(target.ctypes.data), np.int64(values.ctypes.data)
    for i, row in enumerate(rows):
        copy_field(into + row * size, source + i * size, size)


@kernel(**UNCOUNTED)
def put_rows_twice(out: np.ndarray, first: int, second: int, size: int, rows: np.ndarray, values: np.ndarray) -> None:
    """Like `put_rows`, for the two columns of `size` bytes a row that start at `first` and `second` in `out`."""
    target = np.int64(out.ctypes.data)
    source = np.int64(values.ctypes.data)
    for i, row in enumerate(rows):
        copy_field(target + first + row * size, source + i * size, size)
        copy_field(target + second + row * size, source + i * size, size)


@kernel()
def write_floats(words: np.ndarray, offset: int, values: np.ndarray) -> bool:
    """Copy float32 `values` (N, ...) into consecutive rows, and return whether all are finite."""
    bits, largest = values.reshape(-1).view(np.int32), np.int32(0)
    for i in range(len(bits)):
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    write_field(words, offset, 4 * (len(bits) // len(values)), bits.view(np.uint8))
    return bool(largest < 0x7F800000)


@kernel()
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


@kernel()
def max_window(words: np.ndarray, limit: int) -> int:
    """Return the longest window, up to `limit`, that no step of these rows loses to the end of its piece."""
    for i in range(len(words)):
        if words[i, FLAGS] & IS_STEP and words[i, FLAGS] & CONTINUES:
            limit = min(limit, words[i, AHEAD])
    return limit


@kernel()
def append(words: np.ndarray, drawable: np.ndarray, new: np.ndarray, skip: int, slot: int) -> tuple[int, int, int]:
    """Write all rows of `new` but the first `skip` from `slot` on, around the ring.

    Returns the change in the steps to draw; and of all of `new`, its steps and the flags that any row has.
    """
    steps, flags = 0, 0
    is_step = np.empty(len(new), np.bool_)
    for i in range(len(new)):
        is_step[i] = new[i, FLAGS] & IS_STEP != 0
        steps += is_step[i]
        flags |= new[i, FLAGS]
    change, stride = 0, words.strides[0]
    while skip < len(new):
        count = min(len(new) - skip, len(words) - slot)
        target, source = np.int64(words.ctypes.data) + slot * stride, np.int64(new.ctypes.data) + skip * stride
        stream(target, source, count * stride)
        before, after = drawable[slot : slot + count], is_step[skip : skip + count]
        for i in range(count):
            change += int(after[i]) - int(before[i])
            before[i] = after[i]
        skip, slot = skip + count, 0
    return change, steps, flags


@kernel()
def pick_drawable(
    drawable: np.ndarray, tail: int, held: int, fractions: np.ndarray, slots: np.ndarray, found: int
) -> int:
    """Try the rows at `fractions` of those that are held, and put the drawable ones into `slots` from `found` on.

    Returns how many `slots` are filled.
    """
    size = len(drawable)
    oldest = tail % size
    tried = np.empty(len(fractions), np.int64)
    is_drawable = np.empty(len(fractions), np.bool_)
    for i, fraction in enumerate(fractions):  # a loop of its own, so that the reads of `drawable` overlap
        slot = oldest + int(fraction * held)
        tried[i] = slot - size * (slot >= size)
        is_drawable[i] = drawable[tried[i]]
    for i in range(len(tried)):
        if found == len(slots):
            break
        slots[found] = tried[i]
        found += is_drawable[i]
    return found


@kernel()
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


@kernel(inline="always")
def _end_return(words: np.ndarray, slot: int, steps: int, ended: bool, power: float, i: int, out: tuple) -> None:
    taken, following, _, discount, terminated, truncated = out
    taken[i] = steps
    following[i] = slot + steps if slot + steps < len(words) else slot + steps - len(words)
    discount[i] = 0.0 if ended else power
    terminated[i] = ended
    truncated[i] = not ended and steps == words[slot, AHEAD] and not words[slot, FLAGS] & CONTINUES


@kernel(inline="always")
def _stored_return(
    words: np.ndarray, slot: int, n: int, gamma: float, low: float, high: float, i: int, out: tuple
) -> None:
    ahead = words[slot, AHEAD]
    steps, total, power, at = min(n, ahead), 0.0, 1.0, slot
    for _ in range(steps):
        reward: Any = np.int32(words[at, REWARD]).view(np.float32)
        total += power * min(max(reward, low), high)
        power *= gamma
        at = at + 1 if at + 1 < len(words) else 0
    out[2][i] = total
    _end_return(words, slot, steps, steps == ahead and words[slot, FLAGS] & TERMINATED != 0, power, i, out)


@kernel(inline="always")
def _prefetch_rewards(words: np.ndarray, slot: int, n: int) -> None:
    row = np.int64(words.ctypes.data) + slot * words.strides[0]
    prefetch(row + 4 * AHEAD)
    for step in range(min(n, 8)):
        prefetch(row + step * words.strides[0] + 4 * REWARD)


@kernel(**UNCOUNTED)
def returns(words: np.ndarray, slots: np.ndarray, n: int, gamma: float, low: float, high: float, out: tuple) -> None:
    """Fill (steps, next slot, reward, discount, terminated, truncated) from up to n stored rewards.

    Each reward is clipped to `low`..`high`.
    """
    for i, slot in enumerate(slots):
        if i + _LEAD < len(slots):
            _prefetch_rewards(words, slots[i + _LEAD], n)
        _stored_return(words, slot, n, gamma, low, high, i, out)


@kernel()
def fill_to_go(
    words: np.ndarray, to_go: np.ndarray, tail: int, start: int, stop: int, gamma: float, low: float, high: float
) -> None:
    """Set the return-to-go of each row, from position `tail` on, whose segment ends from `start` up to `stop`.

    A load may bring a segment in several parts, so each is summed backwards once its last row is there.
    """
    floats, last = words.view(np.float32), start
    while last < stop:
        last += words[last % len(words), AHEAD]
        if last >= stop:
            break
        slot, total = last % len(words), 0.0
        to_go[slot] = 0
        for ahead in range(1, last - tail + 1):
            slot = slot - 1 if slot else len(words) - 1
            if words[slot, AHEAD] != ahead:
                break
            total = min(max(floats[slot, REWARD], low), high) + gamma * total
            to_go[slot] = total
        last += 1


@kernel(**UNCOUNTED)
def returns_to_go(words: np.ndarray, slots: np.ndarray, to_go: np.ndarray, gamma: float, out: tuple) -> None:
    """Like `returns` up to each episode's end, with the sums that `fill_to_go` has made."""
    for i, slot in enumerate(slots):
        out[2][i], steps = to_go[slot], words[slot, AHEAD]
        _end_return(words, slot, steps, words[slot, FLAGS] & TERMINATED != 0, gamma ** float(steps), i, out)


@kernel()
def relabelled_to_go(
    counts: np.ndarray, rewards: np.ndarray, ends: np.ndarray, gamma: float, low: float, high: float
) -> np.ndarray:
    """Return the return-to-go at each of `rewards`, which are runs of `counts` steps. A sum stops at an end."""
    to_go, first = np.empty(len(rewards), np.float32), 0
    for count in counts:
        total = 0.0
        for k in range(first + count - 1, first - 1, -1):
            total = min(max(rewards[k], low), high) + (0.0 if ends[k] else gamma * total)
            to_go[k] = total
        first += count
    return to_go


@kernel(**UNCOUNTED)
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


@kernel()
def mixed_returns(
    words: np.ndarray, slots: np.ndarray, n: int, gamma: float, low: float, high: float, out: tuple, new: tuple
) -> None:
    """Do `relabelled_returns`, and `returns` for the other rows."""
    is_stored = np.ones(len(slots), np.bool_)
    for i in new[0]:
        is_stored[i] = False
    stored = np.empty(len(slots), np.int64)
    count = 0
    for i in range(len(slots)):  # with no branch, which could not be predicted
        stored[count] = i
        count += is_stored[i]
    for k in range(count):
        _prefetch_rewards(words, slots[stored[k]], n)
    relabelled_returns(words, slots, n, gamma, low, high, out, new)
    _stored_returns(words, slots, stored[:count], n, gamma, low, high, out)


@kernel(**UNCOUNTED)
def _stored_returns(
    words: np.ndarray, slots: np.ndarray, which: np.ndarray, n: int, gamma: float, low: float, high: float, out: tuple
) -> None:
    for i in which:
        _stored_return(words, slots[i], n, gamma, low, high, i, out)


@kernel()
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


@kernel()
def keys_of(slots: np.ndarray, prefix: int, tail: int, size: int) -> tuple:
    """Return each slot's key, and the sum of their distances from the tail."""
    keys = np.empty(len(slots), np.int64)
    oldest, total = tail % size, 0
    for i, slot in enumerate(slots):
        distance = slot - oldest if slot >= oldest else slot - oldest + size
        keys[i] = prefix + tail + distance
        total += distance
    return keys, total


@kernel()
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


@kernel()
def add_eps(values: np.ndarray, largest: float, eps: float) -> int:
    """Add `eps` to each value. Returns the index of the first that is not within 0..`largest`, or -1."""
    bad = False
    for i in range(len(values)):  # with no exit, the loop is vectorised
        bad |= not (values[i] >= 0) & (values[i] <= largest)
    if bad:
        return int(np.argmin((values >= 0) & (values <= largest)))
    values += eps
    return -1


@kernel()
def importance_weights(chances: np.ndarray, rarest: float, beta: float) -> tuple[np.ndarray, float]:
    """Return the weights (P / min P)^-β and the scale (min P)^-β. The minimum is over `chances` and `rarest`."""
    for chance in chances:
        rarest = min(rarest, chance)
    weights = rarest / chances if beta else np.ones(len(chances))
    raise_to(weights, beta)
    return weights.astype(np.float32), rarest**-beta
