"""Seeding envs, and the global `random` and `np.random`, which many draw from in place of `self.np_random`."""

import random
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

ENV_SEEDS = 2**30  # many simulators keep a seed in an int32, and add each env's index to it


def env_seed(seed: int) -> int:
    """Bring a seed into the range that envs are given."""
    return seed % ENV_SEEDS


class GlobalRandom:
    """Inside `with`, the global generators follow a stream of their own. Afterwards they are as they were before.

    A later `with` goes on where the last ended. Each costs about 0.1 ms, so use one for many steps.
    A `seed` of None takes one from the system.
    """

    def __init__(self, seed: int | None) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy = np.random.MT19937(seed)

    def __enter__(self) -> None:
        self._outer_python = random.getstate()
        self._outer_numpy = get_bit_generator()
        self._outer_state: Any = np.random.get_state(legacy=False)
        random.setstate(self._python)
        set_bit_generator(self._numpy)  # far quicker than set_state

    def __exit__(self, *_: object) -> None:
        self._python = random.getstate()
        random.setstate(self._outer_python)
        set_bit_generator(self._outer_numpy)
        if self._outer_state["has_gauss"]:  # a normal draw kept for the next call, which the swap discards
            np.random.set_state(self._outer_state)


def seed_globals(seed: int) -> None:
    """Seed both generators. Call it only inside a `GlobalRandom`, which gives the caller's state back."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
