"""Filling a run's local copy from its bucket, and emptying it, without losing a file that is only in one of them."""

import itertools
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from distreplay.checkpoint import store
from distreplay.checkpoint.bucket import Bucket
from distreplay.checkpoint.folder import ID
from distreplay.checkpoint.uploads import is_run_file, run_files
from distreplay.core.errors import CorruptError
from distreplay.core.files import exists, list_folder, move_aside, read_bytes, read_manifest
from distreplay.core.weights import read_weights
from distreplay.replay.io import saving
from distreplay.replay.journal.folder import ASIDE
from distreplay.replay.journal.segment import is_damaged

INCOMING = ".incoming"  # in the copy: the download, until it is whole
BEST, ROSTER = "best.safetensors", "actors.json"

log = logging.getLogger(__name__)


def fill(copy: Path, bucket: Bucket, names: Collection[str], ahead: bool) -> set[str]:
    """Download these files into `copy`. Returns the names of those that are now the same in both places.

    A killed run may have left files in `copy`. One that is sound takes the place of the same run's damaged object.
    If the copy is `ahead`, as no other process has written to the bucket since, so does any that is newer or that the
    bucket lacks. The others move to a folder beside the copy, unless the bucket has them.
    """
    incoming = copy / INCOMING
    shutil.rmtree(incoming, ignore_errors=True)
    incoming.mkdir()
    downloaded = set(bucket.download(names, incoming))
    ahead = ahead and bool(downloaded)
    same_run = ahead or (exists(copy / ID) and _equal(copy / ID, incoming / ID))
    left = run_files(copy)
    differing = [name for name in left if not _equal(copy / name, incoming / name)]
    used = {name for name in differing if same_run and _is_better(copy / name, incoming / name, ahead)}
    unused = [name for name in differing if name not in used]
    if kept := _keep(copy, [*unused, *_other_files(copy)]):
        log.warning("An earlier run left files here that %s lacks. They are kept in %s.", bucket.uri, kept)
    for name in sorted(used & downloaded):
        if _fails_check(incoming / name):
            log.warning("%s/%s is damaged. It is set aside, and this machine's copy is used.", bucket.uri, name)
            move_aside(incoming / name, copy / ASIDE)
    _remove_empty_folders(copy / "checkpoints")
    for name in downloaded - used:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (incoming / name).replace(copy / name)
    shutil.rmtree(incoming)
    return downloaded - used


def remove(copy: Path) -> None:
    """Remove a copy whose run is all in its bucket, but keep what no bucket takes, such as W&B's offline data."""
    others = _other_files(copy)
    if kept := _keep(copy, others):
        log.warning("The bucket does not take %s, which is kept in %s.", ", ".join(others), kept)
    shutil.rmtree(copy, ignore_errors=True)


def free_path_beside(copy: Path) -> Path:
    """Return a path that no later run uses as its copy."""
    first = f"{copy}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = itertools.chain([first], (f"{first}-{count}" for count in itertools.count(2)))
    return Path(next(path for path in paths if not os.path.lexists(path)))


def _keep(copy: Path, names: Iterable[str]) -> Path | None:
    """Move files or folders out of the copy, and return the folder that has them now."""
    kept = None
    for name in names:
        kept = kept or free_path_beside(copy)
        move_aside(copy / name, (kept / name).parent)
    return kept


def _other_files(copy: Path) -> list[str]:
    return [path.name for path in list_folder(copy, "[!.]*") if not is_run_file(path.name) and path.name != ROSTER]


def _remove_empty_folders(checkpoints: Path) -> None:
    for folder in list_folder(checkpoints):
        if folder.is_dir() and not list_folder(folder, "[!.]*"):
            shutil.rmtree(folder)


def _equal(one: Path, other: Path) -> bool:
    return exists(other) and read_bytes(one) == read_bytes(other)


def _is_better(ours: Path, theirs: Path, ahead: bool) -> bool:
    if _fails_check(ours):
        return False
    if not exists(theirs):
        return ahead
    if _fails_check(theirs):
        return True
    if ours.name.endswith(BEST):
        return ahead
    return ahead and read_bytes(ours).startswith(read_bytes(theirs))  # scores and events only grow


def _fails_check(path: Path) -> bool:
    """Whether a file that has a checksum of its own does not match it."""
    try:
        if path.name.endswith((BEST, store.LEARNER)):
            read_weights(path)
        elif path.name == store.MANIFEST:
            read_manifest(path, store.FORMAT, store.VERSION)
        elif path.name == saving.MANIFEST:
            read_manifest(path, saving.FORMAT, saving.VERSION)
    except CorruptError:
        return True
    return is_damaged(path)
