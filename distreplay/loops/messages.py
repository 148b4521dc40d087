"""What the loops and their driver send each other. Importing it loads no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distreplay.agents.prior.file import Prior
from distreplay.agents.settings import AgentSettings
from distreplay.errors import ActorLost
from distreplay.loops.tracked import Sums
from distreplay.replay.client.prefetch import Starved
from distreplay.rewards.model import RewardModel
from distreplay.rewards.settings import RewardSettings
from distreplay.rpc import Answered, Reply
from distreplay.spaces import Space

Arrays = dict[str, np.ndarray]

MEMORY_FIELD = "memory"  # the extra field in which the replay stores a recurrent agent's memory


@dataclass(frozen=True)
class AgentPlan:
    settings: AgentSettings
    obs: Space  # as the agent sees it: without dropped and internal keys
    action: Space
    prior: Prior | None = None


@dataclass(frozen=True)
class RewardPlan:
    settings: RewardSettings
    model: RewardModel


@dataclass(frozen=True)
class Weights:
    updates: int
    arrays: Arrays


@dataclass(frozen=True)
class Snapshot:
    """Weights that the learner published. On Ray they stay in the object store, and a node fetches each part once."""

    updates: int
    policy: Reply[Arrays]  # all that acting reads
    critics: Reply[Arrays]  # the rest

    @classmethod
    def of(cls, weights: Weights) -> Snapshot:
        return cls(weights.updates, Answered(weights.arrays), Answered({}))

    def fetch(self, critics: bool, timeout: float | None = None) -> Weights | None:
        """Read the weights, or return None if a part is lost or does not come within `timeout` seconds."""
        parts = (self.policy, self.critics) if critics else (self.policy,)
        try:
            if all(part.wait(timeout) for part in parts):
                return Weights(self.updates, {name: array for part in parts for name, array in part.result().items()})
        except ActorLost:
            pass
        return None


@dataclass(frozen=True)
class Lease:
    """Env steps that a worker may take. It gives back those that are left after `seconds`."""

    steps: int
    first_step: int  # the run's count of steps before these, for the exploration schedule
    seconds: float


@dataclass(frozen=True)
class LearnerState:
    updates: int
    arrays: Arrays  # the agent's state, and torch's random state
    replay: dict[str, Any]  # of its client of the replay


@dataclass(frozen=True)
class Outcome:
    """How one episode went."""

    score: float  # the sum of the env's own rewards
    length: int
    success: bool | None


# The outcomes of many episodes are an array of these. `success` is NaN where the env never said.
OUTCOME = np.dtype([("score", np.float64), ("length", np.int64), ("success", np.float64)])


@dataclass
class RolloutResult:
    steps: int = 0
    seconds: float = 0.0  # that the worker spent on this lease
    pushed: int = 0  # steps sent to the shards
    set_aside: int = 0  # steps that an absurd reading kept out of the replay; they are not among `steps`
    absurd: str | None = None  # names the last such reading
    held: int = 0  # of all that it has pushed, the steps that wait for a shard that is away or full
    refusal: str | None = None  # why a shard's disk takes no pushes
    unsettled: int = 0  # pushes that no shard has acknowledged yet, and batches at the labellers
    policy_updates: int | None = 0  # the age of the weights that acted; None: unknown
    outcomes: np.ndarray = field(default_factory=lambda: np.empty(0, OUTCOME))
    rewards: list[np.ndarray] = field(default_factory=list)  # (2, T) for each labelled block: learned, and the env's
    labelling: float = 0.0  # seconds spent waiting for labels
    tracked: Sums = field(default_factory=dict)
    error: Exception | None = None  # that ended the lease; the steps before it are sound
    team_size: int = 1  # the agents whose rewards a score sums


@dataclass(frozen=True)
class LearnResult:
    updates: int  # in all
    metrics: dict[str, float]  # means over this call
    waited: float  # seconds spent getting batches
    starved: Starved | None  # why it stopped short, if the replay was the cause
    note: str | None = None  # for the user, on how the update now runs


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
