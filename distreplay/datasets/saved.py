"""The episodes of a saved buffer, or of a run's checkpoint."""

import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from distreplay.checkpoint.bucket import Bucket
from distreplay.checkpoint.store import Checkpoints
from distreplay.core.errors import InputError
from distreplay.datasets.dataset import Dataset
from distreplay.replay.episode import Episode
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.unpack_episodes import episodes_of, without_aside


def from_replay(saved: SavedReplay) -> Dataset:
    def episodes() -> Iterator[Episode]:
        stores = (without_aside(saved.blocks(entry), entry["aside"]) for entry in saved.stores)
        return episodes_of(stores, saved.layout, marks=saved.interventions > 0)

    return Dataset(saved.spec.stored, saved.spec.action, episodes)


def from_bucket(uri: str) -> Dataset:
    """Download a run's checkpoints. The copy is removed once nothing reads it."""
    bucket = Bucket(uri)
    copy = tempfile.TemporaryDirectory()
    names = [name for name in bucket.checked(bucket.sizes) if name.startswith("checkpoints/")]
    bucket.checked(lambda: bucket.download(names, Path(copy.name)))
    if (checkpoint := Checkpoints(Path(copy.name, "checkpoints")).newest()) is None:
        raise InputError(f"{uri} holds no run that has stored steps.")
    weakref.finalize(checkpoint.replay, copy.cleanup)
    return from_replay(checkpoint.replay)
