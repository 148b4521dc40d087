"""The form of `VectorEnv` that workers and evaluators step, whatever the env beneath it is like."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.core.values import BadValue

StepResult = tuple[Leaves, np.ndarray, np.ndarray, np.ndarray, Mapping[str, Any]]


class EnvFailed(Exception):
    """The env at `index` raised the error, or returned the bad value, that is this one's cause."""

    def __init__(self, index: int) -> None:
        self.index = index


class CheckedVectorEnv(VectorEnv):
    """A vector env whose results are checked, and in one form.

    An observation is `Leaves`, in the shapes and dtypes of `space`; it is valid until the next call. Rewards are
    float64 and flags are bool. A step that ends an episode returns that episode's last observation and info, so the
    autoreset mode is never same-step.
    """

    space: Space  # of one env, without the leaves that are not arrays
    steps_together: bool  # False: `step` can leave some envs out
    first: gymnasium.Env  # env 0, to render
    team_size = 1  # the rows of each game
    stacks: Mapping[str, int] = {}  # the frames in each stacked leaf, by path
    adds_mask = False  # whether it moves an action mask from the info into the observation

    @property
    def resets_next_step(self) -> bool:
        return self.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`."""
        raise NotImplementedError

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        """Step all envs, or only `envs`, with one action each. The results have a row for every env all the same."""
        raise NotImplementedError

    def frames(self, envs: np.ndarray) -> list[np.ndarray]:
        """Render the present state of each of some envs."""
        raise NotImplementedError

    def non_arrays(self, env: int) -> dict[str, Any]:
        """The leaves of an env's newest observation that are not arrays, such as text, where it keeps them."""
        return {}


def arrays_of(space: gymnasium.Space) -> Space:
    """Describe an observation space, without its leaves that are not arrays."""
    described = Space.of(space)
    return described.without(described.non_arrays)


def convert_leaves(space: Space, flat: Mapping[str, Any], count: int) -> Leaves:
    """Apply `Leaf.convert` to `count` rows of each leaf. A bad number raises `EnvFailed` for its row."""
    leaves = {}
    for path, leaf in space.leaves.items():
        try:
            leaves[path] = leaf.convert(space.label(path), flat[path], (count,))
        except BadValue as error:
            if error.row is None:
                raise
            raise EnvFailed(error.row) from error
    return leaves


@contextmanager
def rows_of(envs: np.ndarray) -> Iterator[None]:
    """Inside, arrays have a row for each of `envs`. A bad number in one raises `EnvFailed` for the env of its row."""
    try:
        yield
    except EnvFailed as failed:
        raise EnvFailed(int(envs[failed.index])) from failed.__cause__
    except BadValue as error:
        if error.row is None:
            raise
        raise EnvFailed(int(envs[error.row])) from error
