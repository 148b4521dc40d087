"""Copying the user's code into the folder that Ray sends to every node."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from distreplay.config.own_files import named_paths
from distreplay.config.schema import Config
from distreplay.core.errors import InputError
from distreplay.core.left_out import LIST_FILE
from distreplay.core.machine import format_bytes
from distreplay.runtime.jobs.code_files import CodeFiles
from distreplay.runtime.ray.joining import in_job

MAX_BYTES = 100_000_000
MAX_FILES = 10_000
MOST_LISTED = 8  # of the ignored files, in the line that names them


class Package:
    """The files that a cluster gets, gathered in `folder`. Raises InputError once they are too many or too large."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[Path, int] = {}
        self._bytes = 0

    def add(self, files: Iterable[Path], source: Path, place: Path) -> None:
        """Copy the `files` at or below `source` to the same places at or below `place`, a path in the package."""
        for file in files:
            target = self._folder / place / file.relative_to(source)
            if target in self._sizes:
                continue
            self._sizes[target] = file.stat().st_size
            self._bytes += self._sizes[target]
            if self._bytes > MAX_BYTES or len(self._sizes) > MAX_FILES:
                raise InputError(
                    f"{source} is too large to send to the cluster: the limit is {format_bytes(MAX_BYTES)} and "
                    f"{MAX_FILES:,} files in all. Name what the run does not need in a .rayignore, or keep the config "
                    "and its code in a folder of their own. Put large data on the cluster, and give its absolute path."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)

    def add_code(self, code: Path, named: Collection[Path], withheld: Collection[Path] = ()) -> dict[Path, str]:
        """Copy the code, without the `withheld` files. Returns what was ignored, with the reasons, by relative path."""
        files = CodeFiles(code, named)
        self.add((file for file in files if file.resolve() not in withheld), files.code, Path())
        ignored = {path.relative_to(files.code): reason for path, reason in files.ignored.items()}
        if modules := _left_out_modules(files.code, ignored):
            (self._folder / LIST_FILE).parent.mkdir(exist_ok=True)
            (self._folder / LIST_FILE).write_text(json.dumps(modules), encoding="utf-8")
        return ignored


@contextlib.contextmanager
def runtime_env(config: Config) -> Iterator[dict[str, Any] | None]:
    """Yield the runtime env that gives a run's actors a copy of its code to work in, or None to send nothing."""
    code = config.run.code
    if not code or not code.is_dir() or in_job():
        yield None
        return
    # The driver is here, and no other node needs the private key, which the certificate's file may hold.
    keys = [config.ingest.key, config.ingest.certificate] if config.ingest else []
    withheld = [path.expanduser().resolve() for path in keys if path]
    with tempfile.TemporaryDirectory() as folder:
        report_ignored(Package(Path(folder)).add_code(code, named_paths(config, code), withheld))
        yield {"working_dir": folder}


def report_ignored(paths: Collection[Path]) -> None:
    if paths:
        listed = ", ".join(map(str, list(paths)[:MOST_LISTED]))
        more = f" and {len(paths) - MOST_LISTED} more" if len(paths) > MOST_LISTED else ""
        print(f"Ignored, and not sent: {listed}{more}. Name any that the run needs in run.include.", flush=True)


def _left_out_modules(code: Path, ignored: dict[Path, str]) -> dict[str, str]:
    """Return the message for an import of each ignored module or package, by its dotted name."""
    messages = {}
    for path, reason in ignored.items():
        if path.suffix in (".py", ".so") or any((code / path).glob("*.py")):
            name = ".".join([*path.parent.parts, path.name.partition(".")[0]])
            messages[name] = f"{path} was not sent to the cluster, as {reason}. To send it, name it in run.include."
    return messages
