"""All that is needed to label steps with a learned reward. Importing it loads no torch."""

from __future__ import annotations

from dataclasses import dataclass

from distreplay.rewards.model import RewardModel
from distreplay.rewards.settings import RewardSettings


@dataclass(frozen=True)
class RewardPlan:
    settings: RewardSettings
    model: RewardModel
