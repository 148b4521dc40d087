"""What goes into a buffer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

INTERVENTION = "is_intervention"  # the entry of `info` that marks the steps which a person took


@dataclass(kw_only=True)
class Episode:
    """T steps. Each array has the steps on its first axis; a Dict observation is a dict of such arrays.

    An episode that is too long to hold may be added in pieces, which `Writer` cuts. A piece repeats the steps
    next to it that windows and stacks reach into. Those `before` and `after` steps count in T, and are not drawn.

    `info["is_intervention"]` marks the steps that a person took. Every buffer stores that, declared or not.
    """

    obs: Any  # T+1 rows
    action: Any  # T rows
    reward: Any  # (T,)
    terminated: bool  # False: it was truncated, and its last step bootstraps
    extra: Mapping[str, Any] = field(default_factory=dict)  # T rows each
    info: Mapping[str, Any] = field(default_factory=dict)  # T rows each, of the info that each step returned
    reset_info: Mapping[str, Any] = field(default_factory=dict)  # what the reset gave for those; only datasets keep it
    id: int | None = None  # None: the buffer picks one
    start: int = 0  # the index, in the whole episode, of the first step here
    before: int = 0
    after: int = 0
    continues: bool = False  # the last step here is not the episode's last

    def __len__(self) -> int:
        return len(self.reward)
