"""All that is needed to label steps with a learned reward. Importing it loads no torch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreplay.rewards.image import ObsImage
from distreplay.rewards.model import RewardModel, classifier_reward
from distreplay.rewards.settings import RewardSettings

# The names of extra fields.
FRAME = "frame"
ENV_REWARD = "env_reward"
SUBGOAL = "subgoal"  # also a key of the observation


@dataclass(frozen=True)
class RewardPlan:
    settings: RewardSettings
    model: RewardModel
    image: ObsImage | None = None  # the leaf that `settings.image` names; None: frames are rendered

    def rewards(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the goal or classifier rewards of embeddings (N, D), which may come from any episodes."""
        if self.settings.kind == "classifier":
            return classifier_reward(embeddings)
        return self.model.distance_reward(embeddings, self.settings.scale)

    def follow_subgoals(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards of an episode's T steps, and the subgoals (T+1, D) of its observations."""
        rewards = []
        indices = [0]
        for embedding in embeddings:
            reward, index = self.model.subgoal_step(embedding, indices[-1], self.settings.subgoal_radius)
            rewards.append(reward)
            indices.append(index)
        return np.array(rewards), self.model.subgoals[indices]
