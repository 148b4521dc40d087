"""Action masks in the forms that envs give them, and what an empty one means at an end. It uses NumPy alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.core.steps import Steps
from distreplay.core.values import BadValue, as_numbers

WAY_OUT = "To train without masks, set env.action_mask=false."


def as_flags(label: str, mask: Any, parts: ActionParts) -> np.ndarray:
    """Return a mask as one flag for each choice. It may come in pieces, as Gymnasium's `sample` takes it."""
    flags = np.concatenate([np.empty(0), *_pieces(label, mask, parts.space.tree)])
    if len(flags) != parts.choices:
        raise BadValue(f"{label} has {len(flags)} values, but {needed_flags(parts)}")
    if not ((flags == 0) | (flags == 1)).all():
        raise BadValue(f"{label} must be 1 for a legal action and 0 for any other, not {flags.tolist()}. {WAY_OUT}")
    return flags.astype(np.int8)


def with_dead_ends(parts: ActionParts, steps: Steps) -> Steps:
    """Count a truncation as a termination where its last mask allows nothing, as no target can go on from there."""
    is_dead_end = steps.ended & ~parts.flags(steps.next_obs).any(1)
    return steps._replace(terminated=steps.terminated | is_dead_end)


def _pieces(label: str, mask: Any, action: Mapping[str, Any]) -> list[np.ndarray]:
    """The arrays of a mask, in the order of the tree of its `action`."""
    if isinstance(mask, Mapping) or (isinstance(mask, tuple) and action["kind"] == "tuple"):
        given = mask if isinstance(mask, Mapping) else dict(enumerate(mask))
        pieces = []
        for key, node in action.get("items", ()):
            if needed := ActionParts(Space(node, "action")).choices:
                own = [] if given.get(key) is None else _pieces(f"{label}[{key!r}]", given[key], node)
                if (found := sum(map(len, own))) != needed:
                    raise BadValue(
                        f"{label}[{key!r}] has {found} values, but that part has {needed} choices. {WAY_OUT}"
                    )
                pieces += own
        return pieces
    if isinstance(mask, tuple) or (isinstance(mask, list) and mask and np.ndim(mask[0])):
        return [piece for part in mask if part is not None for piece in _pieces(label, part, action)]
    return [as_numbers(label, mask).ravel()]


def needed_flags(parts: ActionParts) -> str:
    return f"the action {parts.space} has {parts.choices} choices in all. Give one flag for each. {WAY_OUT}"
