"""Checking what a native vector env returns, and bringing its autoreset mode into the form that the loops step."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import TransformObservation

from distreplay.core.actions import ActionParts
from distreplay.core.errors import CannotCombine
from distreplay.core.scorer import SUCCESS_KEYS
from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.core.values import RESULTS, BadValue, as_dtype, as_shape, check_result, from_torch, require
from distreplay.envs.action_bounds import bounded
from distreplay.envs.info_keys import MAY_LACK_FINAL_OBS, final_key, with_text_keys
from distreplay.envs.rendering import ByteFrames, as_frame, is_one_picture
from distreplay.envs.vector.autoreset import (
    NAME_THE_MODE,
    declared_mode,
    final_obs,
    is_gymnasiums_next_step,
    refuse_observation_wrappers,
)
from distreplay.envs.vector.base import (
    LOSES_LAST_OBS,
    CheckedVectorEnv,
    EnvFailed,
    StepResult,
    arrays_of,
    convert_leaves,
    row_of,
    rows_of,
)
from distreplay.envs.vector.info import as_columns, holds_objects, of_env, with_final
from distreplay.envs.vector.tensors import ObservedTensors, is_tensor

_FLOAT32 = np.dtype(np.float32)


class Native(CheckedVectorEnv):
    """Wraps a vector env of any autoreset mode, which may return torch tensors and reuse its arrays.

    Same-step autoreset appears as disabled: the step returns the final observations, and the masked reset after it
    returns the first ones that the env has made already. An env that returns tensors is given tensors.

    A step's tensors are copied to the host together, to be checked and recorded. `as_given` has them on their device.

    An env that gives last observations in its info has same-step autoreset, whatever it declares. That shows when its
    first episode ends, so `resets_next_step` may turn false then.

    `step_limit` truncates episodes, for an env that takes no limit itself. Its autoreset must be disabled.
    """

    steps_together = True
    plays_in_resets = False  # True: the step after an end may go on with the game, and so may end again

    def __init__(self, env: VectorEnv, name: str, step_limit: int | None = None, action_bounds: Any = None) -> None:
        self.env = env
        self.num_envs = env.num_envs
        self._declared = declared_mode(env)
        self._mode = self._declared or AutoresetMode.SAME_STEP  # the only one that its steps can prove
        self._is_sure = self._declared is AutoresetMode.SAME_STEP or is_gymnasiums_next_step(env)
        self._has_ended = False  # any episode
        self.is_in_doubt = self._declared is None
        if step_limit is not None and self._mode is not AutoresetMode.DISABLED:
            raise CannotCombine(
                f"env.max_episode_steps is set, but {name} resets its envs by itself, and takes no argument "
                "max_episode_steps. Add that argument, disable its autoreset, or remove the setting."
            )
        self._step_limit = step_limit
        self._lengths = np.zeros(env.num_envs, np.int64)  # counted only under that limit
        self.shows_last_frames = self._mode is not AutoresetMode.SAME_STEP
        shown = AutoresetMode.DISABLED if self._mode is AutoresetMode.SAME_STEP else self._mode
        self.metadata = {**env.metadata, "autoreset_mode": shown}
        self.render_mode = env.render_mode
        self.single_observation_space = env.single_observation_space
        action = env.single_action_space
        self.single_action_space = bounded(action, action_bounds) if action_bounds else action
        self.space = arrays_of(env.single_observation_space)
        self._all = np.arange(env.num_envs)
        self._ended = np.zeros(env.num_envs, bool)  # in the last step, and not reset since
        self._obs: Leaves = {}  # the newest from the env
        self._tensors = ObservedTensors(self.space, env.num_envs)
        self.gives_first_info = True  # False: a step that reset envs gave only the info of the episodes that ended
        self._first_info: dict[str, Any] = {}  # of the episodes that the env began by itself, in the last step
        self.parts = ActionParts(Space.of(self.single_action_space, "action"))
        self.first = ByteFrames(FirstEnv(self))
        base = env.unwrapped
        if self._mode is AutoresetMode.SAME_STEP and type(base) is SyncVectorEnv:
            # It keeps an env's final observation with no copy, so the reset would overwrite one that is reused.
            base.envs = [TransformObservation(one, deepcopy, one.observation_space) for one in base.envs]

    @property
    def resets_alone(self) -> bool:
        """Whether any of its envs can be reset at any time, without the others."""
        return self._mode is AutoresetMode.DISABLED

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        """Reset all envs, from one `seed`, or those in `options["reset_mask"]`."""
        self._ended = np.zeros(self.num_envs, bool)
        if options and self._mode is AutoresetMode.SAME_STEP:
            return self._obs, self._first_info
        reset_mask = options["reset_mask"] if options else None
        self._lengths[slice(None) if reset_mask is None else reset_mask] = 0
        if reset_mask is None:
            result = self.env.reset(seed=seed)
        else:
            result = self.env.reset(options={"reset_mask": reset_mask.copy()})
        obs, info = self._checked("reset", result)
        tensors = [leaf for leaf in self.space.flatten(obs).values() if is_tensor(leaf)]
        self.device = tensors[0].device if tensors else None
        self._obs = self._copy(obs) if reset_mask is None else self._copy_after_masked_reset(obs, reset_mask)
        return self._obs, with_text_keys(info)

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        assert envs is None
        result: Any = self.env.step(self.for_env(self.parts.for_env(actions.copy())))
        if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
            result = self._checked("step", result)
        obs, reward, terminated, truncated, info = result
        info = with_text_keys(info)
        before = self._obs
        if self.device is None:
            self._obs = self._copy(obs)
        else:
            said = [key for key in SUCCESS_KEYS if key in info]
            others = [reward, terminated, truncated, *(info[key] for key in said)]
            self._obs, (reward, terminated, truncated, *successes) = self._tensors.copy(obs, others)
            info = {**info, **dict(zip(said, successes, strict=True))}
        try:
            reward = as_shape("reward", reward, (), self._all.shape)
            as_dtype("reward", reward, _FLOAT32)
            terminated = self._flags("terminated", terminated)
            truncated = self._flags("truncated", truncated)
        except BadValue:
            with rows_of(self._all):  # which would be slow around every step
                raise
        if self._step_limit is not None:
            self._lengths += 1
            truncated |= self._lengths >= self._step_limit
        last = self._obs
        ended = terminated | truncated
        self.moved = self._all
        any_ended = np.count_nonzero(ended)
        if any_ended and not self._is_sure:
            self._settle_mode(obs, info, ended)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.restarted = self._ended.nonzero()[0]
            if len(self.restarted):
                self._refuse_second_end(ended)
                self.restarted = self.restarted[~ended[self.restarted]]
                self.moved = (~self._ended).nonzero()[0]
        elif self._mode is AutoresetMode.SAME_STEP and any_ended:
            last = self._with_final_obs(obs, info, ended, before)
            self.gives_first_info = info.get("final_info") is not None
            self._first_info = info if self.gives_first_info else {}
            info = with_final(info, ended)
        self._ended = ended
        return StepResult(last, reward.astype(np.float64), terminated, truncated, info)

    def frames(self, envs: np.ndarray) -> list[np.ndarray]:
        if not len(envs):
            return []
        if self._mode is AutoresetMode.SAME_STEP and self._ended[envs].any():
            raise BadValue(
                "it resets in the step that ends an episode, so the last state is gone before it can be drawn. Have "
                "it put its frames in its observations."
            )
        drawn = self._render()
        if is_one_picture(drawn) or drawn is None or len(drawn) <= envs.max():
            found = "one picture" if is_one_picture(drawn) else drawn if drawn is None else len(drawn)
            raise BadValue(f"render must return a frame for each of its {self.num_envs} envs, not {found}.")
        return [as_frame(drawn[env]) for env in envs.tolist()]

    def first_frame(self) -> Any:
        """Render env 0. Returns None for an episode's last state, if the env has reset itself from it already."""
        if self._mode is AutoresetMode.SAME_STEP and self._ended[0]:
            return None
        drawn = self._render()
        return drawn if drawn is None or is_one_picture(drawn) else drawn[0]

    def as_given(self, obs: Leaves, device: Any) -> Mapping[str, Any]:
        return obs | self._tensors.on(device, obs)

    def for_env(self, value: Any) -> Any:
        """Turn the arrays in a nested value into tensors on the env's device, if the env returns tensors."""
        if self.device is None:
            return value
        if isinstance(value, dict):
            return {key: self.for_env(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self.for_env, value))
        import torch

        return torch.as_tensor(value, device=self.device) if isinstance(value, np.ndarray | np.generic) else value

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def _checked(self, method: str, result: Any) -> Any:
        """Return what `reset` or `step` gave, with the info as one dict."""
        if isinstance(result, tuple | list) and len(result) == len(RESULTS[method]) and holds_objects(result[-1]):
            result = (*result[:-1], as_columns(f"the info from {method}", result[-1], self.num_envs))
        check_result(method, result)
        return result

    def _render(self) -> Any:
        """What `render` gives. A dict of cameras, each with a frame for each env, becomes a list of each env's."""
        drawn = from_torch(self.env.render())
        if isinstance(drawn, Mapping) and not any(map(is_one_picture, drawn.values())):
            return list(zip(*drawn.values(), strict=True))
        return as_frame(drawn) if isinstance(drawn, Mapping) else drawn

    def _copy(self, obs: Any) -> Leaves:
        """Return checked copies of an observation's leaves."""
        if self.device is not None:
            return self._tensors.copy(obs)[0]
        leaves = convert_leaves(self.space, self.space.flatten(obs), self.num_envs)
        return {path: rows.copy() for path, rows in leaves.items()}

    def _copy_after_masked_reset(self, obs: Any, mask: np.ndarray) -> Leaves:
        before = self._obs
        if self.device is not None and (leaves := self._tensors.copy_rows(obs, before, mask.nonzero()[0])):
            return leaves
        leaves = self._copy(obs)
        if not all(np.array_equal(before[path][~mask], leaves[path][~mask]) for path in before):
            raise BadValue(
                "a reset with options['reset_mask'] changed the observations of envs outside the mask. With autoreset "
                "disabled, it must reset only those in the mask, and return the others' observations as they were."
            )
        return leaves

    def _flags(self, label: str, value: Any) -> np.ndarray:
        flags = as_shape(label, value, (), self._all.shape)
        if flags.dtype != bool:
            require(label, flags, np.isfinite(flags) & (flags >= 0) & (flags == flags.round()), "a bool")
        return flags.astype(bool)

    def _settle_mode(self, obs: Any, info: Mapping[str, Any], ended: np.ndarray) -> None:
        """As episodes end, see whether an env that does not declare same-step autoreset has it all the same."""
        is_first_end = not self._has_ended
        self._has_ended = True
        key = final_key(info)
        if key is None:
            if self._declared is None:
                raise BadValue(f"it must say how it resets, or steps across a reset would be stored. {NAME_THE_MODE}")
            return
        finals = final_obs(self.space, obs, info, key, ended)
        has_reset = any((rows != self._obs[path][ended]).any() for path, rows in finals.items())
        if not has_reset and self._declared is AutoresetMode.DISABLED:  # a further reset does no harm
            return
        if not has_reset or not is_first_end or self._step_limit is not None:
            declared = self._declared.name if self._declared else "no mode"
            raise BadValue(
                f"its info has {key}, as with same-step autoreset, but it declares {declared}. Set its "
                "metadata['autoreset_mode'] to SAME_STEP; or to the mode that it follows, and remove that key."
            )
        refuse_observation_wrappers(self.env, key)
        self._mode = AutoresetMode.SAME_STEP
        self._is_sure = True
        self.metadata["autoreset_mode"] = AutoresetMode.DISABLED  # the layers above share this dict

    def _refuse_second_end(self, ended: np.ndarray) -> None:
        if np.count_nonzero(again := ended & self._ended) and not self.plays_in_resets:
            raise EnvFailed(int(again.argmax())) from BadValue(
                "it ended an episode in the step that should only reset it, as its metadata['autoreset_mode'] is "
                "NEXT_STEP. Return False for both flags in that step, or name the mode that it follows."
            )

    def _with_final_obs(self, obs: Any, info: Mapping[str, Any], ended: np.ndarray, before: Leaves) -> Leaves:
        """Return the newest observations, with the last ones in the rows of the envs that `ended`."""
        if (key := final_key(info)) is not None:
            finals = final_obs(self.space, obs, info, key, ended)
        elif self.metadata.get(MAY_LACK_FINAL_OBS):
            self.metadata[LOSES_LAST_OBS] = True
            finals = {path: rows[ended] for path, rows in before.items()}
        else:
            raise BadValue(
                "an episode ended, but the info has no final_obs. With same-step autoreset it must hold the episode's "
                "last observation, which the last step's target needs. If the env cannot give that, set its "
                f"metadata[{MAY_LACK_FINAL_OBS!r}] to True, and the step at each time-out is left out."
            )
        last = {path: rows.copy() for path, rows in self._obs.items()}
        for path, rows in finals.items():
            last[path][ended] = rows
        if self.device is not None:
            self._tensors.pair_last(last, self._obs, finals, ended)
        return last


