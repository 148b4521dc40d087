"""Writing a buffer to disk. The format is in docs/checkpoints.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from distreplay.core.files import write_manifest
from distreplay.core.rpc import ActorHandle
from distreplay.replay.journal.folder import SegmentFolder, names_of
from distreplay.replay.storage.shard import Shard

FORMAT = "distreplay-replay"
VERSION = 3
MANIFEST = "replay.json"
DATA_FOLDERS = ("chunks", "../chunks")  # beside the manifest, or shared by a run's checkpoints


def save_replay(segments: SegmentFolder, handles: Sequence[ActorHandle[Shard]], description: Mapping[str, Any]) -> None:
    """Save shards, with the manifest beside the folder of `segments`. Then delete what only the last save needed."""
    entries = segments.save(handles)
    write_replay_manifest(segments.path.parent, description, entries, DATA_FOLDERS[0])
    segments.keep_only(names_of(entries))


def write_replay_manifest(folder: Path, description: Mapping[str, Any], entries: Sequence[Any], data: str) -> None:
    write_manifest(folder / MANIFEST, FORMAT, VERSION, {**description, "data": data, "stores": entries})
