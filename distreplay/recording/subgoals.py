"""The subgoal reward in a run. The agent needs each subgoal as it acts, so steps are labelled as they are made."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from distreplay.core.errors import CannotCombine
from distreplay.core.steps import Leaves
from distreplay.envs.vector.base import CheckedVectorEnv, Layer, StepResult
from distreplay.envs.vector.teams import Teams
from distreplay.rewards.image import images_in
from distreplay.rewards.plan import SUBGOAL, RewardPlan

LEARNED = "learned_reward"  # where `Subgoals` puts it in info


class Subgoals(Layer):
    """Adds each env's present subgoal to its observation, and its reward to the info. The env's reward stays."""

    def __init__(self, env: CheckedVectorEnv, plan: RewardPlan) -> None:
        from distreplay.rewards.labeller import embedder

        inner = env.single_observation_space
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"obs": inner}
        if SUBGOAL in parts or isinstance(inner, spaces.Tuple):
            raise CannotCombine(f"The subgoal reward adds the key {SUBGOAL!r}, which cannot be added to {inner}.")
        if isinstance(env, Teams):
            raise CannotCombine(
                "The subgoal reward follows one agent, but the env has several. Use another reward.kind."
            )
        super().__init__(env, spaces.Dict({**parts, SUBGOAL: spaces.Box(-1, 1, plan.model.goal.shape)}))
        self._model = plan.model
        self._radius = plan.settings.subgoal_radius
        self._image = images_in(env.space, env.stacks).get(plan.settings.image or "")
        self._embed = embedder(plan)
        self._indices = np.zeros(self.num_envs, np.int64)

    def after_reset(self, envs: np.ndarray, obs: Leaves, info: Mapping[str, Any]) -> Leaves:
        self._indices[envs] = 0
        return obs | {SUBGOAL: self._model.subgoals[self._indices].astype(np.float32)}

    def after_step(self, actions: np.ndarray, result: StepResult) -> StepResult:
        rewards = np.zeros(self.num_envs)
        if len(self.moved):
            image = self._image
            frames = image.frames(result.obs[image.path][self.moved]) if image else self.frames(self.moved)
            for env, embedding in zip(self.moved.tolist(), self._embed(frames), strict=True):
                rewards[env], self._indices[env] = self._model.subgoal_step(embedding, self._indices[env], self._radius)
        obs = self.after_reset(self.restarted, result.obs, result.info)
        return result._replace(obs=obs, info={**result.info, LEARNED: rewards})


class WithSubgoals:
    """An `EnvFactory`'s outer layer."""

    def __init__(self, plan: RewardPlan) -> None:
        self._plan = plan
        self.renders = plan.settings.image is None

    def __call__(self, env: CheckedVectorEnv) -> Subgoals:
        return Subgoals(env, self._plan)
