"""Writing a buffer to disk. The format is in docs/checkpoints.md."""

import contextlib
import io
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.errors import RunError
from distreplay.files import sync_folder, write_data, write_manifest
from distreplay.replay.storage.layout import Layout
from distreplay.replay.storage.shard import Shard
from distreplay.rpc import ActorHandle

FORMAT, VERSION = "distreplay-replay", 1
MANIFEST = "replay.json"
DATA_FOLDERS = ("chunks", "../chunks")  # beside the manifest, or shared by a run's checkpoints
CHUNK_BYTES = 16_000_000

_OURS = re.compile(r"(rows|priorities)-[0-9a-f]{16}\.npy")


class ChunkPool:
    """A folder of chunks. It remembers which rows of each shard are there, so a save writes only new ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.known: dict[int, list[dict[str, Any]]] = {}

    def save(self, handles: Sequence[ActorHandle[Shard] | dict[str, Any]], layout: Layout) -> list[dict[str, Any]]:
        """Stream each shard to disk while it goes on serving. Returns their entries for a manifest.

        Each is saved as it was when its turn came. An earlier entry in place of a handle is kept as it is.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        entries = [
            handle if isinstance(handle, dict) else self._save_shard(i, handle, layout)
            for i, handle in enumerate(handles)
        ]
        sync_folder(self.folder)
        return entries

    def keep_only(self, used: Collection[str]) -> None:
        for path in self.folder.glob("*.npy"):
            if _OURS.fullmatch(path.name) and path.name not in used:
                path.unlink(missing_ok=True)

    def _save_shard(self, shard: int, handle: ActorHandle[Shard], layout: Layout) -> dict[str, Any]:
        chunks = []
        for chunk in self.known.get(shard, ()):
            path = self.folder / chunk["file"]
            if not path.is_file() or path.stat().st_size != chunk["bytes"]:
                break
            chunks.append(chunk)
        save, since = secrets.randbits(62), chunks[-1]["start"] + chunks[-1]["rows"] if chunks else 0
        try:
            entry = handle.call(Shard.snapshot, save, since).result()
            # A shard in this process gives views, which must be written before it takes another call.
            entry["priorities"] = {name: self._write("priorities", p) for name, p in entry["priorities"].items()}
            gone = TimeoutError(f"The save stalled for so long that shard {shard} dropped steps it had yet to write.")
            for start, spans in read_rows(handle, layout, max(since, entry["tail"]), entry["head"], gone, save):
                chunks.append({**self._write("rows", spans), "start": start, "rows": sum(map(len, spans))})
        finally:
            with contextlib.suppress(RunError):  # nor is the answer awaited, as the shard may be why the save failed
                handle.call(Shard.end_save, save)
        self.known[shard] = [chunk for chunk in chunks if chunk["start"] + chunk["rows"] > entry["tail"]]
        return {**entry, "chunks": list(self.known[shard])}

    def _write(self, kind: str, spans: Sequence[np.ndarray]) -> dict[str, Any]:
        return write_data(self.folder / f"{kind}-{secrets.token_hex(8)}.npy", _npy(spans))


def read_rows(
    handle: ActorHandle[Shard], layout: Layout, start: int, stop: int, gone: Exception, save: int | None = None
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield a shard's rows from `start` up to `stop` in chunks, each with its position. Raises `gone` if any are."""
    limit = max(CHUNK_BYTES // layout.dtype.itemsize, 1)
    while start < stop:
        if (spans := handle.call(Shard.export, start, min(start + limit, stop), save).result()) is None:
            raise gone
        yield start, spans
        start += sum(map(len, spans))


def write_replay_manifest(folder: Path, description: Mapping[str, Any], entries: Sequence[Any], data: str) -> None:
    write_manifest(folder / MANIFEST, FORMAT, VERSION, {**description, "data": data, "stores": entries})


def files_of(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [file for entry in entries for file in (*entry["chunks"], *entry["priorities"].values())]


def _npy(spans: Sequence[np.ndarray]) -> Iterator[Any]:
    """Yield the parts of one .npy file that holds the spans, without copying them. Rows are written as plain bytes."""
    count, dtype = sum(map(len, spans)), spans[0].dtype
    shape, descr = ((count, dtype.itemsize), "|u1") if dtype.names else ((count,), dtype.str)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    yield header.getvalue()
    for span in spans:
        yield span.view(np.uint8)
