"""Which files of the user's code folder go to a cluster, and why the others stay."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from distreplay.runtime.jobs.ignore_files import IgnoreFiles

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_RUN_MARKS = ((".lock",), ("best.safetensors",), ("config.yaml", "token"), ("config.yaml", "summary.json", "eval.csv"))
_RUN_SECRETS = ("token", "*.pem", "*.key", "wandb")
# Of Minari's formats, a saved buffer and a checkpoint.
_ARRAY_FILES = ("*.hdf5", "*.arrow", "*.parquet", "*.np[yz]", "*.safetensors")
_DATASET_FILES = (*_ARRAY_FILES, "metadata.json", "*replay.json", "manifest.json", "diverged")


class CodeFiles:
    """Iterates over the files to send from `code`, as absolute paths. Links are listed where they are, and followed.

    Hidden and ignored files stay, as do environments, runs' folders, and links to those or out of the repository.
    A `named` file goes in any case. So does a named folder, without what would stay for a reason of its own.
    """

    def __init__(self, code: Path, named: Collection[Path] = ()) -> None:
        self.code = code.resolve()
        self.ignored: dict[Path, str] = {}  # once iterated: what an ignore file or a link kept back, with the reason
        self._named = {self.code / path for path in named}
        self._above_named = {folder for path in self._named for folder in path.parents}
        self._ignore_files = IgnoreFiles(self.code)

    def __iter__(self) -> Iterator[Path]:
        reasons = map(self._ignoring, _steps(self._ignore_files.root, self.code))
        return self._walk(self.code, next(filter(None, reasons), None), (self.code,))

    def _walk(self, folder: Path, inherited: str | None, entered: tuple[Path, ...]) -> Iterator[Path]:
        """`inherited` is the reason, if any, for which the folder stays. `entered` is where the walk has been."""
        for path in sorted(folder.iterdir()):
            if path.name == "__pycache__" or not os.access(path, os.R_OK):
                continue
            reason = None if path in self._named else inherited or self._reason(path)
            if reason and path not in self._above_named:
                if not path.name.startswith(".") and not _is_private(path):
                    self.ignored[path] = reason
            elif path.is_file():
                yield path
            elif path.is_dir() and not any(above.is_relative_to(path.resolve()) for above in entered):
                yield from self._walk(path, reason, (*entered, path.resolve()))

    def _reason(self, path: Path) -> str | None:
        """Say why a path stays, whatever holds for the folders above it. None if it goes."""
        if reason := self._own_reason(path):
            return reason
        target = path.resolve()
        top = self.code if target.is_relative_to(self.code) else self._ignore_files.root
        if path.is_symlink() and not target.is_relative_to(top):
            return f"it links out of {top}"
        if path.is_symlink() and any(map(self._own_reason, _steps(top, target))):
            return "it links to something that is hidden or ignored"
        if target != path and target.is_relative_to(top):  # below a link, the real place's ignore files count too
            return self._ignoring(target)
        return None

    def _own_reason(self, path: Path) -> str | None:
        if path.name.startswith("."):
            return "it is hidden"
        if _is_private(path):
            return "it belongs to a run or a virtual environment"
        return self._ignoring(path)

    def _ignoring(self, path: Path) -> str | None:
        source = self._ignore_files.naming(path)
        return f"{source} ignores it" if source else None


def data_files(path: Path, entered: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield a data file, or the files of a folder that make up a dataset, ignored or not. A key beside them stays."""
    if path.is_file():
        yield path
    elif path.is_dir() and not any(above.is_relative_to(path.resolve()) for above in entered):
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and (child.is_dir() or any(map(child.match, _DATASET_FILES))):
                yield from data_files(child, (*entered, path.resolve()))


def _is_private(path: Path) -> bool:
    is_environment = any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS)
    return is_environment or _is_run(path) or _is_secret_of_run(path)


def _is_run(folder: Path) -> bool:
    return any(all(os.path.exists(folder / name) for name in marks) for marks in _RUN_MARKS)


def _is_secret_of_run(path: Path) -> bool:
    return any(map(path.match, _RUN_SECRETS)) and _is_run(path.parent)


def _steps(top: Path, path: Path) -> list[Path]:
    """List the folders on the way from `top` down to `path`, and `path` itself. `top` is not among them."""
    return [step for step in (*reversed(path.parents), path) if step != top and step.is_relative_to(top)]
