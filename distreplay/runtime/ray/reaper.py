"""A small process that outlives a killed driver, to end its local cluster and remove that cluster's files.

Run as `python reaper.py FOLDER PID...`. It acts when its standard input, a pipe from the driver, closes.
"""

import contextlib
import shutil
import sys

import psutil


def main(folder: str, *ids: str) -> None:
    processes = []
    for pid in ids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # from here on, psutil notices if an id is reused
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
