"""What workers and evaluators exchange with the driver. Importing it loads no torch."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from distreplay.core.scorer import OUTCOME, Outcome
from distreplay.core.snapshot import Weights
from distreplay.core.tracked import Sums


@dataclass(frozen=True)
class Lease:
    """Env steps that a worker may take. It gives back those that are left after `seconds`."""

    steps: int
    first_step: int  # the run's count of steps before these, for the exploration schedule
    seconds: float
    yields: bool = False  # an evaluation waits for the worker's exclusive env, so the lease ends at the next break


@dataclass
class RolloutResult:
    steps: int = 0
    seconds: float = 0.0  # that the worker spent on this lease
    pushed: int = 0  # steps sent to the shards
    set_aside: int = 0  # steps that an absurd reading kept out of the replay; they are not among `steps`
    absurd: str | None = None  # names the last such reading
    held: int = 0  # of all that it has pushed, the steps that would be lost with it
    refusal: str | None = None  # why a shard's disk takes no pushes
    unsettled: int = 0  # pushes that no shard has acknowledged yet, and batches at the labellers
    policy_updates: int | None = 0  # the age of the weights that acted; None: unknown
    outcomes: np.ndarray = field(default_factory=lambda: np.empty(0, OUTCOME))
    rewards: list[np.ndarray] = field(default_factory=list)  # (2, T) for each labelled block: learned, and the env's
    labelling: float = 0.0  # seconds spent waiting for labels
    at_break: bool = False  # whether its exclusive env can be given to the evaluator now
    tracked: Sums = field(default_factory=dict)
    error: Exception | None = None  # that ended the lease; the steps before it are sound
    team_size: int = 1  # the agents whose rewards a score sums


@dataclass(frozen=True)
class Score:
    outcomes: list[Outcome]
    frames: list[np.ndarray]
    fps: float
    weights: Weights | None = None  # the very ones that scored
    team_size: int = 1  # the agents whose rewards a score sums
    absurd: str | None = None  # names the last absurd reading that was kept from the policy and the score

    @property
    def mean_return(self) -> float:
        return float(np.mean([outcome.score for outcome in self.outcomes]))

    @property
    def per_agent(self) -> dict[str, float]:
        """The entry that a row of scores has for a team, and for no lone agent."""
        return {"eval_agent_return": self.mean_return / self.team_size} if self.team_size > 1 else {}

    @property
    def mean_length(self) -> float:
        return float(np.mean([outcome.length for outcome in self.outcomes]))

    @property
    def success(self) -> float | None:
        """The share of episodes that succeeded, or None if the env never says."""
        if all(outcome.success is None for outcome in self.outcomes):
            return None
        return float(np.mean([bool(outcome.success) for outcome in self.outcomes]))
