"""The status that a run records for `submit`, `status` and `stop`.

Each status is an empty file in the log folder of the job's node, so one request to the dashboard lists them all.
"""

import contextlib
import os
from collections.abc import Collection
from enum import StrEnum

from distreplay.runtime.ray import compat

JOB_ID_VARIABLE = "DISTREPLAY_JOB_ID"


class RunStatus(StrEnum):
    RUNNING = "running"  # it has passed its checks
    SOLVED = "solved"
    FINISHED = "finished"
    STOPPED = "stopped"  # early, after a save
    FAILED = "failed"


def job_file(job: str, suffix: str) -> str:
    return f"distreplay-{job}.{suffix}"


def record_status(status: RunStatus) -> None:
    """Record the status, if this process is a job that `submit` started. A failure to write it is ignored."""
    if job := os.environ.get(JOB_ID_VARIABLE):
        with contextlib.suppress(OSError):
            (compat.job_log_folder() / job_file(job, status)).touch()


def may_have_lost_work(job: str, files: Collection[str]) -> bool:
    """Whether a job that has ended failed, or began to train and recorded no ending."""
    recorded = {status for status in RunStatus if job_file(job, status) in files}
    return RunStatus.FAILED in recorded or recorded == {RunStatus.RUNNING}
