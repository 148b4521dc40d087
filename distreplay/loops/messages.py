"""What the loops and their driver send each other. Loads no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distreplay.agents.prior.file import Prior
from distreplay.agents.settings import AgentSettings
from distreplay.rewards.model import RewardModel
from distreplay.rewards.settings import RewardSettings
from distreplay.spaces import Space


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
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class LearnerState:
    updates: int
    arrays: dict[str, np.ndarray]  # the agent's state, and torch's random state
    replay: dict[str, Any]  # of its client of the replay


@dataclass(frozen=True)
class Outcome:
    """Of one episode."""

    score: float  # the sum of the env's own rewards
    length: int
    success: bool | None


@dataclass
class RolloutResult:
    steps: int = 0
    pushed: int = 0  # steps sent to the shards
    unsettled: int = 0  # pushes that no shard has acknowledged yet, and batches at the labellers
    policy_updates: int = 0  # the age of the weights that acted
    outcomes: list[Outcome] = field(default_factory=list)
    rewards: list[np.ndarray] = field(default_factory=list)  # (2, T) for each labelled episode: learned, and the env's
    labelling: float = 0.0  # seconds spent waiting for labels


@dataclass(frozen=True)
class LearnResult:
    updates: int  # in all
    metrics: dict[str, float]  # means over this call
    waited: float  # seconds spent getting batches
    starved: str | None  # why it stopped short, if the replay was the cause
    no_graph: str | None = None  # why the update turned out not to fit in a CUDA graph


@dataclass(frozen=True)
class Score:
    outcomes: list[Outcome]
    frames: list[np.ndarray]
    fps: float

    @property
    def mean_return(self) -> float:
        return float(np.mean([outcome.score for outcome in self.outcomes]))

    @property
    def mean_length(self) -> float:
        return float(np.mean([outcome.length for outcome in self.outcomes]))

    @property
    def success(self) -> float | None:
        """None where the env never says."""
        if all(outcome.success is None for outcome in self.outcomes):
            return None
        return float(np.mean([bool(outcome.success) for outcome in self.outcomes]))
