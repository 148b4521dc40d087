"""A worker's forward passes: its actions, and the first priorities of its steps."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distreplay.acting.numpy_graph import NotRecordable, NumpyGraph
from distreplay.acting.tensors import obs_of
from distreplay.agents.base import Agent, Transitions
from distreplay.agents.plan import AgentPlan


class ForwardPasses:
    """Runs an agent's `act` and `td_error`: those of a built-in agent as a `NumpyGraph`, where they have that form."""

    def __init__(self, agent: Agent, plan: AgentPlan, count: int, rng: np.random.Generator) -> None:
        self._agent, self._space, self._all, self._rng = agent, plan.obs, np.arange(count), rng
        # By method, and None where it runs in torch. One that is not here yet is recorded at its first call.
        self.graphs: dict[str, NumpyGraph | None] = {}
        if plan.settings.foreign_code() or plan.prior:
            self.graphs = {"act": None, "td_error": None}

    def act(self, obs: Mapping[str, np.ndarray], envs: np.ndarray, past: np.ndarray) -> Any:
        """Return exploring actions for some `envs`, or all in order. `obs` and `past` have a row for every env."""
        if len(envs) == len(self._all) and not past.size:
            if "act" not in self.graphs:
                first = obs_of(self._space, obs, self._all)
                self._record("act", lambda: self._agent.act(first, True), list(first.values()))
            if graph := self.graphs["act"]:
                return graph([obs[path] for path in self._space.leaves])
        past_actions = [torch.from_numpy(past[envs])] if past.size else []
        return self._agent.act(obs_of(self._space, obs, envs), True, *past_actions)

    def td_error(self, batch: Transitions, full: bool) -> np.ndarray:
        """Return |δ|, in an array that the next call may overwrite. All `full` batches must have one size."""
        if full:
            if "td_error" not in self.graphs:
                self._record("td_error", lambda: self._agent.td_error(batch), _tensors(batch))
            if graph := self.graphs["td_error"]:
                return graph([x.numpy() for x in _tensors(batch)])
        return self._agent.td_error(batch).numpy()

    def _record(self, method: str, function: Callable[[], Tensor], inputs: list[Tensor]) -> None:
        try:
            self.graphs[method] = NumpyGraph(function, inputs, self._rng)
        except NotRecordable:
            self.graphs[method] = None


def _tensors(batch: Transitions) -> list[Tensor]:
    parts = (part for part in vars(batch).values() if part is not None)
    return [x for part in parts for x in (part.values() if isinstance(part, dict) else [part])]
