"""What comes out of a buffer. Arrays are NumPy, and nested like their space."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from distreplay.replay.layout import Layout
from distreplay.replay.mixing import RAREST, RELATIVE
from distreplay.replay.options import Hindsight
from distreplay.replay.ring import Columns


@dataclass(slots=True)
class Batch:
    """B transitions of m ≤ n steps each. The target is `reward + discount * value(next_obs)`."""

    obs: Any  # (B, *obs)
    action: Any  # (B, *action)
    reward: np.ndarray  # the discounted sum over the m steps
    next_obs: Any  # m steps later
    discount: np.ndarray  # γ^m, or 0 after a termination
    terminated: np.ndarray
    truncated: np.ndarray
    relabelled: np.ndarray
    weight: np.ndarray
    probability: np.ndarray
    key: np.ndarray
    episode: np.ndarray  # with `step`, the identity of the first step, which outlasts saving and loading
    step: np.ndarray
    extra: dict[str, np.ndarray]  # stored and derived fields
    info: dict[str, np.ndarray]
    final_obs: Any = None  # with a return-to-go: the observation at which it stops

    def __len__(self) -> int:
        return len(self.key)


@dataclass(slots=True)
class Sequences:
    """B runs of k single steps. Steps past a run's end are zero, their `mask` is False, and their key is -1."""

    obs: Any  # (B, k+1, *obs); with `ends_only`, (B, 2, *obs): of the first step and of the last
    action: Any  # (B, k, *action)
    reward: np.ndarray  # (B, k), as are the next five
    discount: np.ndarray  # γ, or 0 at a termination
    terminated: np.ndarray
    truncated: np.ndarray
    mask: np.ndarray
    key: np.ndarray
    relabelled: np.ndarray  # (B,), as are the next four
    weight: np.ndarray
    probability: np.ndarray
    episode: np.ndarray
    step: np.ndarray
    extra: dict[str, np.ndarray]
    info: dict[str, np.ndarray]
    next_obs: Any = None  # with `ends_only`, (B, 2, *obs): after the first step and after the last

    def __len__(self) -> int:
        return len(self.key)


class Unpacker:
    """Turns the shards' flat columns into what users get."""

    def __init__(self, layout: Layout, hindsight: Hindsight | None) -> None:
        self._spec = layout.spec
        self._space = layout.spec.visible(hindsight)
        self._scaled = [f for path in self._space.leaves if (f := layout.fields[f"obs/{path}"]).scaled]
        self._first = next(iter(self._space.leaves))

    def __call__(self, columns: Columns, by: str | None, beta: float, decode: bool = True) -> Any:
        if decode:
            for field in self._scaled:
                for name in (field.name, "next_" + field.name, "final_" + field.name):
                    if name in columns:
                        columns[name] = field.decode(columns[name])
        parts: dict[str, Any] = {name: columns[name] for name in _PLAIN}
        parts["extra"], parts["info"] = {}, {}
        for name in columns:
            if name.startswith(("extra/", "info/")):
                group, _, key = name.partition("/")
                parts[group][key] = columns[name]
        for name in ("obs", "next_obs", "final_obs"):
            if f"{name}/{self._first}" in columns:
                parts[name] = self._space.nest(columns, name + "/")
        parts["action"] = self._spec.action.nest(columns, "action/")
        parts["weight"] = self._weights(columns, by, beta)
        return Sequences(mask=columns["mask"], **parts) if "mask" in columns else Batch(**parts)

    def _weights(self, columns: Columns, by: str | None, beta: float) -> np.ndarray:
        if by is None:
            return np.ones(len(columns["key"]), np.float32)
        relative = columns[RELATIVE]
        rarest = relative.min()
        if self._spec.priorities[by].normalize == "buffer":
            rarest = min(rarest, columns[RAREST].min())
        return ((rarest / relative) ** beta).astype(np.float32)


_PLAIN = (
    "reward",
    "discount",
    "terminated",
    "truncated",
    "relabelled",
    "probability",
    "key",
    "episode",
    "step",
)
