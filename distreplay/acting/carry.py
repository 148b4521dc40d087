"""What an agent carries from one step to the next, as a function of tensors. The torch actor and the export share it.

A state is float32 (N, size), with zeros at an episode's start.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from distreplay.agents.algorithms.xqc import XQC
from distreplay.agents.base import Agent, Obs
from distreplay.agents.build import CPU
from distreplay.agents.plan import AgentPlan
from distreplay.core.spaces import Space


class Carry:
    """Call `choose`, and then `after` with the actions that were really taken. This one carries nothing."""

    size = 0

    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    def choose(self, obs: Obs, state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Return the agent's actions, and the state so far."""
        return self.agent.act(obs, explore), state

    def after(self, state: Tensor, taken: Tensor) -> Tensor:
        return state


class Memory(Carry):
    """The agent's own state: a recurrent memory, or whatever else its `act_recurrent` keeps."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.size = agent.memory_size

    def choose(self, obs: Obs, state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        return self.agent.act_recurrent(obs, state, explore)

    def after(self, state: Tensor, taken: Tensor) -> Tensor:
        return self.agent.remember_action(state, taken)


class PastActions(Carry):
    """The last actions, oldest first, from which an action prior goes on."""

    def __init__(self, agent: Agent, history: int, action_shape: tuple[int, ...]) -> None:
        super().__init__(agent)
        self._shape = (history, *action_shape)
        self.size = math.prod(self._shape)

    def choose(self, obs: Obs, state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        return self.agent.act(obs, explore, state.view(-1, *self._shape)), state

    def after(self, state: Tensor, taken: Tensor) -> Tensor:
        newest = taken.reshape(len(taken), -1).float()
        return torch.cat([state[:, newest.shape[1] :], newest], 1)


class HeldNoise(Carry):
    """Each env's exploration noise, and for how many more steps it holds. It holds for k, with P(k) ∝ 1/k²."""

    agent: XQC

    def __init__(self, agent: XQC) -> None:
        super().__init__(agent)
        self._chances = torch.arange(1.0, agent.settings.noise_repeat + 1) ** -2
        self.size = agent.actions.width + 1

    def choose(self, obs: Obs, state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        if not explore:
            return super().choose(obs, state, explore)
        noise, steps_left = state.split([self.size - 1, 1], 1)
        expired = steps_left == 0
        holds = 1 + torch.multinomial(self._chances, len(state), replacement=True)[:, None].to(state.device)
        noise = torch.where(expired, torch.randn_like(noise), noise)
        steps_left = torch.where(expired, holds, steps_left) - 1
        return self.agent.act_with_noise(obs, noise), torch.cat([noise, steps_left], 1)


def has_memory(agent: Agent) -> bool:
    """Whether the agent acts through `act_recurrent`."""
    return type(agent).act_recurrent is not Agent.act_recurrent and bool(agent.memory_size)


def carry_of(agent: Agent, plan: AgentPlan, explores: bool) -> Carry:
    """With `explores`, the state also holds what only exploration needs."""
    if has_memory(agent):
        return Memory(agent)
    if explores and plan.prior:
        return PastActions(agent, plan.prior.history, plan.action.leaves[plan.action.root].shape)
    if explores and isinstance(agent, XQC) and agent.settings.noise_repeat > 1:
        return HeldNoise(agent)
    return Carry(agent)


def as_tensors(space: Space, obs: Mapping[str, np.ndarray | Tensor], device: torch.device = CPU) -> Obs:
    """Copy those of an observation's leaves that are in `space`, as an agent may write to its input."""
    return {path: _copy_to(device, obs[path]) for path in space.leaves}


def _copy_to(device: torch.device, leaf: np.ndarray | Tensor) -> Tensor:
    return leaf.to(device, copy=True) if isinstance(leaf, Tensor) else torch.from_numpy(leaf.copy()).to(device)
