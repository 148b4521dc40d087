#!/usr/bin/env bash
# sbatch launch/cluster/slurm.sbatch CONFIG run.dir=FOLDER_OR_BUCKET [key=value ...]
#
# Starts Ray on the job's nodes and trains. Five minutes ahead of the time limit, or after run.max_seconds, the run
# saves and the job goes back in the queue. Submit it from an environment that has distreplay. Every node must be able
# to reach run.dir.
#
# To have it save and stop: scancel --batch --signal=TERM JOB
# A plain scancel kills Ray on every node but the first, so only a job of one node saves then.
#SBATCH --job-name=distreplay
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -u

case " $* " in
*" run.dir="*) ;;
*)
    echo "Give run.dir=..., so that a requeued job finds its run." >&2
    exit 2
    ;;
esac

# Other users can reach these nodes, and who can reach Ray can run code.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

job=$SLURM_JOB_ID
head=$SLURMD_NODENAME
port=$((20000 + job % 10000))
cpus=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
options=(--block --num-cpus="$cpus")
# Ray may see the whole node's memory. Give it the job's, less a part for its object store. --mem=0 means all.
megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cpus))}
if [ "$megabytes" -gt 0 ]; then
    options+=(--memory=$((megabytes * 700000)))
fi

# The head is not a job step, because a cancel kills those at once. Its processes block SIGTERM, so they get a
# process group, by which they are killed when this script ends.
setsid python -m distreplay.runtime.ray.head --port="$port" "${options[@]}" &
head_group=$!
disown
trap 'kill -KILL -- "-$head_group" 2>/dev/null' EXIT
for _ in $(seq 60); do
    if ray health-check --address="$head:$port" 2>/dev/null; then break; fi
    sleep 2
done
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
    # Some versions of srun do not inherit --cpus-per-task. The loss of one node must not end Ray on the others.
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --overlap --nodes="$others" --ntasks="$others" --exclude="$head" --cpus-per-task="$cpus" \
        --no-kill --kill-on-bad-exit=0 --wait=0 ray start --address="$head:$port" "${options[@]}" &
fi

distreplay train --resume "$@" runtime.address="$head:$port" runtime.wait_for_nodes=true &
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
