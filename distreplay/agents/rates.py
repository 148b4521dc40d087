"""The rates of an agent that follow a schedule.

A schedule is a function of the count of updates, so it has no state to save. The learner sets each rate before an
update, in a tensor that a compiled update or a CUDA graph reads anew each time.
"""

import torch
from torch import Tensor

from distreplay.core.schedule import Schedule


class Rate:
    """`value` is the rate now: a number, or once `seek` has been called on a schedule, a scalar tensor."""

    def __init__(self, setting: float | Schedule) -> None:
        self.schedule = setting if isinstance(setting, Schedule) else None
        self.value: float | Tensor = float(setting.start if isinstance(setting, Schedule) else setting)

    def seek(self, updates: int, device: torch.device) -> float:
        """Move to the schedule's value after that many updates, and return it."""
        assert self.schedule
        if not isinstance(self.value, Tensor):
            self.value = torch.zeros((), device=device)
        now = self.schedule.at(updates)
        self.value.fill_(now)
        return now
