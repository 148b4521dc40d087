"""`env.pixels`, `env.resize`, `env.grayscale` and `env.frame_stack` for a native vector env."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from distreplay.core.actions import with_mask
from distreplay.core.errors import CannotCombine
from distreplay.core.steps import Leaves
from distreplay.envs.images import ImageOptions, is_goal, stacked_space
from distreplay.envs.rendering import check_renderer
from distreplay.envs.vector.base import CheckedVectorEnv, Layer, StepResult


class Pixels(Layer):
    """Observes rendered frames. It keeps the goals, and a mask from the info, whose key is in `added`."""

    def __init__(self, env: CheckedVectorEnv, added: Collection[str]) -> None:
        if not env.shows_last_frames:
            raise CannotCombine(
                "env.pixels is on, but the env has same-step autoreset, so an episode's last state is gone before it "
                "can be drawn. Use another mode, or have the env put its frames in its observations."
            )
        check_renderer(env.first)
        inner = env.single_observation_space
        frame = spaces.Box(0, 255, np.shape(env.first.render()), np.uint8)  # type: ignore[arg-type]
        goals = {key: part for key, part in inner.items() if is_goal(key)} if isinstance(inner, spaces.Dict) else {}
        space: Any = spaces.Dict({"observation": frame, **goals}) if goals else frame
        for key in added:
            parts = with_mask(space.spaces if goals else space, key, inner[key])  # type: ignore[index]
            space = spaces.Dict(list(parts.items()))
        super().__init__(env, space)
        self._path = "observation" if goals else "obs"
        self._frames = self.blank(self._path)

    def after_reset(self, envs: np.ndarray, obs: Leaves, info: Mapping[str, Any]) -> Leaves:
        return self._drawn(envs, obs)

    def after_step(self, actions: np.ndarray, result: StepResult) -> StepResult:
        return result._replace(obs=self._drawn(np.concatenate((self.moved, self.restarted)), result.obs))

    def _drawn(self, envs: np.ndarray, obs: Leaves) -> Leaves:
        for env, frame in zip(envs.tolist(), self.env.frames(envs), strict=True):
            self._frames[env] = self.space.leaves[self._path].convert("its rendered frame", frame)
        return {path: self._frames if path == self._path else obs[path] for path in self.space.leaves}


class TransformedImages(Layer):
    def __init__(self, env: CheckedVectorEnv, options: ImageOptions) -> None:
        super().__init__(env, options.space)
        self._options = options
        self._images = {path: self.blank(path) for path in options.paths}

    def after_reset(self, envs: np.ndarray, obs: Leaves, info: Mapping[str, Any]) -> Leaves:
        return self._transformed(envs, obs)

    def after_step(self, actions: np.ndarray, result: StepResult) -> StepResult:
        return result._replace(obs=self._transformed(np.concatenate((self.moved, self.restarted)), result.obs))

    def _transformed(self, envs: np.ndarray, obs: Leaves) -> Leaves:
        for path, images in self._images.items():
            for env in envs.tolist():
                images[env] = self._options.apply(path, obs[path][env])
        return obs | self._images


class StackedFrames(Layer):
    """Stacks the same leaves as `StackFrames` does, so none in `added`. A first stack repeats the first frame."""

    def __init__(self, env: CheckedVectorEnv, size: int, added: Collection[str]) -> None:
        space, paths = stacked_space(env.single_observation_space, size, leave=added)
        super().__init__(env, space)
        self.stacks = dict.fromkeys(paths, size)
        self._stacks = {path: self.blank(path) for path in paths}

    def after_reset(self, envs: np.ndarray, obs: Leaves, info: Mapping[str, Any]) -> Leaves:
        for path, stack in self._stacks.items():
            stack[envs] = obs[path][envs, None]
        return obs | self._stacks

    def after_step(self, actions: np.ndarray, result: StepResult) -> StepResult:
        for path, stack in self._stacks.items():
            newest = result.obs[path][:, None]
            if self.holds_actions:
                stack[self.moved] = np.concatenate((stack[self.moved, 1:], newest[self.moved]), 1)
            else:
                self._stacks[path] = np.concatenate((stack[:, 1:], newest), 1)
        return result._replace(obs=self.after_reset(self.restarted, result.obs, result.info))
