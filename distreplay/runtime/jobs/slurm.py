"""A sweep as a SLURM job array."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from distreplay.core.errors import InputError
from distreplay.runtime.jobs.sweep import Trial
from distreplay.runtime.needs import Needs

SPARE_MEGABYTES = 4000  # for each task's networks, envs and batches
# Waits for the run that was just started, passes signals on, and requeues `$job`. slurm.sbatch ends the same way.
WAIT_AND_REQUEUE = """\
run=$!
cancelled=no
trap 'kill -USR1 "$run"' USR1
trap 'cancelled=yes; kill -USR1 "$run"' TERM
while kill -0 "$run" 2>/dev/null; do wait "$run"; done # each signal ends a wait early
wait "$run"
status=$?
# The run has saved and is unfinished: the time limit is near, or run.max_seconds has passed.
if [ "$status" = 75 ] && [ "$cancelled" = no ]; then
    if [ "${SLURM_RESTART_COUNT:-0}" -lt 100 ]; then # a start too short to train would come back for ever
        scontrol requeue "$job"
    else
        echo "This job has been requeued 100 times. Submit it again to go on." >&2
    fi
fi
exit "$status"
"""


def array_script(trials: Sequence[Trial], logs: Path, parallel: int, needs: Sequence[Needs]) -> str:
    """Return a script for sbatch. Each task trains on one node, saves ahead of its time limit, and requeues."""
    cases = "".join(f"    {i}) words=({shlex.join(trial.command)}) ;;\n" for i, trial in enumerate(trials))
    folder = re.sub(r'(["\\])', r"\\\1", str(logs.absolute())).replace("%", "%%")
    if not folder.isprintable():
        raise InputError(f"SLURM cannot write logs to {str(logs)!r}. Choose a plainer --out.")
    gpus = max(one.gpus for one in needs)
    megabytes = max(one.memory_limit for one in needs) // 2**20 + SPARE_MEGABYTES
    return f"""#!/usr/bin/env bash
#SBATCH --job-name=distreplay-sweep
#SBATCH --array=0-{len(trials) - 1}{f"%{parallel}" if parallel else ""}
#SBATCH --cpus-per-task={max(one.cpus for one in needs)}{f" --gpus-per-node={gpus}" if gpus else ""}
#SBATCH --mem={megabytes}M
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output="{folder}/task-%a.log"
cd {shlex.quote(os.getcwd())} || exit 2
case "$SLURM_ARRAY_TASK_ID" in
{cases}esac
job=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
{shlex.quote(sys.executable)} -m distreplay "${{words[@]}}" &
{WAIT_AND_REQUEUE}"""
