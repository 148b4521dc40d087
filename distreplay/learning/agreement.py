"""Whether a faster form of an update, compiled or replayed, gave what the eager update gave.

Each comparison is of lists of tensors: the agent's state, and after it the update's results, which change from 0.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from distreplay.agents.base import Update

RECHECK_GROWTH = 8  # the factor by which the uses between two checks grow
RECHECK_EVERY = 16_384  # the most uses between two checks
# It may differ from the eager update by this share of a tensor's change, plus this share of its size. That finds gross
# faults, and the tests find fine ones: a tensor may be all rounding, as is the running mean of normalised inputs.
TOLERANCE = 0.2, 1e-4


def next_check(uses: int) -> int:
    """The number of uses at which a faster form that was checked at `uses` is checked again."""
    return min(uses * RECHECK_GROWTH, uses + RECHECK_EVERY)


def results_of(update: Update) -> list[Tensor]:
    return [update.td_error, *update.priorities.values()]


@torch.no_grad()
def disagreement(fast: Sequence[Tensor], eager: Sequence[Tensor], before: Sequence[Tensor]) -> str | None:
    """Name a tensor in which the two differ by more than `TOLERANCE`, or return None."""
    starts = [*before, *map(torch.zeros_like, eager[len(before) :])]
    for ours, theirs, start in zip(fast, eager, starts, strict=True):
        ours, theirs, start = (x.double().nan_to_num(0, 0, 0) for x in (ours, theirs, start))
        allowed = TOLERANCE[0] * (theirs - start).norm() + TOLERANCE[1] * theirs.norm() + 1e-6 * theirs.numel() ** 0.5
        if (ours - theirs).norm() > allowed:
            return f"a tensor of shape {tuple(ours.shape)} came out unlike the eager update's"
    return None
