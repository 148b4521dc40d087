"""A run's folder. A live run follows it when it is renamed, and leaves it when it is removed or taken."""

import contextlib
import errno
import itertools
import logging
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from distreplay.checkpoint.lock import FolderLock, is_locked
from distreplay.checkpoint.store import Checkpoints
from distreplay.core.errors import InputError
from distreplay.core.files import exists, read_bytes, replace_file, sync_folder
from distreplay.replay.journal.folder import ASIDE, Below

EVENTS = "events.out.tfevents."
ID = "id"
MOST_HELD = 64  # open files, past which no more event files are held
OWN_FILES = (
    ID,
    "config.yaml",
    "summary.json",
    "eval.csv",
    "best.safetensors",
    "prior.safetensors",
    "reward.safetensors",
    "checkpoints",
    ASIDE,
)

log = logging.getLogger(__name__)


class RunFolder(os.PathLike[str]):
    """Once a run has begun in it, `path` may change. So ask for a path at each use, or keep one from `within`."""

    setting = "run.dir"  # by which the user chose it

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(os.path.abspath(os.path.expanduser(path)))
        self.id = ""  # of the run, once it has begun
        self.began_without_id = False  # whether a release that gave no ids first started that run
        self._lock: FolderLock | None = None
        self._following = False
        self._moving = threading.RLock()
        self._held: dict[str, BinaryIO] = {}  # open files, which outlive their folder

    @property
    def path(self) -> Path:
        if self._following:
            self._follow()
        return self._path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        """The folder as the user knows it."""
        return str(self.path)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def scores(self) -> Path:
        return self.path / "eval.csv"

    @property
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def spare_best(self) -> Path:
        """A second copy of the best policy, from which a resume restores a torn one."""
        return self.checkpoints / "spare-best.safetensors"

    @property
    def prior(self) -> Path:
        return self.path / "prior.safetensors"

    @property
    def reward(self) -> Path:
        return self.path / "reward.safetensors"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def aside(self) -> Path:
        """Where a recovery puts what it is in doubt of. The run deletes nothing there."""
        return self.path / ASIDE

    @property
    def token(self) -> Path:
        return self.path / "token"

    def name_of(self, path: Path) -> str:
        """Return a path in the folder as the user knows it, which for a bucket is not that of the local copy."""
        return f"{self.name}/{path.relative_to(self.path)}"

    def within(self, name: str) -> os.PathLike[str]:
        """Return a path in the folder that stays right when the folder moves."""
        return Below(self, name)

    def open_checkpoints(self) -> Checkpoints:
        return Checkpoints(self.within("checkpoints"), self)

    @classmethod
    def fresh(cls, wanted: Path) -> Self:
        """Create the folder `wanted`, or if that exists `wanted-2`, and so on."""
        try:
            return cls(_make_numbered(cls(wanted).path))
        except OSError as error:
            raise cls(wanted)._unwritable(error) from None

    def holds(self, *paths: Path) -> bool:
        return any(map(os.path.exists, paths))

    def holds_run(self) -> bool:
        return self.holds(self.config, self.summary, self.scores, self.best, self.checkpoints)

    def results(self) -> Iterator[tuple[str, bytes]]:
        """Yield the relative path and content of each file, except the replay's steps and older checkpoints."""
        newest = Checkpoints(self.checkpoints).newest(with_replay=False)
        files = [*(self.path / name for name in OWN_FILES), *self.path.glob(EVENTS + "*")]
        for path in (*(newest.folder.iterdir() if newest else ()), *files):
            if path.is_file():
                yield path.relative_to(self.path).as_posix(), path.read_bytes()

    def upload(self) -> None:
        """Copy new files to the run's bucket. A local folder has none, so this does nothing."""

    def upload_soon(self) -> None:
        """Like `upload`, but return at once, and only log a failure."""

    def upload_files(self, paths: Iterable[Path]) -> None:
        """Copy these files to the bucket, in order."""

    def delete_files(self, paths: Iterable[Path]) -> None:
        """Delete these files from the bucket."""

    def refuse_if_taken(self) -> None:
        if self.holds_run():
            raise InputError(
                f"{self.name} holds another run. Choose another run.dir, or go on with `distreplay resume`."
            )

    def require_run(self) -> None:
        if not self.holds(self.config):
            raise InputError(f"{self.name} is not a run's folder: it has no {self.config.name}.")

    def __enter__(self) -> Self:
        """Lock the folder."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(self.path, self.name)
        except OSError as error:
            raise self._unwritable(error) from None
        return self

    def __exit__(self, *_: object) -> None:
        with self._moving:
            self._following = False
            while self._held:
                self._held.popitem()[1].close()
            if self._lock:
                self._lock.close()
                self._lock = None

    def in_use(self) -> bool:
        """Whether a process holds the folder's lock."""
        return is_locked(self.path)

    def record_holder(self) -> None:
        """Name this process in the lock, for a run that is locked out."""
        assert self._lock
        self._lock.record_holder(self.id)

    def stored_id(self) -> str | None:
        """Return the id that the folder holds, or None if that file is missing or torn."""
        return _stored_id(self.path)

    def begin(self, run_id: str, began_without_id: bool = False) -> None:
        """Mark the locked folder as this run's. From now on the run writes to no folder that lacks the mark."""
        self.id = run_id
        self.began_without_id = began_without_id
        self._mark()
        self._following = True

    def hold_files(self) -> None:
        """Open the files that the folder has now, so that they can be copied out if it is removed."""
        with self._moving, contextlib.suppress(OSError):
            for path in self.path.glob("[!.]*"):
                held = self._held.get(path.name)
                if not path.is_file() or (held and os.path.samestat(path.stat(), os.fstat(held.fileno()))):
                    continue
                if path.name.startswith(EVENTS) and len(self._held) >= MOST_HELD:
                    continue
                self._held[path.name] = path.open("rb")
                if held:
                    held.close()

    def _mark(self) -> None:
        marked = _stored_id(self._path) == self.id
        self.record_holder()
        if not marked:
            replace_file(self._path / ID, f"{self.id}\n".encode())

    def _is_ours(self, path: Path) -> bool:
        assert self._lock
        try:
            return self._lock.is_in(path) and _id_in((path / ID).read_bytes()) in (self.id, None)
        except FileNotFoundError:
            return False
        except OSError as error:  # a store that does not answer has not lost the folder
            return error.errno != errno.ESTALE

    def _follow(self) -> None:
        with self._moving:
            if not self._lock or self._is_ours(self._path):
                return
            before = self._path
            renamed = self._lock.folder()
            if renamed and self._is_ours(renamed):
                self._path = renamed
                log.warning("%s was moved. The run goes on in %s.", before, renamed)
            else:
                self._move_out()
                log.warning("%s was removed, or another run has taken it. This run saves in %s.", before, self._path)

    def _move_out(self) -> None:
        """Make a new folder beside the lost one, with the files that are held. The next save writes the steps anew."""
        assert self._lock
        path = _make_numbered(self._path.with_name(f"{self._path.name}-{self.id}"))
        lock = FolderLock(path, str(path))
        (path / "checkpoints" / "chunks").mkdir(parents=True)
        for name, held in self._held.items():
            held.seek(0)
            _copy(held, path / name)
        sync_folder(path)
        self._lock.close()
        self._lock = lock
        self._path = path
        self._mark()

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another {self.setting}.")


def _make_numbered(wanted: Path) -> Path:
    """Make the folder `wanted`, or if that exists `wanted-2`, and so on."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for count in itertools.count(1):
        path = Path(f"{wanted}-{count}") if count > 1 else wanted
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _stored_id(folder: Path) -> str | None:
    return _id_in(read_bytes(folder / ID)) if exists(folder / ID) else None


def _id_in(data: bytes) -> str | None:
    text = data.decode(errors="replace").strip()
    return text if re.fullmatch("[0-9a-f]{16}", text) else None


def _copy(source: BinaryIO, target: Path) -> None:
    """Copy an open file with its permissions, which keep a token to its owner."""
    mode = os.fstat(source.fileno()).st_mode & 0o777
    with open(target, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
        shutil.copyfileobj(source, file)
        file.flush()
        os.fsync(file.fileno())
