"""What is known of an env's own game, beneath its wrappers."""

import re
from collections.abc import Callable, Iterable, Mapping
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

_LIVES = re.compile(r"(?<![A-Za-z])(life|lives|LIFE|LIVES)(?![a-z])|(Life|Lives)(?![a-z])")


def speak_of_lives(layers: Iterable[Any], info: Any) -> bool:
    """Whether "life" or "lives" is a word in a key of the info, or in the name of a layer or of one of its attributes.

    If a wrapper ends an episode and then resets the env, nothing else tells a lost life from the end of a task.
    """
    names = [*info] if isinstance(info, Mapping) else []
    for layer in layers:
        names += [type(layer).__name__, *vars(type(layer)), *getattr(layer, "__dict__", ())]
    return bool(_LIVES.search(" ".join(map(str, names))))
