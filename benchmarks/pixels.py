"""The memory of an Atari step, the cost of drawing stacked frames, and of shifting them.

python -m benchmarks.pixels
"""

import kornia
import numpy as np
import psutil
import torch
from gymnasium import spaces

from benchmarks.common import machine, race
from distreplay import Episode, Prioritized, ReplayBuffer
from distreplay.agents.augment.ops import Shift

STEPS = 100_000


def filled(steps):
    space, rng = spaces.Box(0, 255, (4, 84, 84), np.uint8), np.random.default_rng(0)
    replay = ReplayBuffer(
        space, spaces.Discrete(6), steps + steps // 1000, frame_stack=4, n_step=3, priority=Prioritized()
    )
    frames = rng.integers(0, 256, (1001, 84, 84), np.uint8)
    for _ in range(steps // 1000):
        replay.add(Episode(obs=frames, action=np.zeros(1000, int), reward=np.zeros(1000), terminated=True))
    return replay


def draws():
    filled(1000).sample(1)
    before = psutil.Process().memory_info().rss
    replay = filled(STEPS)
    each = (psutil.Process().memory_info().rss - before) / STEPS
    print(f"An Atari step (4 × 84 × 84, with a priority) takes {each:,.0f} B.")
    for size in (32, 256, 512):
        batch = replay.sample(size)
        contenders = {
            "draw": lambda n=size: replay.sample(n),
            "copy": lambda b=batch: (b.obs.copy(), b.next_obs.copy()),
        }
        times = race(contenders, 8000 // size)
        draw, copy = times["draw"] * 1e3, times["copy"] * 1e3
        print(f"Batch of {size}: draw {draw:.2f} ms, copy {copy:.2f} ms, {draw / copy:.2f}×")


def shifts():
    torch.set_num_threads(1)
    images, shift = torch.randint(0, 256, (128, 9, 84, 84), dtype=torch.uint8), Shift(4)
    floats = images.float()  # kornia takes floats; the conversion is not counted
    pad_and_crop = kornia.augmentation.RandomCrop((84, 84), padding=4, padding_mode="replicate")
    times = race({"ours": lambda: shift(images), "kornia": lambda: pad_and_crop(floats)}, 5)
    print(
        f"Shifting 128 × 9 × 84 × 84: {times['ours'] * 1e3:.1f} ms, kornia {times['kornia'] * 1e3:.1f} ms, "
        f"{times['kornia'] / times['ours']:.1f}× as fast"
    )


if __name__ == "__main__":
    print(machine())
    draws()
    shifts()
