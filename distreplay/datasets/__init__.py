"""Episodes on disk. `read_dataset` opens each format, and `write_dataset` writes Minari's."""

import os
from pathlib import Path

from distreplay.checkpoint.store import Checkpoints
from distreplay.core.errors import InputError
from distreplay.core.files import is_uri
from distreplay.datasets.dataset import Dataset
from distreplay.datasets.minari import from_minari, write_dataset
from distreplay.datasets.saved import from_bucket, from_replay
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.saving import MANIFEST

__all__ = ["Dataset", "read_dataset", "write_dataset"]


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Open the folder of a Minari dataset, of a saved buffer, or of a run, which may be in a bucket."""
    if is_uri(path):
        return from_bucket(os.fspath(path))
    folder = Path(path).expanduser()
    if not os.path.isdir(folder):
        raise InputError(
            f"There is no dataset at {folder}. Record one with `distreplay collect`; `make data` builds those "
            "that the presets use."
        )
    if (folder / MANIFEST).exists():
        saved = SavedReplay(folder)
        saved.check_files()
        return from_replay(saved)
    if checkpoint := Checkpoints(folder / "checkpoints").newest():
        return from_replay(checkpoint.replay)
    for data in (folder / "data", folder):
        if (data / "metadata.json").is_file():
            return from_minari(data)
    raise InputError(f"{folder} holds no Minari dataset (data/metadata.json), saved buffer or checkpoint.")
