"""Batches of 512 Atari steps a second, in a whole run whose update does nothing, and in a bare gather.

    python -m benchmarks.speed.atari_batches run [--set KEY=VALUE ...]
    python -m benchmarks.speed.atari_batches bare

The run plays MsPacman in a worker on Ray, and writes its journal. Its shard is beside the learner, and gives stacks of
4 with n = 3 by priority. The bare gather has one thread, and copies 8 frames a row into one tensor that it reuses.
Both hold 20,000 frames.
"""

import torch

from benchmarks.speed.idle import SECONDS, call_rate, main, steady_rate

CAPACITY = 20_000
BATCH_SIZE = 512
FRAME = (84, 84)
OFFSETS = (0, 1, 2, 3, 3, 4, 5, 6)  # of the frames of a stack, and of the stack 3 steps later

RUN = "env.id=ALE/MsPacman-v5 env.atari=true env.frame_stack=4 workers.count=1 workers.envs=1"
RUN += f" replay.capacity={CAPACITY} replay.min_size={CAPACITY * 9 // 10} replay.n_step=3 replay.priority.alpha=0.6"
RUN += f" replay.on_learner=true learner.batch_size={BATCH_SIZE} learner.device=cpu"
RUN += " learner.updates_per_step=null eval.max_steps=100"


def bare_rate(seconds=SECONDS):
    torch.set_num_threads(1)
    frames = torch.randint(256, (CAPACITY, *FRAME), dtype=torch.uint8)
    batch = torch.empty(BATCH_SIZE * len(OFFSETS), *FRAME, dtype=torch.uint8)
    offsets = torch.tensor(OFFSETS)

    def gather():
        first = torch.randint(CAPACITY - OFFSETS[-1], (BATCH_SIZE, 1))
        torch.index_select(frames, 0, (first + offsets).view(-1), out=batch)

    return call_rate(gather, seconds)


def run_rate(seconds=SECONDS, overrides=""):
    return steady_rate({}, f"{RUN} {overrides}", "updates", seconds)


if __name__ == "__main__":
    main(__doc__, run_rate, "bare", bare_rate)
