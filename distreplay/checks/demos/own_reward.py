"""Giving a dataset's steps the reward of `env.reward`, from what the dataset kept of that function's arguments."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.imports import described
from distreplay.core.spaces import Space, key_name
from distreplay.core.steps import Leaves
from distreplay.envs.description import EnvDescription
from distreplay.envs.images import is_goal
from distreplay.envs.reward_function import RewardFunction
from distreplay.rewards.plan import SUBGOAL

WAY_OUT = (
    "Record the dataset under this config. Or, if its rewards are that function's, or your function in demos.map "
    "makes them so, set demos.reward=dataset."
)


class _NotKept(BaseException):
    """The function has used something that the dataset lacks, which this names. `except Exception` lets it pass."""


class _Absent:
    """Stands for an argument that the dataset lacks, and raises at any use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _NotKept(self._name)

    __array__ = __array_ufunc__ = __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __float__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = __pow__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse


class _Info(dict):
    """A step's info. An entry that it lacks may have been in the env's, so even `get` and `in` raise for one."""

    def __missing__(self, key: Any) -> Any:
        if not super().__contains__(name := key_name(key)):
            raise _NotKept(f"info[{name!r}]")
        return self[name]

    def __contains__(self, key: Any) -> bool:
        return self[key] is not None

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]


class _NoInfo(_Info):
    """The info of a dataset that has none, which must not pass for an empty one."""

    def _refuse(self) -> NoReturn:
        raise _NotKept("the info")

    __len__ = __iter__ = keys = values = items = _refuse


def _as_info(row: Mapping[str, Any]) -> _Info:
    """HDF5 gives back text as bytes, and a flag as NumPy's, for which `is True` never holds."""
    info = _Info(row) if row else _NoInfo()
    for name, value in row.items():
        if isinstance(value, bytes):
            info[name] = value.decode(errors="replace")
        elif isinstance(value, np.bool_):
            info[name] = bool(value)
    return info


class OwnRewards:
    """The function lies beneath the `env` options. So it gets a stack's newest frame, and no image that they made."""

    def __init__(self, env: EnvDescription) -> None:
        settings = env.factory.settings
        assert settings.reward
        self._function = RewardFunction(settings.reward)
        self._env = env
        self._obs = _as_the_env_gives_it(env)
        self._changed = {path for path in self._obs.leaves if _made_by_options(env, path)}

    def __call__(
        self, obs: Leaves, action: Leaves, reward: np.ndarray | None, info: Mapping[str, Any], start: int
    ) -> np.ndarray:
        """Return the T rewards. `reward` is the env's own, or None if that is not known."""
        if (repeat := self._env.factory.settings.action_repeat) > 1:
            raise InputError(f"env.reward is summed over the {repeat} steps of a repeat, which it lacks. {WAY_OUT}")
        count = len(next(iter(action.values())))
        frames: dict[str, Any] = {}
        for path in self._obs.leaves:
            if path in obs and path not in self._changed:
                frames[path] = obs[path][:, -1] if path in self._env.stacks else obs[path]
            else:
                frames[path] = _Absent(f"{self._obs.label(path)} as the env gives it")
        steps = zip(
            map(self._obs.nest, _rows(frames, 0, count)),
            map(self._env.action.nest, _rows(action, 0, count)),
            map(self._obs.nest, _rows(frames, 1, count)),
            [_Absent("the env's own reward")] * count if reward is None else reward.tolist(),
            map(_as_info, _rows(info, 0, count)),
            strict=True,
        )
        paid = np.empty(count)
        for step, arguments in enumerate(steps):
            try:
                paid[step] = self._function(*arguments)
            except _NotKept as lacking:
                cause = f"needs {lacking} at step {start + step}, which the dataset lacks"
                raise InputError(f"env.reward {cause}. {WAY_OUT}") from None
            except Exception as error:
                cause = f"failed at step {start + step} with {described(error).rstrip('.')}"
                raise InputError(f"env.reward {cause}. {WAY_OUT}") from None
        return paid


def _made_by_options(env: EnvDescription, path: str) -> bool:
    """Whether the `env` options have rendered or changed this leaf."""
    settings = env.factory.settings
    if settings.pixels and not is_goal(path):
        return True
    frame_axes = len(env.obs.leaves[path].shape) - (path in env.stacks)
    return bool(settings.resize or settings.grayscale or settings.atari) and frame_axes > 1


def _rows(columns: Mapping[str, Any], first: int, count: int) -> Iterator[dict[str, Any]]:
    """Yield each row of a copy of the columns, as the function may write to its arguments."""
    copies = {
        name: [values] * count if type(values) is _Absent else np.array(values[first : first + count])
        for name, values in columns.items()
    }
    for row in range(count):
        yield {name: values[row] for name, values in copies.items()}


def _as_the_env_gives_it(env: EnvDescription) -> Space:
    """The observation before a subgoal or a mask from the info was added to it, which made it a Dict."""
    action_mask = env.action.action_mask
    added = [SUBGOAL] if env.factory.outer_layer else []
    if action_mask and action_mask.from_info:
        added.append(action_mask.key)
    if not added:
        return env.obs
    items = [[key, node] for key, node in env.obs.tree["items"] if key not in added]
    keys = [key for key, _ in items]
    if keys == ["obs"]:
        return Space(items[0][1])
    if keys == [str(index) for index in range(len(items))]:
        return Space({"kind": "tuple", "items": [[int(key), node] for key, node in items]})
    return Space({"kind": "dict", "items": items})
