"""Converting NumPy batches to an agent's tensors, and giving each loop its own torch random stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from distreplay.actions import ActionParts
from distreplay.agents.base import Agent, Obs, SequenceBatch, Transitions, Update, Windows
from distreplay.agents.build import build_agent
from distreplay.loops.messages import AgentPlan
from distreplay.replay.batch import Batch, Sequences
from distreplay.spaces import Space

CPU = torch.device("cpu")


class TorchStream:
    """A random stream that torch draws from inside `with`, so that loops in one process stay independent."""

    def __init__(self, seed: int) -> None:
        self.state = torch.Generator().manual_seed(seed).get_state()

    def __enter__(self) -> None:
        self._outer = torch.get_rng_state()
        torch.set_rng_state(self.state)

    def __exit__(self, *_: object) -> None:
        self.state = torch.get_rng_state()
        torch.set_rng_state(self._outer)


def make_agent(plan: AgentPlan, stream: TorchStream, device: torch.device = CPU) -> Agent:
    with stream:
        return build_agent(plan.settings, plan.obs, plan.action, device, plan.prior)


def for_acting(agent: Agent) -> Agent:
    """Put the agent in `eval` mode, even if it overrides `train` with a method of its own."""
    return torch.nn.Module.train(agent, False)


def eager_update(agent: Agent, batch: Transitions, aux: Transitions | Windows | None = None) -> Update:
    """Call `agent.update`, which in a user's agent may take one batch alone."""
    return agent.update(batch, aux) if aux else agent.update(batch)


def obs_of(space: Space, leaves: Mapping[str, np.ndarray], envs: np.ndarray) -> Obs:
    """Copy the rows `envs` of those of a vector env's leaves that are in `space`."""
    return {path: torch.from_numpy(leaves[path].take(envs, 0)) for path in space.leaves}


def stack_obs(space: Space, observations: Sequence[Any]) -> Obs:
    flat = [space.flatten(obs) for obs in observations]
    leaves = space.leaves.items()
    return {path: torch.from_numpy(np.array([obs[path] for obs in flat], leaf.dtype)) for path, leaf in leaves}


def transitions(batch: Batch, space: Space, parts: ActionParts | None = None) -> Transitions:
    """Wrap a batch's arrays as tensors, without copying them. A Dict or Tuple of actions needs its `parts`."""
    return Transitions(
        obs=_all(space.flatten(batch.obs)),
        action=torch.from_numpy(parts.join(batch.action, batch.key.shape) if parts else batch.action),
        reward=torch.from_numpy(batch.reward),
        next_obs=_all(space.flatten(batch.next_obs)),
        discount=torch.from_numpy(batch.discount),
        weight=torch.from_numpy(batch.weight),
        extra=_all(batch.extra),
        final_obs=None if batch.final_obs is None else _all(space.flatten(batch.final_obs)),
        info=_all(batch.info),
    )


def windows(batch: Sequences, space: Space) -> Windows:
    return Windows(_all(space.flatten(batch.obs)), *map(torch.from_numpy, (batch.action, batch.mask, batch.weight)))


def sequences(batch: Sequences, plan: AgentPlan, parts: ActionParts, memory_size: int, n_step: int) -> SequenceBatch:
    memory = np.zeros((len(batch), memory_size), np.float32) if batch.state is None else batch.state
    arrays = {name: getattr(batch, name) for name in ("reward", "discount", "mask", "trained", "weight")}
    tensors = _all(arrays | {"action": parts.join(batch.action, batch.key.shape), "memory": memory})
    return SequenceBatch(_all(plan.obs.flatten(batch.obs)), n_step=n_step, info=_all(batch.info), **tensors)


def _all(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
