"""The role that chooses actions."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

MEMORY_FIELD = "memory"  # the extra field in which the replay stores a recurrent agent's memory


class Override(NamedTuple):
    """Actions that are taken in the place of an actor's own: random ones, or a person's."""

    action: np.ndarray  # (N, *action)
    where: np.ndarray  # bool, which broadcasts to that: a flag for each env, or for each branch of each


class Decision(NamedTuple):
    action: np.ndarray  # (N, *action), as the env takes it; that of a Dict or a Tuple is joined
    state: np.ndarray  # for the next step
    extra: Mapping[str, np.ndarray] = {}  # to be stored with this step


class Actor(Protocol):
    """A policy as a function of an observation and a state.

    The state is float32 (N, state_size), and its row is zeros at the start of an env's episode. Nobody else knows
    what it holds: a recurrent memory, past actions, or held noise.
    """

    state_size: int

    def step(
        self, obs: Mapping[str, np.ndarray], state: np.ndarray, explore: bool, override: Override | None = None
    ) -> Decision:
        """Act on N observations, given by path. The next state follows the actions that `override` leaves."""


def blank_state(actor: Actor, rows: int) -> np.ndarray:
    return np.zeros((rows, actor.state_size), np.float32)


def overridden(action: np.ndarray, override: Override | None) -> np.ndarray:
    return action if override is None else np.where(override.where, override.action, action)
