"""The actor that runs an agent's own networks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from distreplay.acting.carry import as_tensors, carry_of
from distreplay.acting.forward import ForwardPasses
from distreplay.agents.build import for_acting, make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.core.actions import ActionParts
from distreplay.core.actor import MEMORY_FIELD, Decision, Override, overridden
from distreplay.core.errors import RunError
from distreplay.core.snapshot import Weights
from distreplay.core.values import all_true, from_torch


class TorchActor:
    """`stream` gives the first weights, until `load` brings others.

    With `explores`, its state also holds what exploration carries between steps: past actions, or held noise.
    """

    def __init__(self, plan: AgentPlan, stream: TorchStream, explores: bool = False) -> None:
        self.plan = plan
        self.parts = ActionParts(plan.action)
        self.agent = for_acting(make_agent(plan, stream))
        self.passes = ForwardPasses(self.agent, plan)
        self.updates = 0  # behind the weights in use
        self._carry = carry_of(self.agent, plan, explores)
        self.state_size = self._carry.size

    def load(self, weights: Weights, critics: bool = True) -> None:
        self.agent.load_weights(weights.arrays, critics=critics)
        self.updates = weights.updates

    def step(
        self, obs: Mapping[str, np.ndarray], state: np.ndarray, explore: bool, override: Override | None = None
    ) -> Decision:
        if self.state_size:
            return self._step_with_state(obs, state, explore, override)
        if override is not None and override.where.all():
            return Decision(override.action, state)
        return Decision(overridden(self._for_env(self.passes.act(obs, explore)), override), state)

    @torch.no_grad()
    def _step_with_state(
        self, obs: Mapping[str, np.ndarray], state: np.ndarray, explore: bool, override: Override | None
    ) -> Decision:
        chosen, carried = self._carry.choose(as_tensors(self.plan.obs, obs), torch.tensor(state), explore)
        action = overridden(self._for_env(chosen), override)
        next_state = self._carry.after(carried, torch.tensor(action)).numpy().astype(np.float32)
        return Decision(action, next_state, {MEMORY_FIELD: state} if self.plan.settings.recurrence else {})

    def _for_env(self, chosen: Any) -> np.ndarray:
        actions = from_torch(chosen)
        if not all_true(np.isfinite(actions)):
            raise RunError(f"The policy of update {self.updates:,} gave a NaN action. Lower agent.lr.")
        return self.parts.leaf.as_actions(actions)
