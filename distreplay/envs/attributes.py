"""Reading and setting the attributes that `env.schedule` names, in envs that are built.

A name's first part is looked for on the user's wrappers from the outside in, and then on the env. Each further part is
an attribute, a key of a dict, or a position in a list or an array.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.imports import described, shape_of
from distreplay.core.validation import suggestion
from distreplay.core.values import from_torch
from distreplay.envs.games.vector import ASKED, vector_layers
from distreplay.envs.games.watchers import team_layers
from distreplay.envs.schedule import Ramp
from distreplay.envs.vector.base import CheckedVectorEnv, innermost
from distreplay.envs.vector.copies import Copies
from distreplay.envs.vector.native import Native
from distreplay.envs.vector.teams import Teams
from distreplay.envs.wrappers import before_options

# Calls a function with the layers of each of some envs, outermost first, and further arguments. Returns the results.
Reach = Callable[..., Sequence[Any]]

_ABSENT = object()


class Missing(NamedTuple):
    owner: str  # the part of the name that was found
    part: str
    others: list[str]  # what is there


class Attribute(NamedTuple):
    reach: Reach
    built: Any  # its value before any was set


class Attributes:
    """Those of all the envs in one vector env. Any that is not where it should be raises InputError."""

    def __init__(self, reaches: Sequence[Reach], env_id: str) -> None:
        self._reaches = reaches
        self._id = env_id
        self._changed: dict[str, Attribute] = {}

    @classmethod
    def of(cls, env: CheckedVectorEnv, env_id: str) -> "Attributes":
        env = innermost(env)
        if isinstance(env, Teams):
            return cls.of_stacks([team_layers(game.env) for game in env.games], env_id)
        if isinstance(env, Copies):
            return cls.of_stacks([before_options(copy) for copy in env.envs], env_id)
        assert isinstance(env, Native)
        base, *wrappers = vector_layers(env.env)
        owners = getattr(base, "attribute_owners", [base])  # of an adapter: its simulators, which each get the value
        stacks = [[owner, *wrappers] for owner in owners] or [wrappers]
        reaches: list[Reach] = [partial(_in_each, stacks)] if stacks[0] else []
        if hasattr(base, "env_fns") and hasattr(base, ASKED):  # Gymnasium's, whose copies may be in other processes
            reaches.append(partial(base.call, "with_layers"))
        return cls(reaches, env_id)

    @classmethod
    def of_stacks(cls, stacks: Sequence[Sequence[Any]], env_id: str) -> "Attributes":
        """Each stack is an env and then its wrappers."""
        return cls([partial(_in_each, stacks)], env_id)

    def set(self, ramps: Mapping[str, Ramp], step: int = 0, section: str = "env") -> None:
        """Set each to its level at a step. Those that were set before, and are not among these, are put back."""
        for name in [name for name in reversed(self._changed) if name not in ramps]:
            attribute = self._changed.pop(name)
            attribute.reach(_write, name, attribute.built)
        for name, ramp in ramps.items():
            key = f"{section}.schedule.{name}"
            if name not in self._changed:
                self._changed[name] = self._checked(key, name, ramp)
            reach, built = self._changed[name]
            for problem in reach(_write_level, name, ramp.at(step, _as_numbers(built)), built):
                if problem:
                    raise InputError(f"{key} cannot be set in {self._id}: {problem}")

    def has(self, name: str) -> bool:
        return not isinstance(self._find(name), list)

    def as_built(self, name: str) -> np.ndarray | None:
        """The numbers that an attribute had before any were set. None: it had none."""
        found = self._changed.get(name) or self._find(name)
        return _as_numbers(found.built) if isinstance(found, Attribute) else None

    def _find(self, name: str) -> Attribute | list[Missing]:
        misses = []
        for reach in self._reaches:
            values = reach(_read, name)
            missing = [value for value in values if isinstance(value, Missing)]
            if not missing:
                return Attribute(reach, values[0])
            misses.append(missing[0])
        return misses

    def _checked(self, key: str, name: str, ramp: Ramp) -> Attribute:
        found = self._find(name)
        if isinstance(found, list):
            raise self._no_such(key, found)
        if found.built is None:
            return found
        numbers = _as_numbers(found.built)
        if numbers is None:
            keys = f" Name one of its keys: {list(found.built)}." if isinstance(found.built, Mapping) else ""
            raise InputError(f"{key} names {shape_of(found.built)} in {self._id}, but only numbers can be set.{keys}")
        fills_rows = _is_array(found.built) and numbers.shape[numbers.ndim - ramp.end.ndim :] == ramp.end.shape
        if numbers.shape != ramp.end.shape and not fills_rows:
            raise InputError(
                f"{key} gives {_counted(ramp.end)}, but that attribute of {self._id} holds {_counted(numbers)}."
            )
        return found

    def _no_such(self, key: str, misses: list[Missing]) -> InputError:
        if not misses:
            return CannotCombine(f"{key} is set, but nothing of {self._id} can change once it is built. Remove it.")
        owner, part, _ = max(misses, key=lambda miss: len(miss.owner))
        others = [other for miss in misses if miss.owner == owner for other in miss.others]
        lack = f"{owner} of {self._id} has no" if owner else f"neither {self._id} nor a wrapper has an attribute"
        advice = suggestion(part, others) or " Correct the name, or give it that attribute as it is built."
        return InputError(f"{key} is set, but {lack} {part!r}.{advice}")


def _in_each(stacks: Sequence[Sequence[Any]], function: Callable[..., Any], *args: Any) -> list[Any]:
    return [function(stack[::-1], *args) for stack in stacks]


def _read(layers: Sequence[Any], name: str) -> Any:
    """Return an attribute's value, or what is `Missing`. An array is a copy, as the env may write to its own."""
    parts = name.split(".")
    value = _owner(layers, parts[0])
    for depth, part in enumerate(parts):
        holder, value = value, _part(value, part)
        if value is _ABSENT:
            others = [other for one in (layers if depth == 0 else [holder]) for other in _names_in(one)]
            return Missing(".".join(parts[:depth]), part, others)
    if _is_array(value):
        return value.copy() if isinstance(value, np.ndarray) else value.detach().clone()
    return value


