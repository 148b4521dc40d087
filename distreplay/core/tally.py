"""What is known of an env's own game, beneath its wrappers."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# A *restart* is a reset that reached the env from its wrappers, or its own autoreset. Scores are NaN if the env's own
# rewards are not numbers, as where a wrapper weighs several objectives.
TALLY = np.dtype(
    [
        ("score", np.float64),  # of the game under way
        ("over", bool),  # whether the env itself has ended it
        ("restarts", np.int64),
        ("last_score", np.float64),  # these two are as the last restart found them
        ("last_over", bool),
        ("held", bool),  # whether that restart was held back, so that the game goes on
        ("has_lives", bool),
    ]
)
ReadTallies = Callable[[np.ndarray], np.ndarray]  # from some games to a `TALLY` for each

# These match names in snake case. "life" alone is too common: battery_life, half_life, GameOfLife.
_LIVES = re.compile(r"(\b|_)(n|num)?li[vf]es(\b|_)|\b_*life\b|life_(los[st]|count|left)|los[est]+_life")
_LIFE = re.compile(r"(\b|_)life(\b|_)")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z0-9])")


def speak_of_lives(layers: Sequence[Any], info: Any) -> bool:
    """Whether a key of the info, or the name of a layer or of one of its attributes, is about lives.

    If a wrapper ends an episode and then resets the env, nothing else tells a lost life from the end of a task.
    """
    names = [*info] if isinstance(info, Mapping) else []
    for layer in layers:
        names += [type(layer).__name__, *vars(type(layer)), *getattr(layer, "__dict__", ())]
    wrappers = [type(layer).__name__ for layer in layers[1:]]
    return bool(_LIVES.search(_in_snake_case(names)) or _LIFE.search(_in_snake_case(wrappers)))


def _in_snake_case(names: list[Any]) -> str:
    return _WORD_START.sub("_", " ".join(map(str, names))).lower()
