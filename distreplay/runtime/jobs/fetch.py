"""Copying a run's results from a cluster.

The dashboard serves only the files of a node's log folder. So a short job runs this module on the head, which zips the
results into that folder and removes the archive when it is stopped, or when nobody comes for it.
"""

import secrets
import signal
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from distreplay.checkpoint.mirrored import readable
from distreplay.core.errors import InputError
from distreplay.runtime.jobs.dashboard import Jobs
from distreplay.runtime.jobs.status import job_file
from distreplay.runtime.ray import compat

MAX_BYTES = 500_000_000
OFFER_SECONDS = 120  # for a download to begin: one that is under way outlives the file's name


def fetch(jobs: Jobs, job: str, out: Path) -> None:
    """Copy the results of a job's run into the folder `out`."""
    name = job_file(packer := f"fetch-{secrets.token_hex(6)}", "zip")
    with tempfile.TemporaryDirectory() as folder:
        jobs.start(packer, Path(folder), [__name__, jobs.state(job).run_dir, name], "any", {})
    with tempfile.TemporaryFile(dir=out) as archive:
        try:
            if (state := jobs.wait(packer, name)).exit_status is not None:
                cause = "".join(jobs.log(packer).splitlines()[-1:])
                raise InputError(f"The results of {job} cannot be fetched. {cause}")
            archive.writelines(jobs.download(state.node, name))
        finally:
            jobs.delete(packer)
        zipfile.ZipFile(archive).extractall(out)


def offer(run_dir: str, path: Path) -> None:
    """Keep a zip of the run's results at `path` for a while. It is whole as soon as it has that name."""
    partial = path.with_suffix(".partial")
    try:
        partial.touch(mode=0o600)  # others may be able to read the log folder
        with readable(run_dir) as folder, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in folder.results():
                archive.writestr(name, content)
                if partial.stat().st_size > MAX_BYTES:
                    raise InputError(f"They are over {MAX_BYTES:,} bytes. Copy {run_dir} from the head by other means.")
        partial.rename(path)
        time.sleep(OFFER_SECONDS)
        raise InputError(f"Their download did not begin within {OFFER_SECONDS} s. Try again.")
    finally:
        partial.unlink(missing_ok=True)
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        offer(sys.argv[1], compat.job_log_folder() / sys.argv[2])
    except InputError as error:
        sys.exit(str(error))
