"""The actor that runs an agent's own networks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from distreplay.acting.carry import as_tensors, carry_of
from distreplay.acting.forward import ForwardPasses
from distreplay.agents.build import CPU, for_acting, make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.core.actions import ActionParts
from distreplay.core.actor import MEMORY_FIELD, Decision, Override, overridden
from distreplay.core.errors import RunError
from distreplay.core.snapshot import Weights
from distreplay.core.values import all_finite, all_true, from_torch


class TorchActor:
    """`stream` gives the first weights, until `load` brings others.

    With `explores`, its state also holds what exploration carries between steps: past actions, or held noise.

    Its networks are on `device`. It takes observations as arrays or as tensors, and gives arrays.
    """

    def __init__(
        self, plan: AgentPlan, stream: TorchStream, explores: bool = False, device: torch.device = CPU
    ) -> None:
        self.plan = plan
        self.device = device
        self.parts = ActionParts(plan.action)
        self.agent = for_acting(make_agent(plan, stream, device))
        self.passes = ForwardPasses(self.agent, plan, device)
        self.updates = 0  # behind the weights in use
        self._carry = carry_of(self.agent, plan, explores)
        self.state_size = self._carry.size
        self._arrays: dict[str, np.ndarray] = {}  # that share the memory of the loaded tensors
        self._has_critics = False  # among those
        self._frozen: frozenset[str] = frozenset()  # the loaded weights that the next ones may have unchanged

    def load(self, weights: Weights, critics: bool = True) -> None:
        """Take over weights, without the critics' unless `critics`. Later loads are of the same agent's."""
        same_parts = critics == self._has_critics
        held = self._frozen & weights.frozen if same_parts else frozenset()
        if self._arrays and same_parts:
            for name, array in self._arrays.items():
                if name not in held:
                    array[...] = weights.arrays[name]
        else:
            self.agent.load_weights(weights.arrays, critics=critics, without=held)
            self._remember_arrays(critics)
        self._frozen = weights.frozen
        self.updates = weights.updates

    def step(
        self, obs: Mapping[str, Any], state: np.ndarray, explore: bool, override: Override | None = None
    ) -> Decision:
        if self.state_size:
            return self._step_with_state(obs, state, explore, override)
        if override is not None and all_true(override.where):
            return Decision(override.action, state)
        return Decision(overridden(self._for_env(self.passes.act(obs, explore)), override), state)

    def _remember_arrays(self, critics: bool) -> None:
        """Finding an agent's tensors takes longer than filling them. A user's code may replace its own, though."""
        self._has_critics = critics
        if self.device.type == "cpu" and not self.plan.settings.foreign_code():
            tensors = self.agent.state_dict()
            names = (name for name in self.agent.weights() if critics or not self.agent.is_critic(name))
            self._arrays = {name: tensors[name].numpy() for name in names}

    @torch.no_grad()
    def _step_with_state(
        self, obs: Mapping[str, Any], state: np.ndarray, explore: bool, override: Override | None
    ) -> Decision:
        tensors = as_tensors(self.plan.actor_obs, obs, self.device)
        chosen, carried = self._carry.choose(tensors, torch.tensor(state, device=self.device), explore)
        action = overridden(self._for_env(chosen), override)
        next_state = (
            self._carry.after(carried, torch.tensor(action, device=self.device)).cpu().numpy().astype(np.float32)
        )
        return Decision(action, next_state, {MEMORY_FIELD: state} if self.plan.settings.recurrence else {})

    def _for_env(self, chosen: Any) -> np.ndarray:
        actions = from_torch(chosen)
        if not all_finite(actions):
            raise RunError(f"The policy of update {self.updates:,} gave a NaN action. Lower agent.lr.")
        return self.parts.leaf.as_actions(actions)
