"""A fitted action prior as plain data, and its file. Loads no torch."""

import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import exists, make_folder, newer_format, read_bytes, replace_file
from distreplay.core.spaces import Space
from distreplay.core.validation import whole
from distreplay.core.weights import PARSE_ERRORS, matches_checksum, pack_safetensors, unpack_safetensors

FORMAT = 1
META_KEY = "distreplay.prior"
REFIT = "Make one with `distreplay fit-prior`."


def flow_width(actions: int) -> int:
    """How many dimensions the flow has for this many action dimensions. A coupling layer needs at least two."""
    return max(actions, 2)


@dataclass(frozen=True, eq=False)
class Prior:
    """A flow over actions scaled to -1..1, so it also serves an env whose bounds differ from the data's."""

    history: int  # h: how many past actions it reads
    action_shape: tuple[int, ...]
    low: Any  # the bounds of the data's actions, as nested lists
    high: Any
    layers: int  # the flow's affine layers
    hidden: tuple[int, ...]  # the hidden widths of each layer's network
    arrays: dict[str, np.ndarray]  # the flow's weights

    def check(self, action: Space) -> None:
        """Raise InputError unless it was fitted to actions of this shape."""
        if action.tree["kind"] != "box" or action.leaves[action.root].shape != self.action_shape:
            raise InputError(
                f"The prior was fitted to Box actions of shape {self.action_shape}, but the env's are "
                f"{action}. Fit a prior to a dataset with the env's actions."
            )


def write_prior(path: str | Path, prior: Prior) -> None:
    """Write the prior as one safetensors file, atomically."""
    path = Path(path)
    arrays = {name: np.ascontiguousarray(array) for name, array in prior.arrays.items()}
    meta = {"format": FORMAT} | {name: value for name, value in vars(prior).items() if name != "arrays"}
    data = pack_safetensors(arrays, meta, META_KEY)
    try:
        make_folder(path.parent)
        replace_file(path, data)
    except OSError as error:
        raise InputError(f"Cannot write the prior {path}: {error.strerror}. Choose another path.") from None


def read_prior(path: str | Path) -> Prior:
    """Read what `write_prior` wrote. Raises InputError if the file is missing, damaged or of a newer format."""
    path = Path(path)
    if not exists(path) or path.is_dir():
        raise InputError(f"There is no prior file at {path}. {REFIT}")
    data = read_bytes(path)
    try:
        arrays, meta = unpack_safetensors(data, META_KEY)
        if meta["format"] <= FORMAT:
            shape = tuple(meta["action_shape"])
            hidden = tuple(meta["hidden"])
            prior = _checked(Prior(meta["history"], shape, meta["low"], meta["high"], meta["layers"], hidden, arrays))
            if not matches_checksum(arrays, meta):
                raise ValueError("its checksum is not the one saved")
            return prior
    except PARSE_ERRORS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise CorruptError(f"{path} is damaged, or is not an action prior: {cause}. {REFIT}") from None
    raise newer_format(path, meta["format"], FORMAT)


def _checked(prior: Prior) -> Prior:
    whole("each size", prior.history, prior.layers, *prior.hidden, *prior.action_shape)
    actions = math.prod(prior.action_shape)
    sizes = (flow_width(actions) + prior.history * actions, *prior.hidden, 2 * flow_width(actions))
    shapes = {
        f"layer{layer}.{kind}{index}": (rows, fan_out)
        for layer in range(min(prior.layers, len(prior.arrays) + 1))
        for index, (fan_in, fan_out) in enumerate(pairwise(sizes))
        for kind, rows in (("weight", fan_in), ("bias", 1))
    }
    if shapes != {name: array.shape for name, array in prior.arrays.items()}:
        raise ValueError("its weights do not have the sizes that it states")
    if not all(np.isfinite(array).all() for array in prior.arrays.values()):
        raise ValueError("its weights are not all finite")
    return prior
