"""Uniform actions: in the place of some of a policy's, or as an actor of their own. It uses NumPy alone."""

from collections.abc import Mapping

import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.actor import Decision, Override, overridden


def random_override(
    parts: ActionParts, obs: Mapping[str, np.ndarray], rates: np.ndarray, rng: np.random.Generator
) -> Override | None:
    """Choose the actions that are uniform and legal in the place of the policy's. Each observation has its rate.

    Discrete branches explore apart. Together, each would take the blame for the others' random choices.
    """
    ones = (1,) * len(parts.leaf.shape)
    draws = rng.random((len(rates), *(ones if parts.continuous else parts.leaf.shape)))
    where = draws < rates.reshape(-1, *ones)
    if not np.count_nonzero(where):
        return None
    return Override(parts.random(len(rates), rng, parts.legal(obs)), where)


class UniformActor:
    """Takes uniform legal actions, and holds each for a number of steps that is drawn from `holds`."""

    def __init__(self, parts: ActionParts, rng: np.random.Generator, holds: tuple[int, ...] = (1,)) -> None:
        self._parts = parts
        self._rng = rng
        self._holds = holds
        self.state_size = parts.leaf.low.size + 1  # the held action, and for how many more steps it holds

    def step(
        self, obs: Mapping[str, np.ndarray], state: np.ndarray, explore: bool, override: Override | None = None
    ) -> Decision:
        parts = self._parts
        count = len(state)
        is_held = state[:, -1] > 0
        action = parts.random(count, self._rng)
        held = state[is_held, :-1].reshape(-1, *parts.leaf.shape)
        action[is_held] = parts.leaf.as_actions(held.clip(parts.leaf.low, parts.leaf.high))
        if (legal := parts.legal(obs)) is not None:
            action = parts.made_legal(action, legal, self._rng)
        action = overridden(action, override)
        steps_left = np.where(is_held, state[:, -1], self._rng.choice(self._holds, count)) - 1
        return Decision(action, np.column_stack([action.reshape(count, -1), steps_left]).astype(np.float32))