def _write_level(layers: Sequence[Any], name: str, level: np.ndarray, built: Any) -> str | None:
    return _write(layers, name, _like(built, level))


def _write(layers: Sequence[Any], name: str, value: Any) -> str | None:
    """Set an attribute. Returns the cause if that fails, as an error would end a copy's process."""
    parts = name.split(".")
    holder = _owner(layers, parts[0])
    try:
        for part in parts[:-1]:
            holder = _part(holder, part)
        key = _key(holder, parts[-1])
        if key is _ABSENT:
            setattr(holder, parts[-1], value)
        else:
            holder[key] = value
    except Exception as error:
        return described(error)
    return None


def _owner(layers: Sequence[Any], name: str) -> Any:
    """The outermost layer with that attribute, or else the env. Some wrappers show the env's, but cannot set them."""
    return next((one for one in layers if inspect.getattr_static(one, name, _ABSENT) is not _ABSENT), layers[-1])


def _key(holder: Any, part: str) -> Any:
    """The key or position that a part of a name stands for, if it is one."""
    if isinstance(holder, Mapping):
        return next((key for key in holder if str(key) == part), _ABSENT)
    has_items = isinstance(holder, list | tuple) or (_is_array(holder) and holder.ndim)
    return int(part) if has_items and part.isdecimal() and int(part) < len(holder) else _ABSENT


def _part(holder: Any, part: str) -> Any:
    key = _key(holder, part)
    return getattr(holder, part, _ABSENT) if key is _ABSENT else holder[key]


def _names_in(holder: Any) -> list[str]:
    return [str(name) for name in (holder if isinstance(holder, Mapping) else dir(holder))]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(type(value), "detach")


def _as_numbers(value: Any) -> np.ndarray | None:
    try:
        numbers = np.asarray(from_torch(value))
    except (TypeError, ValueError):
        return None
    return numbers if numbers.dtype.kind in "iuf" else None


def _like(built: Any, level: np.ndarray) -> Any:
    """Return a level in the form that its attribute was built with: a number, a list, a tuple, an array or a tensor."""
    is_float = level.dtype.kind == "f"
    if isinstance(built, np.ndarray):
        return np.full(built.shape, level, level.dtype if is_float and built.dtype.kind != "f" else built.dtype)
    if _is_array(built):
        form = built.float() if is_float and not built.is_floating_point() else built
        return form.new_tensor(level).expand(built.shape).clone()
    if not isinstance(built, list | tuple):
        return level.tolist()
    parts = [_like(old, np.asarray(new)) for old, new in zip(built, level, strict=True)]
    return getattr(built, "_make", type(built))(parts)


def _counted(numbers: np.ndarray) -> str:
    return f"{' × '.join(map(str, numbers.shape))} numbers" if numbers.ndim else "one number"
