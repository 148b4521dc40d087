"""Acting on the run's newest policy, in this process."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from distreplay.acting.exploration import random_override
from distreplay.acting.onnx_actor import OnnxActor
from distreplay.client.allowance import Exploration
from distreplay.client.protocol import RunDescription
from distreplay.client.stamp import UNKNOWN, StampedPolicy
from distreplay.core.actions import ActionParts
from distreplay.core.actor import MEMORY_FIELD, Decision, Override


@dataclass(frozen=True)
class _Loaded:
    stamped: StampedPolicy
    actor: OnnxActor


class LocalPolicy:
    """One thread may `load` while another acts. `memory` is from before the newest observation."""

    def __init__(self, run: RunDescription, rng: np.random.Generator) -> None:
        self.parts = ActionParts(run.action)
        self.exploration = Exploration()
        self.memory = np.zeros((1, run.memory_size), np.float32)
        self._rng, self._seeds = rng.spawn(2)
        self._loaded: _Loaded | None = None
        self._proposal: Decision | None = None  # for the newest observation
        self._players: set[tuple[int, int]] = set()  # the id and updates of each policy that acted in this episode
        self._actions_before = 0  # this episode

    @property
    def stamped(self) -> StampedPolicy | None:
        loaded = self._loaded
        return loaded.stamped if loaded else None

    @property
    def sole_player(self) -> tuple[int, int] | None:
        """The id and the updates of the policy that has played this episode, unless several have, or a warm-up."""
        if len(self._players) != 1 or self.exploration.last_warm_up >= self._actions_before:
            return None
        (player,) = self._players
        return None if player[0] == UNKNOWN else player

    def extra(self) -> dict[str, np.ndarray]:
        """What is recorded with the newest observation's step: the memory before it, and any sole player."""
        extra = {MEMORY_FIELD: self.memory} if self.memory.size else {}
        if player := self.sole_player:
            extra["policy_id"], extra["policy_updates"] = np.array(player)[:, None]
        return extra

    def load(self, policy: StampedPolicy) -> None:
        actor = OnnxActor(policy.model, self.parts.space, seed=int(self._seeds.integers(2**31)))
        self._loaded = _Loaded(policy, actor)

    def reset(self) -> None:
        self.memory = np.zeros_like(self.memory)
        self._proposal = None
        self._players.clear()
        self._actions_before = self.exploration.actions

    def act(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return a joined action with the agent's own noise, or a uniform one as often as the run allows."""
        parts = self.parts
        loaded = self._loaded
        assert loaded
        rows = {path: x[None] for path, x in obs.items()}
        parts.require_a_choice(rows)
        self._players.add((loaded.stamped.id, loaded.stamped.updates))
        rate = self.exploration.next_rate()
        override = random_override(parts, rows, np.array([rate]), self._rng) if rate else None
        self._proposal = loaded.actor.step(rows, self.memory, True, override)
        return np.array(self._proposal.action[0])

    def took(self, obs: Mapping[str, np.ndarray], action: np.ndarray) -> None:
        """Move the memory past an observation and the joined action that was executed."""
        decision, self._proposal = self._proposal, None
        executed = np.array([action], self.parts.leaf.dtype)
        if decision is None or not np.array_equal(decision.action, executed):
            assert self._loaded
            rows = {path: x[None] for path, x in obs.items()}
            decision = self._loaded.actor.step(rows, self.memory, True, Override(executed, np.array(True)))
        self.memory = decision.state
