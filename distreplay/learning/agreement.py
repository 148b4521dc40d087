"""Whether a faster form of an update, compiled or replayed, gave what the eager update gave.

Each comparison is of lists of tensors: the agent's state, and after it the update's results, which change from 0.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distreplay.agents.base import Update

RECHECK_GROWTH = 8  # the factor by which the uses between two checks grow
RECHECK_EVERY = 16_384  # the most uses between two checks
# It may never differ from the eager update by more than this share of a tensor's change, plus this share of its size.
# That passes the rounding of bfloat16, and the sign of a gradient that is all rounding.
TOLERANCE = 0.2, 1e-4
# The same shares, for what rounding does even to a tensor that no jitter reaches.
LEAST_ROUNDING = 1e-5, 5e-7
JITTER = {False: 2.0**-21, True: 2.0**-9}  # the largest share that is added to a value: in float32, and with bfloat16
JITTER_MARGIN = 8  # rounding may do this many times what one jitter did


def next_check(uses: int) -> int:
    """The number of uses at which a faster form that was checked at `uses` is checked again."""
    return min(uses * RECHECK_GROWTH, uses + RECHECK_EVERY)


def results_of(update: Update) -> list[Tensor]:
    return [update.td_error, *update.priorities.values()]


def unlike(x: Tensor) -> str:
    return f"a tensor of shape {tuple(x.shape)} came out unlike the eager update's"


def disagreement(fast: Sequence[Tensor], eager: Sequence[Tensor], before: Sequence[Tensor]) -> str | None:
    """Name a tensor in which the two differ by more than any rounding explains, or return None."""
    for ours, theirs, whole in zip(_changes(fast, before), _changes(eager, before), _changes(eager, []), strict=True):
        allowed = TOLERANCE[0] * theirs.norm() + TOLERANCE[1] * whole.norm() + 1e-6 * whole.numel() ** 0.5
        if (ours - theirs).norm() > allowed:
            return unlike(ours)
    return None


@torch.no_grad()
def jitter(state: Sequence[Tensor], after: Sequence[Tensor], has_halves: bool) -> None:
    """Move each float that an update changes, from `state` to `after`, by about as much as rounding does."""
    generator = torch.Generator().manual_seed(0)
    for x, changed in zip(state, after, strict=True):
        if x.is_floating_point() and not torch.equal(x, changed):
            x.addcmul_(x, torch.rand(x.shape, generator=generator), value=JITTER[has_halves])


def beyond_rounding(
    fast: Sequence[Tensor],
    eager: Sequence[Tensor],
    before: Sequence[Tensor],
    jittered: Sequence[Tensor],
    before_jittered: Sequence[Tensor],
) -> set[int]:
    """Return the places of the tensors in which the two differ by far more than a `jitter` moves the fast one.

    No fixed share can be that tight. A TD error may be the small difference of large values, and Adam makes a whole
    step of a gradient that is all rounding. Rounding now and then opens a ReLU, though, which the jitter may not.
    """
    changes = _changes(fast, before), _changes(eager, before), _changes(jittered, before_jittered), _changes(eager, [])
    places = set()
    for place, (ours, theirs, moved, whole) in enumerate(zip(*changes, strict=True)):
        least = LEAST_ROUNDING[0] * theirs.norm() + LEAST_ROUNDING[1] * whole.norm() + 1e-9 * whole.numel() ** 0.5
        if (ours - theirs).norm() > JITTER_MARGIN * (ours - moved).norm() + least:
            places.add(place)
    return places


def _changes(after: Sequence[Tensor], before: Sequence[Tensor]) -> Iterator[Tensor]:
    for place, x in enumerate(after):
        yield _finite(x) - _finite(before[place]) if place < len(before) else _finite(x)


def _finite(x: Tensor) -> Tensor:
    return x.detach().double().nan_to_num(0, 0, 0)
