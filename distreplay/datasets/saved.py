"""The episodes of a saved buffer, or of a run's checkpoint."""

import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from distreplay.checkpoint.bucket import Bucket
from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.core.errors import InputError
from distreplay.core.files import exists, read_bytes
from distreplay.datasets.dataset import Dataset
from distreplay.datasets.recording import Recording
from distreplay.replay.episode import Episode
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.unpack_episodes import episodes_of, without_aside


def from_replay(saved: SavedReplay, recording: Recording | None = None) -> Dataset:
    def episodes() -> Iterator[tuple[int, Episode]]:
        stores = (without_aside(saved.blocks(entry), entry["aside"]) for entry in saved.stores)
        return enumerate(episodes_of(stores, saved.layout, marks=saved.interventions > 0))

    return Dataset(saved.spec.stored, saved.spec.action, episodes, recording)


def from_checkpoint(checkpoint: Checkpoint) -> Dataset:
    return from_replay(checkpoint.replay, recording_of(checkpoint))


def recording_of(checkpoint: Checkpoint) -> Recording | None:
    """A checkpoint of format 2 lacks its config, and then the run's tells how the steps were recorded."""
    config = checkpoint.manifest["identity"].get("config")
    if config is None and exists(file := RunFolder(checkpoint.folder.absolute().parent.parent).config):
        config = read_bytes(file).decode()
    return Recording.of_run(config) if config else None


def from_bucket(uri: str) -> Dataset:
    """Download a run's checkpoints. The copy is removed once nothing reads it."""
    bucket = Bucket(uri)
    copy = tempfile.TemporaryDirectory()
    names = [name for name in bucket.checked(bucket.sizes) if name.startswith("checkpoints/")]
    bucket.checked(lambda: bucket.download(names, Path(copy.name)))
    if (checkpoint := Checkpoints(Path(copy.name, "checkpoints")).newest()) is None:
        raise InputError(f"{uri} holds no run that has stored steps.")
    weakref.finalize(checkpoint.replay, copy.cleanup)
    return from_checkpoint(checkpoint)
