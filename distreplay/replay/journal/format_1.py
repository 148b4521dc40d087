"""Reading a buffer of format 1, which has no journal.

Its rows are in *chunks*: plain .npy files with the images inside the rows, whose checksums are in the manifest.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.core.files import read_verified
from distreplay.replay.journal.npy import parse_array, parsing
from distreplay.replay.storage.block import Block


def upgraded(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return a store's entry with all that format 2 added. It names no log, and its priorities are its rows'."""
    held = {"start": entry["tail"], "rows": entry["head"] - entry["tail"]}
    priorities = {name: held | file for name, file in entry["priorities"].items()}
    return {"log": None, "flush": 0, "outside": {}, "copies": 0, **entry, "priorities": priorities}


def is_chunk(entry: Mapping[str, Any]) -> bool:
    """Whether a manifest lists a chunk here, and not a segment. One of a later format may still list chunks."""
    return "sha256" in entry


def read_chunk(folder: Path, entry: Mapping[str, Any], dtype: np.dtype) -> Block:
    data = read_verified(folder, entry)
    with parsing(folder / entry["file"]):
        rows = parse_array(data, "u1", (entry["rows"], dtype.itemsize))
        return Block(rows.view(dtype).ravel(), {})
