"""A buffer whose rings have wrapped around, for saving and loading."""

import numpy as np

from tests.support.buffers import PLAIN, buffer, episode


def wrapped(shards=4, **options):
    replay, rng = buffer(400, priority=PLAIN, n_step=3, shards=shards, **options), np.random.default_rng(0)
    for i in range(60):
        steps = int(rng.integers(1, 25))
        replay.add(episode(steps, 100 * i, rng.random(steps), i % 2), rng.random(steps))
    return replay
