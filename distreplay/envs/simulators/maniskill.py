"""ManiSkill's tasks, which `env.id` names as `maniskill:ID`."""

import io
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from distreplay.core.errors import InputError
from distreplay.core.imports import described
from distreplay.envs.simulators.base import Simulator, import_simulator, map_leaves, registered_name, require_task
from distreplay.envs.simulators.no_vulkan import NO_DEVICE, leave_out_materials

CPU_BACKENDS = ("cpu", "physx_cpu")
BLIND_MODES = ("state", "state_dict", "none")  # of observation, which need no camera
MOST_UNASKED_ON_CPU = 64  # envs; more were surely meant for a GPU
GET_A_GPU = "Set workers.device=cuda on a machine that has one"


class ManiSkill(Simulator):
    """On a GPU, one scene holds all the envs. ManiSkill's CPU backend runs one, so there each env has a scene.

    It resets only when asked to, so a step returns an episode's last observation, and that state can still be drawn.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        task: str,
        num_envs: int,
        render_mode: str | None = None,
        rendered: int = 1,
        max_episode_steps: int | None = None,
        ignore_terminations: bool = False,
        sim_backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        """Of separate scenes, only the first `rendered` draw. With `ignore_terminations`, only time ends an episode."""
        with warnings.catch_warnings(action="ignore"):  # of Vulkan, which only cameras need
            registration = import_simulator("mani_skill.utils.registration", "mani_skill", "maniskill", "3.0.1", "3.1")
        if not isinstance(ignore_terminations, bool):
            raise InputError(f"env.kwargs.ignore_terminations must be true or false, not {ignore_terminations!r}.")
        name = registered_name(task)
        require_task(name, registration.REGISTERED_ENVS, "ManiSkill")
        backend = _backend(sim_backend, num_envs)
        leave_out_materials()
        self.render_mode = render_mode
        self.max_episode_steps = max_episode_steps or registration.REGISTERED_ENVS[name].max_episode_steps
        self._terminates = not ignore_terminations
        self._size = 1 if backend in CPU_BACKENDS else num_envs  # the envs of a scene
        self._scenes: list[Any] = []
        self._obs: Any = None  # the newest, of all envs
        make = partial(registration.make, name, num_envs=self._size, sim_backend=backend)
        try:
            for first in range(0, num_envs, self._size):
                mode = render_mode if first < max(rendered, 1) else None
                draws = mode is not None or kwargs.get("obs_mode", "state") not in BLIND_MODES
                with _explaining_failures(name):
                    self._scenes.append(make(render_mode=mode, **{"render_backend": _renderer(draws)} | kwargs))
        except BaseException:
            self.close_extras()
            raise
        self.attribute_owners = self._scenes
        scene = self._scenes[0]
        spaces = scene.single_observation_space, scene.single_action_space
        self._describe(num_envs, *spaces, AutoresetMode.DISABLED, scene.control_timestep)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. Scene i gets `seed + i`."""
        if options:
            self._reset_some(options["reset_mask"])
            return self._obs, {}
        results = [scene.reset(seed=None if seed is None else seed + i) for i, scene in enumerate(self._scenes)]
        self._obs = map_leaves(_joined, *(obs for obs, _ in results))
        return self._obs, {}

    def step(self, actions: Any) -> Any:
        results = [scene.step(self._part(actions, i)) for i, scene in enumerate(self._scenes)]
        obs, rewards, terminations, _, infos = zip(*results, strict=True)
        self._obs = map_leaves(_joined, *obs)
        terminated = _joined(*terminations) & self._terminates
        elapsed = _joined(*(scene.elapsed_steps for scene in self._scenes))
        truncated = elapsed >= self.max_episode_steps if self.max_episode_steps else torch.zeros_like(terminated)
        info = map_leaves(_joined, *map(self._batched_entries, infos))
        return self._obs, _joined(*rewards), terminated, truncated, info

    def render(self) -> Any:
        return _joined(*(scene.render() for scene in self._scenes if scene.render_mode))

    def close_extras(self, **kwargs: Any) -> None:
        while self._scenes:
            self._scenes.pop().close()

    def _reset_some(self, mask: np.ndarray) -> None:
        """ManiSkill observes all envs of a scene again. Those outside the mask keep the observations that they had."""
        by_scene = mask.reshape(-1, self._size)
        firsts = []
        for i in np.flatnonzero(by_scene.any(1)):
            scene = self._scenes[i]
            envs = torch.as_tensor(np.flatnonzero(by_scene[i]), device=scene.device)
            obs, _ = scene.reset(options={"env_idx": envs})
            firsts.append(map_leaves(lambda leaf, envs=envs: leaf.index_select(0, envs), obs))
        if firsts:
            rows = torch.as_tensor(np.flatnonzero(mask), device=self._scenes[0].device)
            self._obs = map_leaves(lambda old, *new: old.index_copy(0, rows, _joined(*new)), self._obs, *firsts)

    def _part(self, actions: Any, scene: int) -> Any:
        return map_leaves(lambda leaf: leaf[scene * self._size : (scene + 1) * self._size], actions)

    def _batched_entries(self, info: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: x for name, x in info.items() if isinstance(x, Tensor) and x.shape[:1] == (self._size,)}


def _joined(*parts: Tensor) -> Tensor:
    """A new tensor, even of one part, as a scene writes to its own again."""
    return torch.cat(parts)


def _backend(asked: str, num_envs: int) -> str:
    """ManiSkill's own `auto` takes the CPU for a lone env, after which the process could start none on the GPU."""
    has_gpu = torch.cuda.is_available()
    if asked == "auto" and not has_gpu and num_envs > MOST_UNASKED_ON_CPU:
        raise InputError(
            f"ManiSkill would step {num_envs:,} envs one by one, as their process has no GPU. {GET_A_GPU}, or "
            "env.kwargs.sim_backend=cpu to have that."
        )
    if str(asked).partition(":")[0] in ("gpu", "cuda", "physx_cuda") and not has_gpu:
        raise InputError(f"env.kwargs.sim_backend is {asked}, but the envs' process has no GPU. {GET_A_GPU}.")
    if asked == "auto":
        return "physx_cuda" if has_gpu else "physx_cpu"
    return asked


def _renderer(draws: bool) -> str:
    if not draws:
        return "none"
    return "gpu" if torch.cuda.is_available() else "cpu"


@contextmanager
def _explaining_failures(task: str) -> Iterator[None]:
    """ManiSkill asks at the terminal before it downloads assets, where a worker would wait for ever."""
    stdin = sys.stdin
    sys.stdin = io.StringIO()
    try:
        yield
    except EOFError:
        raise InputError(
            f"ManiSkill lacks assets of {task}. Run `python -m mani_skill.utils.download_asset {task}`, or the same "
            "with the name of its robot, on every node."
        ) from None
    except Exception as error:
        if any(sign in str(error) for sign in NO_DEVICE):
            raise InputError(
                f"ManiSkill finds no Vulkan device for the cameras of {task} ({error}). Install a Vulkan driver; or "
                "observe states, without eval.video and env.pixels."
            ) from None
        raise InputError(f"ManiSkill cannot build {task}: {described(error)}. Check env.kwargs.") from None
    finally:
        sys.stdin = stdin
