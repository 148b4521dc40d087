"""One step of a policy as a torch module with flat inputs and outputs, which is the form that ONNX needs."""

import numpy as np
import torch
from torch import Tensor, nn

from distreplay.acting.carry import carry_of
from distreplay.acting.export.names import free_name
from distreplay.agents.base import Agent
from distreplay.agents.networks.encoders import sliced_max_pool
from distreplay.agents.plan import AgentPlan
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Leaf


class PolicyStep(nn.Module):
    """Its inputs are the observation's leaves, and `memory` if the agent has one. `inputs` and `outputs` name them.

    For an outside actor it `explores`. One with a memory is then also told which action was `executed`, in the rows
    where that `overrides` the policy's own.

    Where the observation has a key such as `memory` or `action`, the step's own name changes, as `renamed` records.
    """

    def __init__(self, agent: Agent, plan: AgentPlan, explores: bool) -> None:
        super().__init__()
        self.agent = agent
        self.explores = explores
        self.carry = carry_of(agent, plan, explores=False)  # an outside actor holds no noise, and has no prior
        self._space = plan.actor_obs
        self._parts = ActionParts(plan.action)
        self._leaves = plan.action.leaves if self._parts.nested and not explores else {}
        further = []
        outputs = ["action", *(f"action/{path}" for path in self._leaves)]
        if self.carry.size:
            further = ["memory", "executed", "overrides"] if explores else ["memory"]
            outputs.append("next_memory")
        self._further = further
        self.renamed: dict[str, str] = {}
        for name in ("", *further, *outputs):  # ONNX has no empty name, so such a key cannot stay
            if name in plan.actor_obs.leaves:
                self.renamed[name] = free_name(name, [*plan.actor_obs.leaves, *outputs, *self.renamed.values()])
        self.inputs = [path or self.renamed[path] for path in plan.actor_obs.leaves] + self._own_names(further)
        self.outputs = self._own_names(outputs)

    def _own_names(self, usual: list[str]) -> list[str]:
        return [self.renamed.get(name, name) for name in usual]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(self._space.leaves)
        obs = dict(zip(self._space.leaves, inputs[:count], strict=True))
        given = dict(zip(self._further, inputs[count:], strict=True))
        chosen, carried = self.carry.choose(obs, given.get("memory", torch.empty(0)), self.explores)
        action = _as_actions(chosen, self._parts.leaf)
        if not self.carry.size:
            return action, *self._split(action)
        taken = action
        if self.explores:
            taken = given["executed"].where(given["overrides"].view(-1, *[1] * (action.ndim - 1)), action)
        return action, *self._split(action), self.carry.after(carried, taken)

    def examples(self, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw inputs, by name."""
        obs = [_draw(leaf, rows, rng) for leaf in self._space.leaves.values()]
        further = {
            "memory": rng.uniform(-1, 1, (rows, self.carry.size)).astype(np.float32),
            "executed": self._parts.random(rows, rng),
            "overrides": rng.random(rows) < 0.5,
        }
        return dict(zip(self.inputs, [*obs, *(further[name] for name in self._further)], strict=True))

    def _split(self, joined: Tensor) -> list[Tensor]:
        leaves = list(self._leaves.values())
        parts = joined.split([leaf.low.size for leaf in leaves], 1) if leaves else ()
        return [_as_actions(x.reshape(-1, *leaf.shape), leaf) for x, leaf in zip(parts, leaves, strict=True)]


class SlicedMaxPool(nn.Module):
    """Adaptive max pooling, which ONNX has only where the sizes divide."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return sliced_max_pool(x, self.size)


def _as_actions(chosen: Tensor, leaf: Leaf) -> Tensor:
    """As `Leaf.as_actions`."""
    dtype = torch.from_numpy(np.empty(0, leaf.dtype)).dtype
    if not dtype.is_floating_point and chosen.dtype != dtype:
        chosen = chosen.round() if chosen.is_floating_point() else chosen
        if leaf.kind == "box":
            chosen = chosen.double().clamp(torch.tensor(leaf.low), torch.tensor(leaf.high))
    return chosen.to(dtype)


def _draw(leaf: Leaf, rows: int, rng: np.random.Generator) -> np.ndarray:
    """Values of a leaf. Where it has no bounds, they lie near 0."""
    low, high = (leaf.low, leaf.high) if leaf.bounded else np.clip([[-3], [3]], leaf.low.ravel(), leaf.high.ravel())
    low, high, shape = low.reshape(leaf.shape), high.reshape(leaf.shape), (rows, *leaf.shape)
    values = rng.uniform(low, high, shape) if leaf.dtype.kind == "f" else np.floor(rng.uniform(low, high + 1, shape))
    return values.astype(leaf.dtype)
