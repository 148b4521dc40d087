"""What a step's `info` says: who acted, and whether the episode is taken back."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from distreplay.core.scorer import SUCCESS_KEYS
from distreplay.core.spaces import key_name
from distreplay.core.values import as_flag

EXECUTED_KEYS = ("teleop_action", "action_intervention", "intervene_action")  # gym-hil's, its older one, HIL-SERL's
_FLAG_KEYS = ("is_intervention", "rerecord_episode", *SUCCESS_KEYS)


def by_name(info: Mapping[Any, Any] | None) -> Mapping[str, Any]:
    """An info whose keys are all text. A key that is an Enum, as LeRobot's are, counts by its value.

    The keys that this module reads also count by their names, as in `IS_INTERVENTION = auto()`. A flag that is there
    in two forms, the env's and the teleoperator's, is true if either is.
    """
    named: dict[str, Any] = {}
    for key, value in (info or {}).items():
        name = _name(key)
        if name in named and name in _FLAG_KEYS:
            label = f"info[{name!r}]"
            value = as_flag(label, value) or as_flag(label, named[name])
        named[name] = value
    return named


def is_intervention(info: Mapping[str, Any]) -> bool:
    return as_flag("info['is_intervention']", info.get("is_intervention", info.get("intervene_action") is not None))


def executed(action: Any, info: Mapping[str, Any]) -> Any:
    """The action that the env carried out: the operator's, where one took over and the info has it."""
    if not is_intervention(info):
        return action
    return next((info[key] for key in EXECUTED_KEYS if info.get(key) is not None), action)


def is_rerecord(info: Mapping[str, Any]) -> bool:
    return as_flag("info['rerecord_episode']", info.get("rerecord_episode", False))


def _name(key: Any) -> str:
    if isinstance(key, Enum) and not isinstance(key.value, str) and key.name.lower() in _FLAG_KEYS + EXECUTED_KEYS:
        return key.name.lower()
    return key_name(key)
