"""What comes out of a buffer. Arrays are NumPy, and nested like their space."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from distreplay.replay.frames import decoding
from distreplay.replay.frames.refs import flat
from distreplay.replay.options import Hindsight
from distreplay.replay.storage import kernels
from distreplay.replay.storage.layout import Field, Layout
from distreplay.replay.storage.rows import FRAMES, MIN_RELATIVE_PROB, ON_DEVICE, RELATIVE_PROB, Columns, columns_of

# The fields that `Batch` and `Sequences` have before and after `weight`, in their order.
_BEFORE_WEIGHT = itemgetter("reward", "discount", "terminated", "truncated", "key", "relabelled")
_AFTER_WEIGHT = itemgetter("probability", "episode", "step")


@dataclass(slots=True)
class Batch:
    """B transitions of m ≤ n steps each. The target is `reward + discount * value(next_obs)`."""

    obs: Any  # (B, *obs)
    action: Any  # (B, *action)
    reward: np.ndarray  # the discounted sum over the m steps
    discount: np.ndarray  # γ^m, or 0 after a termination
    terminated: np.ndarray
    truncated: np.ndarray
    key: np.ndarray
    relabelled: np.ndarray
    weight: np.ndarray
    probability: np.ndarray
    episode: np.ndarray  # with `step`, the identity of the first step, which outlasts saving and loading
    step: np.ndarray
    extra: dict[str, np.ndarray]  # stored and derived fields
    info: dict[str, np.ndarray]  # the stored entries of the first step's info
    next_obs: Any  # m steps later
    final_obs: Any = None  # with a return-to-go: the observation at which it stops
    weight_scale: float = 1.0  # the (N·P)^-β that the weights were divided by

    def __len__(self) -> int:
        return len(self.key)


@dataclass(slots=True)
class Sequences:
    """B runs of k single steps. Steps past a run's end are zero, their `mask` is False, and their key is -1."""

    obs: Any  # (B, k+1, *obs); with `ends_only`, (B, 2, *obs): of the first step and of the last
    action: Any  # (B, k, *action)
    reward: np.ndarray  # (B, k), as are the next four
    discount: np.ndarray  # γ, or 0 at a termination
    terminated: np.ndarray
    truncated: np.ndarray
    key: np.ndarray
    relabelled: np.ndarray  # (B,), as are the next four
    weight: np.ndarray
    probability: np.ndarray
    episode: np.ndarray
    step: np.ndarray
    extra: dict[str, np.ndarray]
    info: dict[str, np.ndarray]
    mask: np.ndarray  # (B, k)
    next_obs: Any = None  # with `ends_only`, (B, 2, *obs): after the first step and after the last
    weight_scale: float = 1.0
    # The rest come only from `sample_sequences`. There, `step` is that of the first trained step.
    burn_in: np.ndarray | None = None  # (B,): the steps before that one
    trained: np.ndarray | None = None  # (B, k): the steps to learn from. Only they have a key.
    state: np.ndarray | None = None  # (B, *state): as stored with the run's first step; zeros where it is relabelled

    def __len__(self) -> int:
        return len(self.key)


# From the references of one field's columns, by name, and the frames that they point into, to those columns.
ImageMaker = Callable[[Mapping[str, np.ndarray], np.ndarray, Field], Mapping[str, Any]]


def decode_images(refs: Mapping[str, np.ndarray], frames: np.ndarray, field: Field) -> Columns:
    """The `ImageMaker` of NumPy arrays. The columns are decoded together, as they share frames."""
    pixels = decoding.decode(flat(refs.values()), frames, field.size, threads=True)
    images = {}
    start = 0
    for name, column in refs.items():
        images[name] = pixels[start : start + column.size].view(field.dtype).reshape(column.shape + field.shape)
        start += column.size
    return images


class Unpacker:
    """Turns the shards' flat columns into what users get."""

    def __init__(self, layout: Layout, hindsight: Hindsight | None) -> None:
        self._spec = layout.spec
        self._space = layout.spec.visible(hindsight)
        self._scaled = [f for path in self._space.leaves if (f := layout.fields[f"obs/{path}"]).scaled]
        self._frames = [layout.frames[name] for path in self._space.leaves if (name := f"obs/{path}") in layout.frames]
        self._first = next(iter(self._space.leaves))
        self._groups: dict[tuple[str, ...], list[tuple[str, str, str]]] = {}  # by the names of all columns

    def __call__(
        self, columns: Columns, by: str | None, beta: float, decode: bool = True, images: ImageMaker = decode_images
    ) -> Any:
        if FRAMES in columns:
            self._add_images(columns, images)
        for field in self._scaled if decode else ():
            for name in columns_of(field, columns):
                columns[name] = field.decode(columns[name])
        if ON_DEVICE in columns:
            gathered: Any = columns.pop(ON_DEVICE)
            columns.update(gathered.tensors)
        named: dict[str, Columns] = {"extra": {}, "info": {}}
        if (names := tuple(columns)) not in self._groups:
            self._groups[names] = [(n, *n.partition("/")[::2]) for n in names if n.startswith(("extra/", "info/"))]
        for name, group, key in self._groups[names]:
            named[group][key] = columns[name]
        obs, action = self._space.nest(columns, "obs/"), self._spec.action.nest(columns, "action/")
        weight, scale = self._weights(columns, by, beta)
        values: list[Any] = [obs, action, *_BEFORE_WEIGHT(columns), weight, *_AFTER_WEIGHT(columns), *named.values()]
        next_obs = self._obs(columns, "next_obs/")
        if "unpadded" in columns:
            values += [columns["unpadded"], next_obs, scale, *map(columns.get, ("burn_in", "trained", "state"))]
            return Sequences(*values)
        values += [next_obs, self._obs(columns, "final_obs/"), scale]
        return Batch(*values)

    def _add_images(self, columns: Columns, images: ImageMaker) -> None:
        """Put images in the place of references. A field that a mirror has gathered has none."""
        frames = columns.pop(FRAMES)
        for field in self._frames:
            if refs := {name: columns[name] for name in columns_of(field, columns)}:
                columns.update(images(refs, frames, field))

    def _obs(self, columns: Columns, prefix: str) -> Any:
        return self._space.nest(columns, prefix) if prefix + self._first in columns else None

    def _weights(self, columns: Columns, by: str | None, beta: float) -> tuple[np.ndarray, float]:
        if by is None:
            return np.ones(len(columns["key"]), np.float32), 1.0
        rarest = columns[MIN_RELATIVE_PROB][0] if self._spec.priorities[by].normalize == "buffer" else np.inf
        return kernels.importance_weights(columns[RELATIVE_PROB], rarest, float(beta))
