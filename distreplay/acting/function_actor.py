"""A policy that is any function from one observation to one action, as an actor. And noise around any actor."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distreplay.acting.exploration import random_override
from distreplay.core.actions import ActionParts
from distreplay.core.actor import Actor, Decision, Override, overridden
from distreplay.core.errors import InputError
from distreplay.core.values import as_numbers, reshape_scalars

log = logging.getLogger(__name__)


class FunctionActor:
    """`observation` gives what the function is called with, from a row's arrays and its index.

    It is called only for the rows that `acting` gives, so never for a team's agent that is out of play.
    With a generator in `legalize`, a choice that the mask forbids becomes a uniform legal one.
    """

    state_size = 0

    def __init__(
        self,
        function: Callable[[Any], Any],
        parts: ActionParts,
        observation: Callable[[dict[str, Any], int], Any],
        acting: Callable[[], np.ndarray],
        legalize: np.random.Generator | None = None,
    ) -> None:
        self._function = function
        self._parts = parts
        self._observation = observation
        self._acting = acting
        self._legalize = legalize
        self._is_continuous = _continuous(parts)
        self._has_warned = False

    def step(
        self, obs: Mapping[str, np.ndarray], state: np.ndarray, explore: bool, override: Override | None = None
    ) -> Decision:
        parts = self._parts
        action = np.zeros((len(state), *parts.leaf.shape), parts.leaf.dtype)
        for row in self._acting().tolist():
            action[row] = parts.leaf.as_actions(self._act(obs, row))
        if self._legalize and (legal := parts.legal(obs)) is not None:
            action = parts.made_legal(action, legal, self._legalize)
        return Decision(overridden(action, override), state)

    def _act(self, obs: Mapping[str, np.ndarray], row: int) -> np.ndarray:
        parts = self._parts
        given = self._observation({path: leaf[row].copy() for path, leaf in obs.items()}, row)
        chosen = reshape_scalars(as_numbers("The policy's action", parts.join(self._function(given))), parts.leaf.shape)
        if chosen.shape != parts.leaf.shape or not np.isfinite(chosen).all():
            raise InputError(f"The policy returned {chosen!r}, but the env's action is {parts.space}.")
        return self._within_bounds(chosen)

    def _within_bounds(self, chosen: np.ndarray) -> np.ndarray:
        """Clip the continuous values. A choice that is out of range is no nearer to one than to another."""
        leaf = self._parts.leaf
        clipped = np.where(self._is_continuous, chosen.clip(leaf.low, leaf.high), chosen)
        if not self._has_warned and not np.allclose(clipped, chosen, 1e-3):
            self._has_warned = True
            log.warning("The policy returned %s, but the env's action is %s. It is clipped.", chosen, self._parts.space)
        return clipped


def _continuous(parts: ActionParts) -> np.ndarray:
    """Whether each of an action's values is that of a Box."""
    return np.isin(np.arange(parts.leaf.low.size), parts.box_columns).reshape(parts.leaf.shape)


class NoisyActor:
    """`noise` is the deviation of Gaussian noise on continuous values, as a share of half their range.

    For choices, it is the rate of uniform ones.
    """

    def __init__(self, actor: Actor, parts: ActionParts, noise: float, rng: np.random.Generator) -> None:
        leaf = parts.leaf
        self.state_size = actor.state_size
        self._actor = actor
        self._parts = parts
        self._noise = noise
        self._rng = rng
        self._is_continuous = _continuous(parts)
        half_range = np.where(np.isfinite(leaf.high - leaf.low), (leaf.high - leaf.low) / 2, 1)
        self._deviation = noise * half_range * self._is_continuous

    def step(
        self, obs: Mapping[str, np.ndarray], state: np.ndarray, explore: bool, override: Override | None = None
    ) -> Decision:
        decision = self._actor.step(obs, state, explore, override)
        action = overridden(self._noisy(obs, decision.action), override)
        if not self.state_size:
            return decision._replace(action=action)
        return self._actor.step(obs, state, explore, Override(action, np.array(True)))  # whose state follows the noise

    def _noisy(self, obs: Mapping[str, np.ndarray], action: np.ndarray) -> np.ndarray:
        parts = self._parts
        leaf = parts.leaf
        if parts.continuous:
            noisy = action + self._deviation * self._rng.standard_normal(action.shape)
            action = leaf.as_actions(noisy.clip(leaf.low, leaf.high))
        if parts.choices and (random := random_override(parts, obs, np.full(len(action), self._noise), self._rng)):
            action = overridden(action, random._replace(where=random.where & ~self._is_continuous))
        return action
