"""The names of the entries of an env's info: as text, for `run.track` and `replay.info`, and of last observations."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

# Where an env with same-step autoreset keeps last observations: in Gymnasium 1, before it, and in Stable-Baselines3.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
# True in the metadata of such an env that may give none. The steps at its time-outs are then left out.
MAY_LACK_FINAL_OBS = "may_lack_final_obs"


def final_key(info: Mapping[str, Any]) -> str | None:
    """The name under which the info has last observations, if it has any."""
    for key in FINAL_OBS_KEYS:
        if info.get(key) is not None:
            return key
    return None


def with_text_keys(info: Mapping[Any, Any]) -> Any:
    """Return the info with text for every key: "3" for 3, and its value for an Enum. If both are there, text wins.

    A vector env's `_KEY`, which says which envs gave `KEY`, follows its entry.
    """
    for key in info:  # this runs at each step, and a generator would be slower
        if type(key) is not str:
            break
    else:
        return info
    named = {key: value for key, value in info.items() if type(key) is str}
    for key, value in info.items():
        name = str(key.value if isinstance(key, Enum) else key)
        if name not in named:
            named[name] = value
            if f"_{key}" in named:
                named[f"_{name}"] = named.pop(f"_{key}")
    return named
