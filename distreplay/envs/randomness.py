"""Seeding the global `random` and `np.random`, which many envs draw from in place of `self.np_random`."""

import random
from typing import Any

import numpy as np


class GlobalRandom:
    """Inside `with`, the global generators follow a stream of their own. Afterwards they are as they were before.

    A later `with` goes on where the last ended. Entering costs tens of microseconds, so do it once for many steps.
    A `seed` of None takes one from the system.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._state: tuple[Any, Any] | None = None

    def __enter__(self) -> None:
        self._outer = _get_state()
        if self._state is None:
            seed_globals(self._seed)
        else:
            _set_state(self._state)

    def __exit__(self, *_: object) -> None:
        self._state = _get_state()
        _set_state(self._outer)


def seed_globals(seed: int | None) -> None:
    """Seed both generators. Call it only inside a `GlobalRandom`, which gives the caller's state back."""
    random.seed(seed)
    np.random.seed(None if seed is None else seed % 2**32)


def _get_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


def _set_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
