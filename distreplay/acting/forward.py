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
                self._record("td_error", lambda: self._agent.td_error(batch), _tensors(batch))
            if graph := self.graphs["td_error"]:
                return graph([x.numpy() for x in _tensors(batch)])
        with torch.no_grad():
            return self._agent.td_error(_moved(batch, self._device)).cpu().numpy()

    def _record(self, method: str, function: Callable[[], Tensor], inputs: list[Tensor]) -> None:
        try:
            self.graphs[method] = NumpyGraph(function, inputs, self._rng)
        except NotRecordable:
            self.graphs[method] = None


def _moved(batch: Transitions, device: torch.device) -> Transitions:
    def move(part: Any) -> Any:
        return {name: x.to(device) for name, x in part.items()} if isinstance(part, dict) else part.to(device)

    return Transitions(**{name: move(part) for name, part in vars(batch).items() if part is not None})


def _tensors(batch: Transitions) -> list[Tensor]:
    parts = (part for part in vars(batch).values() if part is not None)
    return [x for part in parts for x in (part.values() if isinstance(part, dict) else [part])]
