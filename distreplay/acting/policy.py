"""A trained policy, outside any run. It needs torch, but no Ray."""

import logging
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from distreplay.acting.memory import Memory
from distreplay.agents.algorithms.dqn import DQN
from distreplay.agents.base import Agent, Obs
from distreplay.agents.build import for_acting, make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.collecting.env_runner import env_actions
from distreplay.core.actions import ActionParts, seen, with_info_mask
from distreplay.core.errors import InputError
from distreplay.core.snapshot import Weights
from distreplay.core.values import as_numbers, reshape_scalars
from distreplay.envs.action_mask import as_flags

log = logging.getLogger(__name__)


class Policy:
    """Maps an observation, as the run's env gives it, to the deterministic action; or a batch to a batch.

    A recurrent policy keeps its memory from call to call, so `reset` it at each episode's start.
    """

    def __init__(self, plan: AgentPlan, weights: Weights, env_steps: int) -> None:
        self.plan, self.weights, self.env_steps = plan, weights, env_steps
        self._agent = for_acting(make_agent(plan, TorchStream(0)))
        self._agent.load_weights(weights.arrays)
        self._parts, self._seen = ActionParts(plan.action), seen(plan.obs, plan.action)
        self._memory: Memory | None = None
        self._warned, self._stream = False, TorchStream(secrets.randbits(63))

    @property
    def module(self) -> Agent:
        """The agent, as a torch module in `eval` mode."""
        return self._agent

    def __call__(self, obs: Any, info: Mapping[str, Any] | None = None) -> Any:
        """`info` is the one that came with the observation. It is needed where the env gives action masks in it."""
        return self._act(obs, info, False)

    def sample(self, obs: Any, info: Mapping[str, Any] | None = None) -> Any:
        """Draw an action as the agent does when it explores. `seed` makes the draws repeat."""
        self.plan.settings.check_sampling()
        with self._stream:
            return self._act(obs, info, True)

    def seed(self, seed: int) -> None:
        self._stream = TorchStream(seed)

    @torch.no_grad()
    def value(self, obs: Any, action: Any = None, info: Mapping[str, Any] | None = None) -> Any:
        """The critics' mean Q of an action, by default the policy's own. It leaves the memory as it is."""
        # `Agent` has no such method, as it would hide a user's layer of that name.
        if not (action_value := getattr(type(self._agent), "action_value", None)):
            raise InputError(f"{type(self._agent).__name__} gives no values. Add a method action_value to it.")
        tensors, batch = self._tensors(obs, info)
        rows = batch[0] if batch else 1
        memory = self._memory_for(rows)
        if action is None:
            actions = self._choose(tensors, memory, np.arange(rows), False)
        else:
            actions = np.asarray(self._parts.join(self.plan.action.convert(action, batch), batch))
        taken = torch.tensor(actions.reshape(rows, *self._parts.leaf.shape))
        values = action_value(self._agent, tensors, taken, torch.from_numpy(memory.rows) if memory else None).numpy()
        return values if batch else float(values[0])

    def reset(self, envs: Any = None) -> None:
        """Clear the memory: all of it, or in a batch that of some `envs`, given by index or as a flag for each."""
        if envs is None:
            self._memory = None
        elif self._memory and np.size(envs):
            if (rows := np.asarray(envs)).dtype != bool and len(np.unique(rows)) < rows.size:
                raise InputError(f"reset takes each env's index once, or a bool for each env, not {rows.tolist()}.")
            self._memory.clear(rows)

    @torch.no_grad()
    def _act(self, obs: Any, info: Mapping[str, Any] | None, explore: bool) -> Any:
        tensors, batch = self._tensors(obs, info)
        every = np.arange(batch[0] if batch else 1)
        memory = self._memory_for(len(every))
        actions = self._choose(tensors, memory, every, explore)
        if memory:
            memory.took(every, actions)
        return self._parts.for_env(actions if batch else np.asarray(actions[0]))

    def _choose(self, obs: Obs, memory: Memory | None, every: np.ndarray, explore: bool) -> np.ndarray:
        chosen = memory.act(obs, every, explore) if memory else self._agent.act(obs, explore)
        return env_actions(self._parts, chosen, self.weights.updates)

    def _tensors(self, obs: Any, info: Mapping[str, Any] | None) -> tuple[Obs, tuple[int, ...]]:
        """An observation or a batch with its masks, as the agent takes it, and any batch's size."""
        leaves, batch = self._leaves(obs)
        if (mask := self.plan.action.mask) and mask.from_info:
            given = obs[mask.key] if isinstance(obs, Mapping) and mask.key in obs else (info or {}).get(mask.key)
            leaves[mask.key] = self._guess(leaves) if given is None else self._flags(mask.key, given, batch)
        if not batch:
            self._parts.require_a_choice(leaves)
        return {path: torch.from_numpy(x) for path, x in leaves.items()}, batch

    def _memory_for(self, rows: int) -> Memory | None:
        if self._memory is None and self.plan.settings.recurrence:
            self._memory = Memory(self._agent, rows)
        if self._memory and (held := len(self._memory.rows)) != rows:
            raise InputError(f"The policy has a memory of {held} envs, and was given {rows}. Call reset() first.")
        return self._memory

    def _guess(self, leaves: dict[str, np.ndarray]) -> np.ndarray:
        if not isinstance(self._agent, DQN):
            raise InputError("This policy was trained with action masks, and got none. Call it as policy(obs, info).")
        if not self._warned:
            log.warning(
                "This policy got no action mask, so it guesses the legal actions. Call it as policy(obs, info)."
            )
        self._warned = True
        return self._agent.guess_mask({path: torch.from_numpy(x) for path, x in leaves.items()}).numpy()

    def _flags(self, key: str, given: Any, batch: tuple[int, ...]) -> np.ndarray:
        if batch and len(given) != batch[0]:
            raise InputError(f"info[{key!r}] must have a mask for each of {batch[0]} observations, not {len(given)}.")
        return np.array([as_flags(f"info[{key!r}]", one, self._parts) for one in (given if batch else [given])])

    def _leaves(self, obs: Any) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
        """Check an observation or a batch. Returns its arrays with a row for each, and any batch's size."""
        space = self._seen
        if (mask := self.plan.action.mask) and mask.from_info and not isinstance(obs, Mapping):
            obs = with_info_mask(space, obs, mask.key, None)
        flat = {path: as_numbers(space.label(path), value) for path, value in space.flatten(obs).items()}
        # One number may come with spare axes, so the largest leaf tells best whether this is a batch.
        largest = max(flat, key=lambda path: space.leaves[path].low.size)
        batch = flat[largest].shape[:1] if flat[largest].ndim > len(space.leaves[largest].shape) else ()
        leaves = {}
        for path, leaf in space.leaves.items():
            label, array = space.label(path), reshape_scalars(flat[path], leaf.shape, batch)
            if array.shape != batch + leaf.shape:
                raise InputError(f"{label} must have shape {leaf.shape}, or be a batch of those, not {array.shape}.")
            leaves[path] = leaf.convert(label, array, batch).reshape(-1, *leaf.shape).copy()
        return leaves, batch
