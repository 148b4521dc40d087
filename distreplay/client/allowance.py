"""How many uniform actions a run allows an outside actor. The allowance runs out also while the link is down."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from distreplay.client.protocol import EPSILON_HEADER

RANDOM_STEPS_HEADER = "Distreplay-Random-Steps"
EARLY_EPSILON_HEADER = "Distreplay-Early-Epsilon"


@dataclass(frozen=True)
class Allowance:
    """Its counts are of the actions that an actor takes after it has asked."""

    random_steps: int = 0  # the first that are all uniform
    early: tuple[tuple[int, float], ...] = ()  # (count, rate), in order: the chance of a uniform one before that count
    epsilon: float = 0.0  # the chance from then on

    def rate(self, taken: int) -> float:
        """The chance that the next action is uniform, after `taken` others."""
        if taken < self.random_steps:
            return 1.0
        return next((rate for count, rate in self.early if taken < count), self.epsilon)

    def to_headers(self) -> dict[str, str]:
        return {
            RANDOM_STEPS_HEADER: str(self.random_steps),
            EARLY_EPSILON_HEADER: ",".join(f"{count}={rate:g}" for count, rate in self.early),
            EPSILON_HEADER: f"{self.epsilon:g}",
        }

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self:
        pairs = [pair.split("=") for pair in headers.get(EARLY_EPSILON_HEADER, "").split(",") if pair]
        early = tuple((int(count), float(rate)) for count, rate in pairs)
        return cls(int(headers[RANDOM_STEPS_HEADER]), early, float(headers[EPSILON_HEADER]))


class Exploration:
    """Spends an actor's allowance. Without one, no action is uniform. One thread may `renew` while another acts."""

    def __init__(self) -> None:
        self.actions = 0  # ever taken
        self.last_warm_up = -1  # the number of the last action that was one of the `random_steps`
        self._allowance: Allowance | None = None
        self._asked_at = 0
        self._offered_end = 0  # the count of actions at which the last answer had the random steps end
        self._lock = threading.Lock()

    def renew(self, allowance: Allowance, asked_at: int) -> None:
        """Take the answer to a request that was made when `actions` was `asked_at`.

        The random steps only ever shrink, and only once two answers in a row say so: the run may count the steps that
        are just being confirmed twice, or not at all.
        """
        with self._lock:
            offered_end = asked_at + allowance.random_steps
            if self._allowance is not None:
                end = min(self._asked_at + self._allowance.random_steps, max(offered_end, self._offered_end))
                allowance = replace(allowance, random_steps=max(end - asked_at, 0))
            self._offered_end = offered_end
            self._allowance = allowance
            self._asked_at = asked_at

    def next_rate(self) -> float:
        """Count one action, and return the chance that it is to be uniform."""
        with self._lock:
            allowance = self._allowance or Allowance()
            taken = self.actions - self._asked_at
            if taken < allowance.random_steps:
                self.last_warm_up = self.actions
            self.actions += 1
            return allowance.rate(taken)
