"""How a run stands, as it records that for the commands that look after a job."""

from __future__ import annotations

from enum import StrEnum


class RunStatus(StrEnum):
    RUNNING = "running"  # it has passed its checks
    SOLVED = "solved"
    FINISHED = "finished"
    STOPPED = "stopped"  # early, after a save
    FAILED = "failed"
