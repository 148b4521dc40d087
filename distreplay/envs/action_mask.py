"""Finding an env's action mask, and moving one from its info into its observation, where the replay stores it."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from distreplay.core.action_masks import WAY_OUT, as_flags, needed_flags
from distreplay.core.actions import ActionParts, with_mask
from distreplay.core.errors import InputError
from distreplay.core.spaces import ActionMask, Space
from distreplay.core.values import BadValue
from distreplay.envs.settings import EnvSettings

MaskKey = str | bool | None  # `env.action_mask`

DEFAULT_KEY = "action_mask"


def mask_in(key: MaskKey, obs: Any, info: Mapping[str, Any]) -> Any:
    """Return the mask that came with an observation, as the env gave it, or None."""
    if key is False:
        return None
    name = key if isinstance(key, str) else DEFAULT_KEY
    for part in name.split("/"):
        if isinstance(obs, tuple):
            obs = {str(index): value for index, value in enumerate(obs)}
        obs = obs.get(part) if isinstance(obs, Mapping) else None
    return info.get(name) if obs is None else obs


def fits(space: gymnasium.Space, mask: Any) -> bool:
    """Whether a result of `mask_in` is a mask for this action space."""
    try:
        return mask is not None and as_flags("The mask", mask, ActionParts(Space.of(space, "action"))).size > 0
    except InputError:
        return False


def legal_sample(space: gymnasium.Space, mask: Any) -> Any:
    """Sample an action space with its own generator, within the mask if that `fits`."""
    action = space.sample()
    if not fits(space, mask):
        return action
    parts = ActionParts(Space.of(space, "action"))
    legal = as_flags("The mask", mask, parts)[None] != 0
    return parts.for_env(parts.made_legal(np.array([parts.join(action)]), legal, space.np_random)[0])


def stays_legal(parts: ActionParts, action: Any, key: str, obs: Any, info: Mapping[str, Any]) -> bool:
    """Whether the mask that came with an observation allows an action. A missing mask allows none."""
    mask = mask_in(key, obs, info)
    if mask is None:
        return False
    legal = as_flags(f"The action mask {key!r}", mask, parts) != 0
    return bool(parts.allowed(np.array([parts.join(action)]), legal[None])[0])


def find_mask(obs: Space, action: Space, key: str, stacked: Mapping[str, int], from_info: bool) -> ActionMask:
    """Describe the mask in the observation of an env that was built with `env.action_mask` set to `key`."""
    parts = ActionParts(action)
    widths = {path: obs.leaves[path].low.size // stacked.get(path, 1) for path in mask_paths(obs, key)}
    if parts.nested and key not in widths:  # a mask for each part, which may be in another order
        discrete = {f"{key}/{path}": leaf for path, leaf in parts.space.leaves.items() if leaf.kind != "box"}
        needed = {path: int((leaf.high - leaf.low + 1).sum()) for path, leaf in discrete.items()}
        if widths != needed:
            raise InputError(f"The action mask's parts have {widths} values, but the action needs {needed}. {WAY_OUT}")
        widths = needed
    if (found := sum(widths.values())) != parts.choices:
        raise InputError(f"The action mask {obs.label(key)} has {found} values, but {needed_flags(parts)}")
    return ActionMask(key, widths, from_info)


def mask_paths(obs: Space, key: str) -> list[str]:
    return [path for path in obs.leaves if "items" in obs.tree and f"{path}/".startswith(f"{key}/")]


def key_in_info(obs: gymnasium.Space, settings: EnvSettings) -> str | None:
    """The key of the masks, if they are followed and will not be in the observation."""
    key = settings.action_mask
    return key if key and (settings.pixels or not mask_paths(Space.of(obs), key)) else None


def space_with_mask(obs: gymnasium.Space, key: str, parts: ActionParts) -> spaces.Dict:
    if not parts.choices:
        raise InputError(f"env.action_mask is set, but the action {parts.space} has no discrete part. Remove it.")
    inner = obs.spaces if isinstance(obs, spaces.Dict | spaces.Tuple) else obs
    return spaces.Dict(list(with_mask(inner, key, spaces.MultiBinary(parts.choices)).items()))


def missing_mask(key: str) -> BadValue:
    return BadValue(
        f"neither its observation nor its info has the action mask {key!r}. Give one with the reset and with each "
        f"step that does not terminate, or name another key in env.action_mask. {WAY_OUT}"
    )


class MaskFromInfo(gymnasium.Wrapper):
    """Adds `info[key]` to the observation. A step that terminates needs none, and then allows nothing."""

    adds_action_mask = True

    def __init__(self, env: gymnasium.Env, key: str) -> None:
        super().__init__(env)
        self._key = key
        self._parts = ActionParts(Space.of(env.action_space, "action"))
        self._is_tuple = isinstance(env.observation_space, spaces.Tuple)
        self._is_plain = not isinstance(env.observation_space, spaces.Dict | spaces.Tuple)
        self.observation_space = space_with_mask(env.observation_space, key, self._parts)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._joined(obs, info, False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._joined(obs, info, terminated), reward, terminated, truncated, info

    def _joined(self, obs: Any, info: Mapping[str, Any], terminated: bool) -> dict[Any, Any]:
        if (mask := info.get(self._key)) is None and not terminated:
            raise missing_mask(self._key)
        label = f"info[{self._key!r}]"
        flags = np.zeros(self._parts.choices, np.int8) if mask is None else as_flags(label, mask, self._parts)
        return with_mask({"obs": obs} if self._is_plain else tuple(obs) if self._is_tuple else obs, self._key, flags)
