"""Frames labelled a second, in batches and one at a time, on one thread.

python -m benchmarks.labelling            # the built-in encoder
python -m benchmarks.labelling --dinov2   # also facebook/dinov2-small, from the model hub
"""

import functools
import sys

import numpy as np
import torch

from benchmarks.common import machine, race
from distreplay.rewards import dinov2
from distreplay.rewards.encoder import Embedder, network


def compare(name, encoder, side, count):
    frames = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    contenders = {each: functools.partial(Embedder(encoder, (side, side), each), frames) for each in (1, 64)}
    times = race(contenders, 1, rounds=3)
    alone, batched = count / times[1], count / times[64]
    print(f"{name}, {side} × {side}: {alone:,.0f} one at a time, {batched:,.0f} at 64 a pass, {batched / alone:.1f}×")


if __name__ == "__main__":
    print(machine())
    torch.set_num_threads(1)
    for side in (32, 64):
        compare("The built-in encoder", network((side, side), 32), side, 2048)
    if "--dinov2" in sys.argv:
        compare("DINOv2-small", dinov2.encoder(), 56, 64)
