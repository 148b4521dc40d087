"""EnvPool's tasks, which `env.id` names as `envpool:ID`."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiDiscrete, Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from distreplay.core.errors import CannotCombine, InputError
from distreplay.envs.settings import ENVPOOL
from distreplay.envs.simulators.egl import load_egl_first

FIXED_LENGTHS = ("envpool.highway", "envpool.jumanji")  # whose episodes `max_episode_steps` cannot lengthen
DEAD_ENDS = ("Maze-v0", "Snake-v1")  # Jumanji's tasks whose masks may allow nothing while the episode goes on
PGX_MASK = "legal_action_mask"  # in the info of the board games


class Pool(VectorEnv):
    """An EnvPool that takes a seed in `reset`. EnvPool takes one only as it is built, so `reset` builds it.

    Many tasks play on after `max_episode_steps`. It cuts their episodes off, and resets them in the next step.
    """

    attribute_owners: Sequence[Any] = ()  # its options are fixed in C++, so `env.schedule` has nothing to set

    def __init__(
        self, task: str, num_envs: int, render_mode: str | None = None, rendered: int = 1, **kwargs: Any
    ) -> None:
        """`render` draws only the first `rendered` envs."""
        load_egl_first()
        import envpool

        self._task = task
        self._options = {"num_envs": num_envs, "render_mode": render_mode, **kwargs}
        spec = self._call(envpool.make_spec)
        self.config = spec.config._asdict()
        if self.config["max_num_players"] > 1:
            raise CannotCombine(
                f"{ENVPOOL}{task} has several players in each env, but a vector env has one row for each. For agents "
                "that act at once, use a PettingZoo parallel env."
            )
        self._limit = _other_limit(task, kwargs)
        self.max_episode_steps = self.config["max_episode_steps"]
        self._shortened: np.ndarray | None = None  # the step at which each env's present episode is cut off
        self._cut = np.zeros(num_envs, bool)  # the envs that were cut off here, in the last step
        self._rendered = max(rendered, 1)
        self._pool: Any = None
        self.num_envs = num_envs
        self.metadata = {"render_modes": ["rgb_array"], "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = render_mode
        with warnings.catch_warnings(action="ignore"):  # of the precision of its own bounds
            self.single_observation_space = spec.observation_space
            self.single_action_space = _as_choices(spec.action_space)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        import envpool

        self._cut[:] = False
        self._shortened = None
        if seed is not None or self._pool is None:
            self.close_extras()
            self._pool = self._call(envpool.make_gymnasium, seed=seed or 0)
        with warnings.catch_warnings(action="ignore"):  # its first call makes the spaces again
            return self._pool.reset()

    def shorten_episodes(self, steps: np.ndarray) -> None:
        """Cut each env's present episode off after that many steps, unless it ends sooner."""
        self._shortened = steps.astype(float)

    def step(self, actions: Any) -> Any:
        if self._limit is None and self._shortened is None:
            return self._pool.step(actions)
        result = self._reset_and_step(actions) if self._cut.any() else self._pool.step(actions)
        obs, reward, terminated, truncated, info = result
        limit = np.minimum(self._limit or np.inf, np.inf if self._shortened is None else self._shortened)
        self._cut = (info["elapsed_step"] >= limit) & ~terminated & ~truncated
        if self._shortened is not None:
            self._shortened[terminated | truncated | self._cut] = np.inf
            if np.isinf(self._shortened).all() and not self._cut.any():
                self._shortened = None
        return obs, reward, terminated, truncated | self._cut, info

    def render(self) -> Any:
        if _needs_egl(self._task) and not load_egl_first():
            raise InputError(
                f"{ENVPOOL}{self._task} renders only if EGL is loaded before EnvPool. Install it with "
                "`apt install libegl1`, and let distreplay be the first to import envpool."
            )
        return self._pool.render(list(range(self._rendered)))

    def close_extras(self, **kwargs: Any) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def _reset_and_step(self, actions: np.ndarray) -> Any:
        """Reset the envs that were cut off, and step the others."""
        obs, info = self._pool.reset(self._cut.nonzero()[0])
        nothing = np.zeros(len(info["env_id"]), bool)
        results = [(obs, nothing.astype(np.float32), nothing, nothing, info)]
        if len(others := (~self._cut).nonzero()[0]):
            results.append(self._pool.step(actions[others], others))
        return _joined(results, np.concatenate([result[4]["env_id"] for result in results]).argsort())

    def _call(self, make: Callable[..., Any], **more: Any) -> Any:
        try:
            return make(self._task, **self._options, **more)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"EnvPool cannot build {self._task}: {error}") from None


def needed_settings(task: str) -> dict[str, Any]:
    """The `env` settings without which no agent could play a task well."""
    import envpool

    try:
        spec = envpool.make_spec(task)
    except RuntimeError:  # which building it reports
        return {}
    if task.rpartition("/")[2] in DEAD_ENDS:
        return {"action_mask": False}
    if hasattr(spec.config, "use_combined_action"):  # ViZDoom's buttons are otherwise an unbounded Box
        return {"kwargs": {"use_combined_action": True}}
    return {"action_mask": PGX_MASK} if f"info:{PGX_MASK}" in spec.state_array_spec else {}


def _needs_egl(task: str) -> bool:
    from envpool.registration import registry

    package, _, _ = registry.specs[task]
    return sys.platform == "linux" and package.startswith("envpool.mujoco")


def _other_limit(task: str, kwargs: dict[str, Any]) -> int | None:
    """Return `max_episode_steps`, unless it is the task's own."""
    from envpool.registration import registry

    package, _, registered = registry.specs[task]
    own = registered.get("max_episode_steps")
    limit = kwargs.get("max_episode_steps", own)
    if package in FIXED_LENGTHS and own is not None and limit > own:
        raise CannotCombine(
            f"env.max_episode_steps allows {limit:,} steps, but {ENVPOOL}{task} always ends after {own:,}. Lower it."
        )
    return None if limit == own else limit


def _joined(parts: Sequence[Any], order: np.ndarray) -> Any:
    """Join the rows of values that are nested alike, in that order."""
    if isinstance(parts[0], dict):
        return {key: _joined([part[key] for part in parts], order) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_joined(items, order) for items in zip(*parts, strict=True))
    return np.concatenate(parts)[order]


def _as_choices(action: Space) -> Space:
    """EnvPool has no MultiDiscrete, and gives several choices as a Box of integers."""
    if isinstance(action, Box) and action.dtype.kind == "i":
        return MultiDiscrete(action.high - action.low + 1, action.dtype.type, start=action.low)
    return action
