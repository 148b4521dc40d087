"""Where each value sits in a stored row.

Row t of an episode holds observation t, and the action, reward and fields of the step taken from it. The last
row holds the last observation alone, and any running return that a piece starts from. The rows of an episode, or of
one piece of it, are a *segment*.

Rows are made with their images in them. On the way to a shard the images become *frames*, which are compressed and
kept apart, and the rows get references in their place.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.machine import format_bytes
from distreplay.core.spaces import Leaf
from distreplay.core.validation import suggestion
from distreplay.replay.frames.codecs import CODECS, LZ4
from distreplay.replay.frames.packing import pack, unpack
from distreplay.replay.frames.refs import REF
from distreplay.replay.spec import Spec
from distreplay.replay.storage.block import Block, cut, join

HEADER = [
    ("episode", "<i8"),
    ("step", "<i4"),  # the index in the whole episode
    ("ahead", "<i4"),  # rows after this one in its segment
    ("behind", "<i4"),  # rows before it
    ("flags", "<i4"),
    ("reward", "<f4"),
]
# The same, as indices of a row's 4-byte words.
STEP = 2
AHEAD = 3
BEHIND = 4
FLAGS = 5
REWARD = 6

IS_STEP = 1  # a step that may be drawn: neither context nor a last observation
TERMINATED = 2  # the segment ends in a termination
CONTINUES = 4  # the episode goes on after the segment
PIECE = 8  # the segment is not a whole episode
INTERVENED = 16  # a person took this step

STORAGE = ("float32", "float16", "uint8", "drop")
MAX_ROW_BYTES = 2 * 10**9  # NumPy holds the size of a dtype in 32 bits
DRAWN_HEADER_BYTES = 32  # about what a drawn step's key, reward, discount and flags take
TREE_BYTES = 8 * 16 / 15  # that a sum tree takes for each row
LEAST_IMAGE = 1024  # values, from which on a reference adds under 2% to a frame that does not compress
LEAST_ARRAY = 128  # values of any leaf that is compressed when a codec is named
CONVERTED_BYTES = 2**24  # of decoded rows at a time


@dataclass(frozen=True)
class Field:
    name: str  # obs/<path>, action/<path>, extra/<name> or info/<name>
    shape: tuple[int, ...]  # in one row: of a stack, one frame
    dtype: np.dtype  # as stored
    offset: int
    size: int  # bytes
    leaf: Leaf | None = None
    stack: int = 0  # frames in an observation; 0 where it is no stack
    scaled: bool = False  # floats in 0..1, stored as bytes
    frame: Field | None = None  # where this is a reference: the field that it stands for

    @property
    def inline(self) -> Field:
        """The field as it is in a row that holds its images."""
        return self.frame or self

    def decode(self, stored: np.ndarray) -> np.ndarray:
        if not self.scaled or self.leaf is None:
            return stored
        return np.divide(stored, 255, dtype=self.leaf.dtype)


class Layout:
    """The fields of a row, by name, and the structured `dtype` that holds them.

    Its rows hold their images. Those of the layout `stored`, which is made from it as `inline`, refer to them.
    """

    def __init__(self, spec: Spec, inline: Layout | None = None) -> None:
        self.spec = spec
        self.inline = inline or self
        self.fields: dict[str, Field] = {}
        self._end = np.dtype(HEADER).itemsize
        self._check_keys()
        for path, leaf in spec.stored.leaves.items():
            if inline and (frame := inline.frames.get(f"obs/{path}")):
                self._add(frame.name, (), REF, stack=frame.stack, frame=frame)
            else:
                self._add_leaf("obs", path, leaf, spec.frame_stack.get(path, 0))
        for path, leaf in spec.action.leaves.items():
            self._add_leaf("action", path, leaf, 0)
        masks = {"mask": ((spec.masks.members,), "bool")} if spec.masks else {}
        for group, columns in (("extra", {**spec.extra, **masks}), ("info", spec.info)):
            for name, (shape, dtype) in columns.items():
                self._add(f"{group}/{name}", shape, np.dtype(dtype))
        parts = [(f.name, f.dtype, f.shape) for f in self.fields.values()]
        self.dtype = np.dtype([*HEADER, *parts, ("padding", "u1", (-self._end % 4,))])

    @cached_property
    def frames(self) -> dict[str, Field]:
        """The fields that a shard keeps as frames: images, and where a codec is named, all large observations."""
        compress = self.spec.compress
        found = {}
        for field in self.inline.group("obs") if compress else ():
            values = math.prod(field.shape)
            if values >= LEAST_ARRAY if compress in CODECS else (values >= LEAST_IMAGE and len(field.shape) > 1):
                found[field.name] = field
        return found

    @property
    def frame_bytes(self) -> int:
        """The size of one row's frames before they are compressed."""
        return sum(field.size for field in self.frames.values())

    @cached_property
    def stored(self) -> Layout:
        """The layout of the rows in a shard, in a `Block` and in a file."""
        return Layout(self.spec, self) if self.frames and self.inline is self else self

    def pack(self, block: Block) -> Block:
        """Compress a block whose rows hold their images."""
        if not self.frames:
            return block
        codec = LZ4 if self.spec.compress == "auto" else CODECS.get(str(self.spec.compress))
        inline = block.rows.view(self.inline.dtype)
        # Pieces that lie side by side are of different envs.
        in_piece = inline["flags"] & PIECE != 0
        scenes = np.flatnonzero((inline["behind"] == 0) & (in_piece | np.roll(in_piece, 1)))
        rows, frames = pack(inline, self.stored.dtype, codec, scenes.tolist())
        return Block(rows, block.priorities, frames)

    def unpack(self, block: Block) -> np.ndarray:
        """Return a block's rows with their images in them, whichever `compress` it was made under."""
        dtype = self.inline.dtype
        return block.rows if block.rows.dtype == dtype else unpack(block.rows, block.frames, dtype)

    def adopt(self, block: Block) -> Block:
        """Convert a block that was made under another `compress`, if other fields were frames there."""
        if block.rows.dtype == self.stored.dtype:
            return block
        step = max(CONVERTED_BYTES // self.inline.dtype.itemsize, 1)
        parts = (cut(block, start, start + step) for start in range(0, len(block.rows), step))
        return join([self.pack(Block(self.unpack(part), part.priorities)) for part in parts])

    def group(self, name: str) -> list[Field]:
        return [field for field in self.fields.values() if field.name.startswith(name + "/")]

    def bytes_per_row(self) -> float:
        """Return the memory of a row, with its drawable flag, returns, priorities and share of their trees."""
        spec = self.spec
        returns = spec.derived.return_to_go + spec.running_return
        return self.dtype.itemsize + 1 + 4 * returns + len(spec.priorities) * (8 + TREE_BYTES)

    def drawn_bytes(self, length: int = 0, ends_only: bool = False, decode: bool = True) -> int:
        """Return about how much memory one drawn transition takes, or with a `length` one window."""
        derived = self.spec.derived
        obs = 0
        step = DRAWN_HEADER_BYTES
        for field in self.inline.fields.values():
            size = field.size * (field.leaf.dtype.itemsize if field.leaf and field.scaled and decode else 1)
            if field.name.startswith("obs/"):
                obs += size * max(field.stack, 1)
            else:
                step += size * (1 + derived.past_actions * field.name.startswith("action/"))
        if derived.one_hot:
            action = self.spec.action.leaves["action"]
            step += 4 * (int(action.high) - int(action.low) + 1)
        steps = max(length, 1)
        return obs * (4 if ends_only else steps + 1) + step * steps

    def check_rows(self, rows: np.ndarray) -> None:
        """Refuse rows that were packed for another layout, which the kernels would read out of bounds."""
        if rows.itemsize != self.dtype.itemsize:
            raise InputError(f"These rows have {rows.itemsize} bytes each, and the buffer's {self.dtype.itemsize}.")

    def _add(self, name: str, shape: tuple[int, ...], dtype: np.dtype, **more: object) -> None:
        size = math.prod(shape) * dtype.itemsize
        if self._end + size > MAX_ROW_BYTES:
            raise InputError(
                f"With {name} of shape {shape}, a step takes over {format_bytes(MAX_ROW_BYTES)}, which is the limit. "
                "Store less of each step."
            )
        self.fields[name] = Field(name, shape, dtype, self._end, size, **more)  # type: ignore[arg-type]
        self._end += size

    def _add_leaf(self, group: str, path: str, leaf: Leaf, stack: int) -> None:
        shadowed = group == "action" and path in self.spec.obs.leaves
        how = None if shadowed else self.spec.storage.get(path)
        if how is not None and leaf.dtype.kind != "f":
            raise InputError(f"storage: {path!r} is {leaf}; only floats can be stored as {how}.")
        if how == "uint8" and (group == "action" or leaf.low.min() < 0 or leaf.high.max() > 1):
            raise InputError(f"storage: uint8 is for observations within 0..1, but {path!r} is {leaf}.")
        if stack and leaf.shape[:1] != (stack,):
            raise InputError(
                f"frame_stack: {path!r} has shape {leaf.shape}, which does not start with {stack} frames. Give "
                "the space of the stacked observation, as Gymnasium's FrameStackObservation makes it."
            )
        shape = leaf.shape[1:] if stack else leaf.shape
        dtype = np.dtype(how or leaf.dtype)
        self._add(f"{group}/{path}", shape, dtype, leaf=leaf, stack=stack, scaled=how == "uint8")

    def _check_keys(self) -> None:
        spec = self.spec
        paths = list(spec.obs.leaves)
        for key, how in spec.storage.items():
            if how not in STORAGE:
                raise InputError(f"storage: {key!r} must be one of {', '.join(STORAGE)}, not {how!r}.")
            branch = how == "drop" and any(path.startswith(f"{key}/") for path in paths)
            if key not in paths and not branch and (how == "drop" or key not in spec.action.leaves):
                raise InputError(f"storage: {key!r} is not a key of {spec.obs}.{suggestion(key, paths)}")
        if not spec.stored.leaves or ("items" not in spec.obs.tree and spec.storage.get("obs") == "drop"):
            raise InputError("storage drops the whole observation. Keep at least one key.")
        for key in spec.frame_stack:
            if key not in paths:
                raise InputError(f"frame_stack: {key!r} is not a key of {spec.obs}.{suggestion(key, paths)}")
