"""Batches of 512 Atari steps a second, in a whole run whose update does nothing, and in a bare gather.

    python -m benchmarks.speed.atari_batches run [--set KEY=VALUE ...]
    python -m benchmarks.speed.atari_batches bare

The run plays MsPacman in a worker on Ray, and writes its journal. Its shard is beside the learner, and gives stacks of
4 with n = 3 by priority. The bare gather has one thread, and copies 8 frames a row into one tensor that it reuses.
Both hold 20,000 frames.
"""

import argparse
import time

import torch

from benchmarks.speed.idle import WARM_UP_SECONDS, steady_rate

CAPACITY = 20_000
BATCH_SIZE = 512
FRAME = (84, 84)
OFFSETS = (0, 1, 2, 3, 3, 4, 5, 6)  # of the frames of a stack, and of the stack 3 steps later
SECONDS = 20

RUN = "env.id=ALE/MsPacman-v5 env.atari=true env.frame_stack=4 workers.count=1 workers.envs=1"
RUN += f" replay.capacity={CAPACITY} replay.min_size={CAPACITY * 9 // 10} replay.n_step=3 replay.priority.alpha=0.6"
RUN += f" replay.on_learner=true learner.batch_size={BATCH_SIZE} learner.device=cpu"
RUN += " learner.updates_per_step=null eval.max_steps=100"


def bare_rate(seconds=SECONDS):
    torch.set_num_threads(1)
    frames = torch.randint(256, (CAPACITY, *FRAME), dtype=torch.uint8)
    batch = torch.empty(BATCH_SIZE * len(OFFSETS), *FRAME, dtype=torch.uint8)
    offsets = torch.tensor(OFFSETS)

    def count_for(seconds):
        start = time.perf_counter()
        count = 0
        while time.perf_counter() - start < seconds:
            first = torch.randint(CAPACITY - OFFSETS[-1], (BATCH_SIZE, 1))
            torch.index_select(frames, 0, (first + offsets).view(-1), out=batch)
            count += 1
        return count / (time.perf_counter() - start)

    count_for(WARM_UP_SECONDS)
    return count_for(seconds)


def run_rate(seconds=SECONDS, overrides=""):
    return steady_rate({}, f"{RUN} {overrides}", "updates", seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("side", choices=["run", "bare"])
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--set", nargs="*", default=[], help="further settings of the run")
    given = parser.parse_args()
    print("result", run_rate(given.seconds, " ".join(given.set)) if given.side == "run" else bare_rate(given.seconds))


if __name__ == "__main__":
    main()
