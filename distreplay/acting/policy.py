"""A trained policy, outside any run. It needs torch, but no Ray."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from distreplay.acting.carry import as_tensors
from distreplay.acting.torch_actor import TorchActor
from distreplay.agents.base import Agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.core.action_masks import as_flags
from distreplay.core.actions import seen, with_info_mask
from distreplay.core.actor import blank_state
from distreplay.core.errors import InputError
from distreplay.core.snapshot import Weights
from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.core.values import as_numbers, reshape_scalars


class Policy:
    """Maps an observation, as the run's env gives it, to the deterministic action; or a batch to a batch.

    The caller is the env loop. A policy with a memory keeps it between calls, so `reset` it at each episode's start.
    """

    def __init__(self, plan: AgentPlan, weights: Weights, env_steps: int) -> None:
        self.plan = plan
        self.weights = weights
        self.env_steps = env_steps
        self.actor = TorchActor(plan, TorchStream(0))
        self.actor.load(weights)
        self._parts = self.actor.parts
        self._for_acting = seen(plan.actor_obs, plan.action)
        self._for_values = seen(plan.obs, plan.action)
        self._state: np.ndarray | None = None
        self._stream = TorchStream(secrets.randbits(63))

    @property
    def module(self) -> Agent:
        """The agent, as a torch module in `eval` mode."""
        return self.actor.agent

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
        """The critics' mean Q of an action, by default the policy's own. It leaves the memory as it is.

        Unlike acting, it needs the leaves of `agent.critic_only` too.
        """
        # `Agent` has no such method, as it would hide a user's layer of that name.
        action_value = getattr(type(self.module), "action_value", None)
        if action_value is None:
            raise InputError(f"{type(self.module).__name__} gives no values. Add a method action_value to it.")
        leaves, batch = self._with_masks(self._for_values, obs, info)
        state = self._state_for(batch)
        if action is None:
            actions = self.actor.step(leaves, state, False).action
        else:
            actions = np.asarray(self._parts.join(self.plan.action.convert(action, batch), batch))
        taken = torch.tensor(actions.reshape(len(state), *self._parts.leaf.shape))
        memory = torch.tensor(state) if self.actor.state_size else None
        values = action_value(self.module, as_tensors(self.plan.obs, leaves), taken, memory).numpy()
        return values if batch else float(values[0])

    def reset(self, envs: Any = None) -> None:
        """Clear the memory: all of it, or in a batch that of some `envs`, given by index or as a flag for each."""
        if envs is None:
            self._state = None
        elif self._state is not None and np.size(envs):
            rows = np.asarray(envs)
            if rows.dtype != bool and len(np.unique(rows)) < rows.size:
                raise InputError(f"reset takes each env's index once, or a bool for each env, not {rows.tolist()}.")
            self._state[rows] = 0

    def _act(self, obs: Any, info: Mapping[str, Any] | None, explore: bool) -> Any:
        leaves, batch = self._with_masks(self._for_acting, obs, info)
        decision = self.actor.step(leaves, self._state_for(batch), explore)
        if self.actor.state_size:
            self._state = decision.state
        return self._parts.for_env(decision.action if batch else np.asarray(decision.action[0]))

    def _with_masks(self, space: Space, obs: Any, info: Mapping[str, Any] | None) -> tuple[Leaves, tuple[int, ...]]:
        """An observation or a batch with its masks, as the actor takes it, and any batch's size."""
        leaves, batch = self._leaves(space, obs)
        action_mask = self.plan.action.action_mask
        if action_mask and action_mask.from_info:
            key = action_mask.key
            given = obs[key] if isinstance(obs, Mapping) and key in obs else (info or {}).get(key)
            if given is None:
                raise InputError(
                    "This policy was trained with action masks, and got none. Call it as policy(obs, info), with "
                    f"the mask in info[{key!r}]."
                )
            leaves[key] = self._flags(key, given, batch)
        if not batch:
            self._parts.require_a_choice(leaves)
        return leaves, batch

    def _state_for(self, batch: tuple[int, ...]) -> np.ndarray:
        rows = batch[0] if batch else 1
        if self._state is None:
            return blank_state(self.actor, rows)
        if len(self._state) != rows:
            held = len(self._state)
            raise InputError(f"The policy has a memory of {held} envs, and was given {rows}. Call reset() first.")
        return self._state

    def _flags(self, key: str, given: Any, batch: tuple[int, ...]) -> np.ndarray:
        if batch and len(given) != batch[0]:
            raise InputError(f"info[{key!r}] must have a mask for each of {batch[0]} observations, not {len(given)}.")
        return np.array([as_flags(f"info[{key!r}]", one, self._parts) for one in (given if batch else [given])])

    def _leaves(self, space: Space, obs: Any) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
        """Check an observation or a batch. Returns its arrays with a row for each, and any batch's size."""
        if (action_mask := self.plan.action.action_mask) and action_mask.from_info and not isinstance(obs, Mapping):
            obs = with_info_mask(space, obs, action_mask.key, None)
        flat = {path: as_numbers(space.label(path), value) for path, value in space.flatten(obs).items()}
        # One number may come with spare axes, so the largest leaf tells best whether this is a batch.
        largest = max(flat, key=lambda path: space.leaves[path].low.size)
        batch = flat[largest].shape[:1] if flat[largest].ndim > len(space.leaves[largest].shape) else ()
        leaves = {}
        for path, leaf in space.leaves.items():
            label, array = space.label(path), reshape_scalars(flat[path], leaf.shape, batch)
            if array.shape != batch + leaf.shape:
                raise InputError(f"{label} must have shape {leaf.shape}, or be a batch of those, not {array.shape}.")
            leaves[path] = leaf.convert(label, array, batch).reshape(-1, *leaf.shape)
        return leaves, batch
