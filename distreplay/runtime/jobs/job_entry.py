"""What a Ray job runs: `python job_entry.py PYTHON_VERSION COMMAND...`, or `... pack RUN_DIR`.

It is sent with the job, and loads nothing of distreplay's until it has seen that the cluster can.
"""

import base64
import importlib.util
import io
import os
import sys
import zipfile

MARK = "distreplay-data "
MAX_FETCH_BYTES = 500_000_000


def refuse(message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(2)


def pack(run_dir: str) -> None:
    from distreplay.checkpoint.mirrored import readable
    from distreplay.errors import InputError

    data = io.BytesIO()
    try:
        with readable(run_dir) as folder, zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in folder.results():
                archive.writestr(name, content)
                if data.tell() > MAX_FETCH_BYTES:
                    refuse(f"They are over {MAX_FETCH_BYTES:,} bytes. Copy {run_dir} from the head by other means.")
    except InputError as error:
        refuse(str(error))
    data.seek(0)
    while part := data.read(12_000):
        print(MARK + base64.b64encode(part).decode())


def main(python: str, *words: str) -> None:
    here = "{}.{}".format(*sys.version_info)
    if python not in ("any", here):
        refuse(
            f"The cluster has Python {here}, but the machine that sent this has Python {python}. Install the same on "
            "both, or pass --any-version."
        )
    if importlib.util.find_spec("distreplay") is None:
        refuse(f"distreplay is not installed on the cluster's head, in {sys.executable}. Install it on every node.")
    if words[0] == "pack":
        pack(words[1])
    else:
        os.execv(sys.executable, [sys.executable, "-m", "distreplay", *words])


if __name__ == "__main__":
    main(*sys.argv[1:])