class FirstEnv(gymnasium.Env):
    """Env 0 of a native vector env, for what asks one env: videos, scripted policies and goal functions.

    It has the methods of the vector env and its wrappers, such as `compute_reward`. It takes no steps.
    """

    def __init__(self, vector: Native) -> None:
        self.vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = vector.metadata
        self.render_mode = vector.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """Reset all of the vector's envs."""
        try:
            obs, info = self.vector.reset(seed=seed)
        except EnvFailed as failed:
            raise failed.__cause__ or failed from None
        return row_of(Space.of(self.observation_space), obs, 0), of_env(info, 0)

    def render(self) -> Any:
        return self.vector.first_frame()

    def close(self) -> None:
        self.vector.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return self._owner(name) is not None

    def get_wrapper_attr(self, name: str) -> Any:
        if (owner := self._owner(name)) is None:
            raise AttributeError(f"{self.vector.env} has no attribute {name!r}.")
        found = getattr(owner, name)
        if not callable(found) or self.vector.device is None:
            return found
        return lambda *args: from_torch(found(*self.vector.for_env(args)))

    def _owner(self, name: str) -> Any:
        """The outermost layer that has the attribute, or None."""
        layer: Any = self.vector.env
        while not hasattr(layer, name):
            if isinstance(layer, VectorWrapper | gymnasium.Wrapper):
                layer = layer.env
            elif isinstance(layer, SyncVectorEnv):
                layer = layer.envs[0]
            else:
                return None
        return layer
