"""The settings of the env that evaluations play in: `env`, with `eval.env` laid over it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

from distreplay.config.reader import dump, validate
from distreplay.core.errors import CannotCombine, InputError
from distreplay.envs.schedule import by_name, last_levels, ramps_of
from distreplay.envs.settings import EnvSettings


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    env: EnvSettings


def eval_settings(env: EnvSettings, changes: Mapping[str, Any] | None) -> EnvSettings:
    """Return `env` with the `changes` of `eval.env`. Its schedule holds each attribute at one level."""
    changes = _nested(changes or {})
    levels = unsaid_levels(env, changes)
    if not changes:
        return replace(env, schedule=levels)
    for name in ("spaces", "exclusive"):
        if name in changes:
            raise InputError(f"eval.env.{name} cannot differ for evaluation. Remove it.")
    data = yaml.safe_load(dump(_Section.model_construct(env=replace(env, schedule=None))))["env"]
    settings = validate(_Section, {"env": _laid_over(data, changes)}, origin="eval.env").env
    for name, ramp in ramps_of(settings.schedule).items():
        if ramp.moves:
            raise CannotCombine(
                f"eval.env.schedule.{name} moves, but scores can be compared only at one level. Give that level, as in "
                f"eval.env.schedule.{name}={ramp.end.tolist()}."
            )
    return replace(settings, schedule=levels | last_levels(settings.schedule))


def unsaid_levels(env: EnvSettings, changes: Mapping[str, Any] | None) -> dict[str, Any]:
    """The last level of each scheduled attribute that `eval.env` names in neither its `schedule` nor its `kwargs`."""
    changes = _nested(changes or {})
    if "schedule" in changes and not changes["schedule"]:
        return {}
    sections = [changes.get(name) for name in ("schedule", "kwargs")]
    said = {name for section in sections if isinstance(section, Mapping) for name in by_name(section)}
    return {name: level for name, level in last_levels(env.schedule).items() if name not in said}


def builds_alike(first: EnvSettings, second: EnvSettings) -> bool:
    """Whether they differ at most in attributes that are set once the env is built."""
    return replace(first, schedule=None) == replace(second, schedule=None)


def _nested(changes: Mapping[Any, Any]) -> dict[str, Any]:
    """Read `kwargs.g: 1` as nested keys, as in any other section."""
    nested: dict[str, Any] = {}
    for key, value in changes.items():
        name, dot, rest = str(key).partition(".")
        for part in reversed(rest.split(".") if dot else []):
            value = {part: value}
        nested[name] = _laid_over(nested.get(name), value)
    return nested


def _laid_over(old: Any, new: Any) -> Any:
    """Sections merge, and an empty one clears. Numbers name the items of a list, as in `wrappers.0.args.noise`."""
    if not isinstance(new, Mapping) or not new:
        return new
    if isinstance(old, list) and set(map(str, new)) <= set(map(str, range(len(old)))):
        items = {int(index): part for index, part in new.items()}
        return [_laid_over(part, items[index]) if index in items else part for index, part in enumerate(old)]
    if not isinstance(old, Mapping):
        return new
    return {**old, **{key: _laid_over(old.get(key), part) for key, part in new.items()}}
