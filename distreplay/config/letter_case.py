"""Reads a choice in any letter case, so that `SAC` and `sac` give the same run."""

import re
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from distreplay.agents.augment.spec import BUILT_IN, AugmentSettings
from distreplay.config.fields import child_types
from distreplay.config.sections import RuntimeSettings
from distreplay.learning.settings import LearnerSettings
from distreplay.replay.options import RewardClip

# The settings whose type is any text, and the words in them that are choices. Other text keeps its case.
_WORDS: dict[Any, tuple[str, str]] = {
    LearnerSettings: ("device", r"auto|cpu|cuda(:\d+)?"),
    RuntimeSettings: ("address", "auto"),
    RewardClip: ("on", "step|sum"),
    AugmentSettings: ("name", "|".join(BUILT_IN)),
}


def as_choice(value: Any, types: Iterable[Any]) -> Any:
    """Return the choice among the `Literal` types that the value spells, or else the value."""
    choices = (choice for kind in types if get_origin(kind) is Literal for choice in get_args(kind))
    return next((choice for choice in choices if isinstance(value, str) and value.lower() == choice), value)


def with_choices(section: Any, data: dict[str, Any]) -> dict[str, Any]:
    """Return a section's values, with the choices that its types do not list in lower case."""
    name, words = _WORDS.get(section, ("", ""))
    if isinstance(text := data.get(name), str) and re.fullmatch(words, text.lower()):
        data = {**data, name: text.lower()}
    if section is AugmentSettings and (args := BUILT_IN.get(data["name"])) and "args" in data:
        data = {**data, "args": {key: as_choice(x, child_types((args,), key)) for key, x in data["args"].items()}}
    return data
