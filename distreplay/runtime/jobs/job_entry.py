"""What a Ray job runs: `python job_entry.py PYTHON_VERSION MODULE ARGUMENT...`.

It is sent with the job and imports nothing of distreplay's, so that it can say what the cluster lacks.
"""

import importlib.util
import os
import sys


def refuse(message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(2)


def main(python: str, *command: str) -> None:
    here = "{}.{}".format(*sys.version_info)
    if python not in ("any", here):
        refuse(
            f"The cluster has Python {here}, but the machine that sent this has Python {python}. Install the same on "
            "both, or pass --any-version."
        )
    if importlib.util.find_spec("distreplay") is None:
        refuse(f"distreplay is not installed on the cluster's head, in {sys.executable}. Install it on every node.")
    os.execv(sys.executable, [sys.executable, "-m", *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
