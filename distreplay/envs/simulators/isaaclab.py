"""Isaac Lab's tasks, which `env.id` names as `isaaclab:ID`."""

import math
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from distreplay.core.errors import InputError
from distreplay.core.imports import described, import_module
from distreplay.core.validation import suggestion
from distreplay.envs.info_keys import MAY_LACK_FINAL_OBS
from distreplay.envs.randomness import ENV_SEEDS
from distreplay.envs.simulators.base import Simulator, by_dotted_name, map_leaves, registered_name, require_task

INSTALL = "Install Isaac Lab 2 or 3 by its own guide, and then distreplay into the same environment."
SET_BY_THE_RUN = {"scene.num_envs": "workers.envs", "sim.device": "env.kwargs.device"}


class IsaacLab(Simulator):
    """A manager-based or a direct task. It resets its envs in the step that ends their episodes.

    Isaac Lab 3 gives their last observations in `final_obs`. Isaac Lab 2 has lost them by the time that it returns.
    """

    metadata = {"render_modes": [], MAY_LACK_FINAL_OBS: True}  # noqa: RUF012
    max_episode_steps: int
    _is_open: ClassVar[bool] = False  # whether this process has one

    def __init__(
        self,
        task: str,
        num_envs: int,
        max_episode_steps: int | None = None,
        device: str = "cuda:0",
        app: Mapping[str, Any] | None = None,
        overrides: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        """`app` is for the launcher, and `overrides` for `parse_env_cfg`. `settings` are set in the task's cfg."""
        self._env: Any = None
        _require_start(device)
        if IsaacLab._is_open:
            raise InputError("Isaac Lab allows one env in a process, and this one has one open. Close that first.")
        launch = {"headless": True, "device": device, **(app or {})}
        if not _launches_by_cfg():
            _start_app(launch)
        name, cfg = _parse(task, device, num_envs, overrides)
        _configure(cfg, settings, max_episode_steps)
        if _launches_by_cfg():
            _start_app(launch, cfg)
        env: Any = gymnasium.make(name, cfg=cfg).unwrapped
        self._env = env
        IsaacLab._is_open = True
        env.extras = _Extras(env.extras)
        self.attribute_owners = [env]
        self.max_episode_steps = int(env.max_episode_length)
        self._describe(
            num_envs, env.single_observation_space, env.single_action_space, AutoresetMode.SAME_STEP, env.step_dt
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, _ = self._env.reset(seed=seed)
        return obs, {}

    def step(self, actions: Tensor) -> Any:
        self._env.extras.pop("final_obs", None)  # which would stay from an earlier step
        obs, reward, terminated, timed_out, extras = self._env.step(actions)
        if self._env.cfg.is_finite_horizon:  # the time limit is part of the task
            terminated = terminated | timed_out
        return obs, reward, terminated, timed_out, self._info(extras)

    def shorten_episodes(self, steps: np.ndarray) -> None:
        """Have each env's present episode time out after its number of steps, or one more, but never sooner.

        Most direct tasks time out one step before their limit, and others at it.
        """
        elapsed = np.maximum(self.max_episode_steps - 1 - steps, 0)
        self._env.episode_length_buf.copy_(torch.as_tensor(elapsed))

    def close_extras(self, **kwargs: Any) -> None:
        if self._env is not None:
            IsaacLab._is_open = False
            self._env.close()
            self._env = None

    def _info(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """The entries with a value for each env, and each number in `log` as `log/NAME`, the same for all envs."""
        rows = (self.num_envs,)
        info: dict[str, Any] = {name: x for name, x in extras.items() if isinstance(x, Tensor) and x.shape[:1] == rows}
        for name, value in extras.get("log", {}).items():
            if isinstance(value, Tensor) and value.numel() == 1:
                info[f"log/{name}"] = value.reshape(()).expand(rows)
            elif isinstance(value, int | float | np.number):
                info[f"log/{name}"] = np.broadcast_to(value, rows)
        if "final_obs" in extras:
            info["final_obs"] = extras["final_obs"]
        return info


class _Extras(dict[str, Any]):
    """Copies the last observations as they are given. They may be a task's own buffers, which its reset overwrites."""

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, map_leaves(torch.clone, value) if name == "final_obs" else value)


# What keeps Isaac Sim running. It is never closed, as that would end the process before the run has saved.
_running: list[Any] = []


def _require_start(device: str) -> None:
    if "isaaclab" not in sys.modules and find_spec("isaaclab") is None:
        raise InputError(f"An env.id that starts with isaaclab: needs Isaac Lab, which is not installed. {INSTALL}")
    if str(device).startswith("cuda") and not torch.cuda.is_available():
        raise InputError(
            f"Isaac Lab is to run on {device}, but the envs' process has no GPU. Set workers.device=cuda or "
            "workers.on_learner=true on a machine that has one, or env.kwargs.device=cpu."
        )


def _launches_by_cfg() -> bool:
    """Isaac Lab 3 picks its runtime by a task's cfg. In Isaac Lab 2, no task can be imported before the app runs."""
    with _known_version():
        return hasattr(import_module("isaaclab.app"), "launch_simulation")


def _start_app(launch: dict[str, Any], cfg: Any = None) -> None:
    if _running:
        return
    with _known_version(), _process_left_alone():
        if cfg is None:
            from isaaclab.app import AppLauncher

            _running.append(AppLauncher(launch))
        else:
            from isaaclab.app import launch_simulation

            stack = ExitStack()
            stack.enter_context(launch_simulation(cfg, launch))
            _running.append(stack)


@contextmanager
def _process_left_alone() -> Iterator[None]:
    """The app reads the command line as its own, and has a stop signal close it at once, with nothing saved."""
    argv = sys.argv
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    sys.argv = argv[:1]
    try:
        yield
    finally:
        sys.argv = argv
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def _known_version() -> Iterator[None]:
    """Isaac Lab's packages are not numbered as its releases are, so only their names tell a version."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"Isaac Lab is incomplete here, or of another version: {described(error)}. {INSTALL}"
        ) from None


def _parse(task: str, device: str, num_envs: int, overrides: Sequence[str]) -> tuple[str, Any]:
    """Return a task's registered name and its cfg."""
    with _known_version():
        from isaaclab_tasks.utils import parse_env_cfg  # which registers the tasks
    name = registered_name(task)
    require_task(
        name, [spec.id for spec in gymnasium.registry.values() if "env_cfg_entry_point" in spec.kwargs], "Isaac Lab"
    )
    if isinstance(overrides, str) or (overrides and not _launches_by_cfg()):
        raise InputError("env.kwargs.overrides is a list, such as [physics=newton_mjwarp], and needs Isaac Lab 3.")
    cfg = parse_env_cfg(name, device=device, num_envs=num_envs, **({"overrides": list(overrides)} if overrides else {}))
    if hasattr(cfg, "possible_agents"):
        raise InputError(f"isaaclab:{name} has several agents in each env, but a vector env has one row for each.")
    return name, cfg


def _configure(cfg: Any, settings: Mapping[str, Any], max_episode_steps: int | None) -> None:
    if hasattr(cfg, "compute_final_obs"):
        cfg.compute_final_obs = True
    cfg.seed = int(np.random.randint(ENV_SEEDS))  # for what is drawn only once, such as the terrain
    for name, value in by_dotted_name(settings).items():
        if name in SET_BY_THE_RUN:
            raise InputError(f"env.kwargs.{name} is set by the run, from {SET_BY_THE_RUN[name]}. Remove it.")
        _set(cfg, name, value)
    if max_episode_steps is not None:
        step_seconds = cfg.sim.dt * cfg.decimation
        cfg.episode_length_s = max_episode_steps * step_seconds
        while math.ceil(cfg.episode_length_s / step_seconds) > max_episode_steps:  # as Isaac Lab rounds it
            cfg.episode_length_s = math.nextafter(cfg.episode_length_s, 0)


def _set(cfg: Any, name: str, value: Any) -> None:
    """Set what a dotted name leads to, through attributes and dicts. A list becomes a tuple where the cfg has one."""
    holder = cfg
    for part in name.split("."):
        entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        if part not in entries:
            raise InputError(
                f"env.kwargs.{name} is set, but the task's cfg has no {part!r} there.{suggestion(part, entries)}"
            )
        holder = entries[part]
    if isinstance(holder, int | float) and not isinstance(value, int | float | None):
        raise InputError(f"env.kwargs.{name} is {value!r}, but must be like its default, {holder!r}.")
    entries[part] = tuple(value) if isinstance(holder, tuple) and isinstance(value, list) else value
