#!/usr/bin/env bash
# sbatch launch/cluster/slurm.sbatch CONFIG run.dir=FOLDER_OR_BUCKET [key=value ...]
#
# Starts Ray on the job's nodes and trains. Five minutes ahead of the time limit the run saves, and the job goes back
# in the queue. Submit it from an environment that has distreplay. Every host must be able to reach run.dir.
#SBATCH --job-name=distreplay
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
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

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))
options=(--block --num-cpus="$SLURM_CPUS_PER_TASK")
if [ -n "${SLURM_MEM_PER_NODE:-}" ]; then # Ray may see the whole node's; leave it a part for its object store
    options+=(--memory=$((SLURM_MEM_PER_NODE * 700000)))
fi

steps=()
trap 'kill "${steps[@]}" 2>/dev/null' EXIT
srun --overlap --nodes=1 --ntasks=1 --nodelist="$head" \
    ray start --head --port="$port" --include-dashboard=false "${options[@]}" &
steps+=($!)
for _ in $(seq 60); do
    if ray health-check --address="$head:$port" 2>/dev/null; then break; fi
    sleep 2
done
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --overlap --no-kill --nodes="$others" --ntasks="$others" --exclude="$head" \
        ray start --address="$head:$port" "${options[@]}" &
    steps+=($!)
fi

distreplay train --resume "$@" runtime.address="$head:$port" runtime.wait_for_nodes=true &
run=$!
warned=no
trap 'warned=yes; kill -USR1 "$run"' USR1
trap 'kill -USR1 "$run"' TERM # from scancel: save, but do not come back
wait "$run"
status=$?
if [ "$status" -gt 128 ]; then # a signal ends the first wait early
    wait "$run"
    status=$?
fi
if [ "$status" = 75 ] && [ "$warned" = yes ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
