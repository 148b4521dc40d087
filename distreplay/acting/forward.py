"""The forward passes of an agent with no state: its actions, and the first priorities of its steps."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distreplay.acting.carry import as_tensors
from distreplay.acting.numpy_graph import NotRecordable, NumpyGraph
from distreplay.agents.base import Agent, Transitions
from distreplay.agents.plan import AgentPlan
from distreplay.agents.tensors import each_tensor, tensors_in


class ForwardPasses:
    """Runs an agent's `act` and `td_error`, in torch or, after `use_graphs`, as a `NumpyGraph` where they have one."""

    def __init__(self, agent: Agent, plan: AgentPlan, device: torch.device) -> None:
        self._agent = agent
        self._plan = plan
        self._device = device
        self._rows = 0
        # By method, and None where it runs in torch. One that is not here yet is recorded at its first call.
        self.graphs: dict[str, NumpyGraph | None] = {"act": None, "td_error": None}

    def use_graphs(self, rows: int, rng: np.random.Generator) -> None:
        """On a CPU, speed up a built-in agent's errors and its exploring actions for `rows` envs. `rng` gives noise."""
        if self._device.type == "cpu" and not self._plan.settings.foreign_code() and not self._plan.prior:
            self._rows = rows
            self._rng = rng
            self.graphs = {}

    def act(self, obs: Mapping[str, Any], explore: bool) -> Any:
        space = self._plan.actor_obs
        leaves = [obs[path] for path in space.leaves]
        if explore and len(leaves[0]) == self._rows:
            if "act" not in self.graphs:
                first = as_tensors(space, obs)
                self._record("act", lambda: self._agent.act(first, True), list(first.values()))
            if graph := self.graphs["act"]:
                return graph(leaves)
        with torch.no_grad():
            return self._agent.act(as_tensors(space, obs, self._device), explore)

    def td_error(self, batch: Transitions, full: bool) -> np.ndarray:
        """Return |δ|, in an array that the next call may overwrite. All `full` batches must have one size."""
        if full:
            if "td_error" not in self.graphs:
                self._record("td_error", lambda: self._agent.td_error(batch), tensors_in(batch))
            if graph := self.graphs["td_error"]:
                return graph([x.numpy() for x in tensors_in(batch)])
        with torch.no_grad():
            return self._agent.td_error(each_tensor(lambda x: x.to(self._device), batch)).cpu().numpy()

    def _record(self, method: str, function: Callable[[], Tensor], inputs: list[Tensor]) -> None:
        try:
            self.graphs[method] = NumpyGraph(function, inputs, self._rng)
        except NotRecordable:
            self.graphs[method] = None
