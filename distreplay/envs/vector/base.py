"""The form of `VectorEnv` that workers and evaluators step, whatever the env beneath it is like."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.core.tally import ReadTallies
from distreplay.core.values import BadValue

LOSES_LAST_OBS = "loses_last_obs"  # a key of the metadata, which all layers share


class StepResult(NamedTuple):
    obs: Leaves
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Mapping[str, Any]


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
    first: gymnasium.Env  # env 0, to render and to ask for its methods
    moved: np.ndarray  # the envs for which the last `step` completed a transition
    restarted = np.empty(0, np.int64)  # those that it only reset, under next-step autoreset
    team_size = 1  # the rows of each game
    stacks: Mapping[str, int] = {}  # the frames in each stacked leaf, by path
    adds_mask = False  # whether it moves an action mask from the info into the observation
    holds_actions = False  # whether some envs may be inside a repeat after a `step`, and must keep their actions
    has_wrappers = False  # whether the user has put any around a plain env
    tallies: ReadTallies | None = None  # of its own games, where its rewards or ends may be other ones
    shows_last_frames = True  # whether `frames` can still draw the state in which an episode ended
    device: Any = None  # of the env's tensors, if its reset gave any
    is_in_doubt = False  # whether only an episode's end will show that it can be used

    @property
    def resets_next_step(self) -> bool:
        return self.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP

    @property
    def loses_last_obs(self) -> bool:
        """Whether an episode has ended with no last observation. The one before then stands in its place."""
        return bool(self.metadata.get(LOSES_LAST_OBS))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`."""
        raise NotImplementedError

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        """Step all envs, or only `envs`, with one action each. The results have a row for every env all the same."""
        raise NotImplementedError

    def frames(self, envs: np.ndarray) -> list[np.ndarray]:
        """Render the present state of each of some envs."""
        raise NotImplementedError

    def as_given(self, obs: Leaves, device: Any) -> Mapping[str, Any]:
        """Return its newest `obs`, with the env's tensor for each leaf that came on `device` and is unchanged."""
        return obs

    def non_arrays(self, env: int) -> dict[str, Any]:
        """The leaves of an env's newest observation that are not arrays, such as text, where it keeps them."""
        return {}


class Layer(CheckedVectorEnv):
    """Changes what another checked vector env gives. It passes on all that a subclass leaves alone."""

    def __init__(self, env: CheckedVectorEnv, observation_space: gymnasium.Space | None = None) -> None:
        self.env = env
        self.num_envs = env.num_envs
        self.metadata = env.metadata
        self.single_action_space = env.single_action_space
        self.single_observation_space = env.single_observation_space if observation_space is None else observation_space
        self.space = arrays_of(self.single_observation_space)
        self.steps_together = env.steps_together
        self.first = env.first
        self.stacks = env.stacks
        self.adds_mask = env.adds_mask
        self.holds_actions = env.holds_actions
        self.has_wrappers = env.has_wrappers
        self.tallies = env.tallies
        self.shows_last_frames = env.shows_last_frames
        self.is_in_doubt = env.is_in_doubt

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.device = self.env.device
        envs = options["reset_mask"].nonzero()[0] if options else np.arange(self.num_envs)
        return self.after_reset(envs, obs, info), info

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        result = self.env.step(actions, envs)
        self.moved = self.env.moved
        self.restarted = self.env.restarted
        return self.after_step(actions, result)

    def after_reset(self, envs: np.ndarray, obs: Leaves, info: Mapping[str, Any]) -> Leaves:
        """Return every env's observation, now that `envs` have been reset."""
        raise NotImplementedError

    def after_step(self, actions: np.ndarray, result: StepResult) -> StepResult:
        """Return the step's result. Only the rows in `moved` and `restarted` have new observations."""
        raise NotImplementedError

    def frames(self, envs: np.ndarray) -> list[np.ndarray]:
        return self.env.frames(envs)

    def as_given(self, obs: Leaves, device: Any) -> Mapping[str, Any]:
        return self.env.as_given(obs, device)

    def non_arrays(self, env: int) -> dict[str, Any]:
        return self.env.non_arrays(env)

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def blank(self, path: str) -> np.ndarray:
        """Make zeros for one leaf of every env's observation."""
        leaf = self.space.leaves[path]
        return np.zeros((self.num_envs, *leaf.shape), leaf.dtype)


def innermost(env: CheckedVectorEnv) -> CheckedVectorEnv:
    """The env beneath all layers: copies, teams or a native one."""
    return innermost(env.env) if isinstance(env, Layer) else env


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


def row_of(space: Space, obs: Leaves, env: int) -> Any:
    """Return a copy of one env's observation, nested as a plain env gives it. A leaf that is no array is None."""
    return space.nest({path: obs[path][env].copy() if path in obs else None for path in space.leaves})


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
