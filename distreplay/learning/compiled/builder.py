"""The process that builds a library into the cache: `python -m distreplay.learning.compiled.builder LIBRARY SECONDS`.

The programs are one line on its standard input, which closes when its run ends. It may go on for SECONDS after that.
Its standard output is the library's lock file, already locked. The last line that it writes there says how it ended.
"""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from distreplay.core.files import replace_file, sealed

BUILT = "built"
POLL_SECONDS = 0.2


def lock_of(library: Path) -> Path:
    return library.with_suffix(".lock")


def main(library: Path, linger: float) -> None:
    programs = json.loads(sys.stdin.readline())
    scratch = tempfile.mkdtemp(prefix="distreplay-build-")
    _remove_at_the_end(scratch)
    threading.Thread(target=_end_after_the_run, args=(library, linger), daemon=True).start()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = scratch
    os.chdir(scratch)  # the run's own folder may be removed when it ends
    built = Path(scratch, "update.so")
    _build(programs, built)
    library.parent.mkdir(parents=True, exist_ok=True)  # the cache may have been emptied meanwhile
    replace_file(library, sealed(built.read_bytes(), library.name))


def _build(programs: list[str], library: Path) -> None:
    gc.disable()  # the compiler leaves little garbage, and looking for it takes much of its time
    from distreplay.learning.compiled.build import build  # torch takes seconds, and the run has waited until here

    build([json.loads(program) for program in programs], library)


def _remove_at_the_end(folder: str) -> None:
    """Have `folder` removed even if this process is killed."""
    ended, _ = os.pipe()  # the other end stays open as long as this process lives
    script = 'exec 3<&0 >/dev/null 2>&1; (read -r line <&3; rm -rf -- "$0") &'
    subprocess.run(["sh", "-c", script, folder], stdin=ended, start_new_session=True, check=True)


def _end_after_the_run(library: Path, linger: float) -> None:
    """Once the run has ended, give up when the time is over, or when the cache is deleted."""
    os.read(sys.stdin.fileno(), 1)
    deadline = time.monotonic() + linger
    while time.monotonic() < deadline and _holds_lock(library):
        time.sleep(POLL_SECONDS)
    _end(library)


def _holds_lock(library: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(sys.stdout.fileno()), lock_of(library).stat())
    except OSError:
        return False


def _end(library: Path) -> None:
    with contextlib.suppress(OSError):
        if _holds_lock(library):
            lock_of(library).unlink()
    os.killpg(0, signal.SIGKILL)  # the C++ compiler too


def run() -> None:
    os.setsid()
    library = Path(sys.argv[1])
    try:
        main(library, float(sys.argv[2]))
        print(f"\n{BUILT}", flush=True)
    except Exception as error:
        print(f"\n{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}", flush=True)
    finally:
        _end(library)


if __name__ == "__main__":
    run()
