"""MuJoCo Playground's tasks, which `env.id` names as `playground:NAME`."""

import contextlib
import copy
import io
import math
import os
import subprocess
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from distreplay.core.errors import InputError
from distreplay.core.imports import described
from distreplay.core.validation import suggestion
from distreplay.envs.simulators.base import (
    Simulator,
    by_dotted_name,
    import_simulator,
    map_leaves,
    registered_name,
    require_task,
)

FRAME_SIZE = 240, 320


class Playground(Simulator):
    """Steps the bare task. Playground's own wrappers lose last observations, and begin every episode of an env alike.

    It resets only when asked to, so a step returns an episode's last observation, and that state can still be drawn.
    Arrays pass between JAX and torch by DLPack, with no copy.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    max_episode_steps: int

    def __init__(
        self,
        task: str,
        num_envs: int,
        render_mode: str | None = None,
        rendered: int = 1,
        max_episode_steps: int | None = None,
        randomize: bool = False,
        **settings: Any,
    ) -> None:
        """`settings` are set in the task's config. With `randomize`, each env has a model of its own."""
        self._renderer: Any = None
        playground = _import_playground()
        from distreplay.envs.simulators.playground_batch import Batch

        name = registered_name(task)
        suites = playground.dm_control_suite, playground.locomotion, playground.manipulation
        require_task(name, [known for suite in suites for known in suite.ALL_ENVS], "MuJoCo Playground")
        config = _config(playground.registry.get_default_config(name), settings, num_envs)
        self._task = _load(playground.registry, name, config)
        repeats = config.get("action_repeat", 1)
        if max_episode_steps is not None:
            config.episode_length = max_episode_steps * repeats
        self.max_episode_steps = math.ceil(config.episode_length / repeats)
        self.render_mode = render_mode
        self._rendered = max(rendered, 1)
        self._batch: Batch = Batch(self._task, config, num_envs, _randomizer(playground.registry, name, randomize))
        self._lengths = np.zeros(num_envs, np.int64)
        self._levels = config.to_dict()  # which `env.schedule` changes
        self._followed = copy.deepcopy(self._levels)
        self.attribute_owners = [self._levels]
        action = spaces.Box(-1, 1, (self._task.action_size,), np.float32)
        obs = _space(self._batch.obs_shapes())
        self._describe(num_envs, obs, action, AutoresetMode.DISABLED, self._task.dt * repeats)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`."""
        self._follow_levels()
        mask = options["reset_mask"] if options else np.ones(self.num_envs, bool)
        self._lengths[mask] = 0
        return map_leaves(torch.from_dlpack, self._batch.reset(mask, seed)), {}

    def step(self, actions: torch.Tensor) -> Any:
        self._follow_levels()
        obs, reward, terminated, metrics = (map_leaves(torch.from_dlpack, x) for x in self._batch.step(actions))
        self._lengths += 1
        return obs, reward, terminated, self._lengths >= self.max_episode_steps, metrics

    def render(self) -> Any:
        """Draw the first `rendered` envs with MuJoCo's renderer, through the model's first camera if it has one."""
        import mujoco

        model = self._task.mj_model
        self._renderer = self._renderer or mujoco.Renderer(model, *FRAME_SIZE)
        shown = mujoco.MjData(model)
        poses = self._batch.poses(self._rendered)
        frames = []
        for env in range(self._rendered):
            for name, values in poses.items():
                getattr(shown, name)[:] = values[env]
            mujoco.mj_forward(model, shown)
            self._renderer.update_scene(shown, camera=0 if model.ncam else -1)
            frames.append(self._renderer.render())
        return frames

    def close_extras(self, **kwargs: Any) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def _follow_levels(self) -> None:
        if self._levels != self._followed:
            before = by_dotted_name(self._followed)
            self._batch.set({name: x for name, x in by_dotted_name(self._levels).items() if x != before[name]})
            self._followed = copy.deepcopy(self._levels)


def _import_playground() -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX leaves torch a quarter of the GPU
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # as Playground advises for its physics
    return import_simulator("mujoco_playground", "playground", "playground", "0.2", "0.3")


def _config(config: Any, settings: Mapping[str, Any], num_envs: int) -> Any:
    """Change a task's default config. MuJoCo Warp is made for a GPU, so on a CPU the physics is JAX's."""
    import jax

    if "impl" in config and jax.default_backend() == "cpu":
        config.impl = "jax"
    if "vision_config.nworld" in (known := by_dotted_name(config.to_dict())):
        config.vision_config.nworld = num_envs
    for name, value in by_dotted_name(settings).items():
        if name not in known:
            advice = suggestion(name, known) or f" It has {', '.join(config)}."
            raise InputError(f"env.kwargs.{name} is set, but the task's config has no such entry.{advice}")
        try:
            config.update_from_flattened_dict({name: value})
        except TypeError:
            raise InputError(
                f"env.kwargs.{name} is {value!r}, but must be like its default, {known[name]!r}."
            ) from None
    if min(config.episode_length, config.get("action_repeat", 1)) < 1:
        raise InputError("env.kwargs.episode_length and env.kwargs.action_repeat must be at least 1.")
    return config


def _load(registry: Any, name: str, config: Any) -> Any:
    try:
        return registry.load(name, config)
    except subprocess.CalledProcessError:
        raise InputError(
            f"{name} needs the robots of MuJoCo Menagerie, and Playground failed to clone them. Load the task once "
            "with git and a network, on every node."
        ) from None
    except Exception as error:
        raise InputError(f"MuJoCo Playground cannot build {name}: {described(error)}. Check env.kwargs.") from None


def _randomizer(registry: Any, name: str, randomize: bool) -> Any:
    if not isinstance(randomize, bool):
        raise InputError(f"env.kwargs.randomize must be true or false, not {randomize!r}.")
    if not randomize:
        return None
    with contextlib.redirect_stdout(io.StringIO()):  # where it says that there is none
        randomizer = registry.get_domain_randomizer(name)
    if randomizer is None:
        raise InputError(f"env.kwargs.randomize is on, but Playground has no randomizer for {name}. Remove it.")
    return randomizer


def _space(shapes: Any) -> spaces.Space:
    if isinstance(shapes, Mapping):
        return spaces.Dict([(name, _space(part)) for name, part in shapes.items()])
    low, high = (0, 255) if shapes.dtype == np.uint8 else (-np.inf, np.inf)
    return spaces.Box(low, high, shapes.shape[1:], np.uint8 if shapes.dtype == np.uint8 else np.float32)
