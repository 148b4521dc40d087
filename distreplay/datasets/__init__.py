"""Episodes on disk. `read_dataset` opens each format, and `write_dataset` writes Minari's."""

import os
from pathlib import Path

from distreplay.checkpoint import store
from distreplay.core.errors import InputError
from distreplay.core.files import is_uri
from distreplay.datasets.dataset import Dataset
from distreplay.datasets.minari import from_minari, write_dataset
from distreplay.datasets.saved import from_bucket, from_checkpoint, from_replay, recording_of
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.saving import MANIFEST

__all__ = ["Dataset", "read_dataset", "write_dataset"]


def read_dataset(path: str | os.PathLike[str], *, split: bool = False) -> Dataset:
    """Open the folder of a Minari dataset, of a saved buffer, or of a run, which may be in a bucket.

    An episode with a terminated or truncated flag before its last step is an error, or with `split` is split there.
    """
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
        is_checkpoint = (folder / store.MANIFEST).exists()
        return from_replay(saved, recording_of(store.Checkpoint(folder)) if is_checkpoint else None)
    if checkpoint := store.Checkpoints(folder / "checkpoints").newest():
        return from_checkpoint(checkpoint)
    for data in (folder / "data", folder):
        if (data / "metadata.json").is_file():
            return from_minari(data, split)
    raise InputError(f"{folder} holds no Minari dataset (data/metadata.json), saved buffer or checkpoint.")
