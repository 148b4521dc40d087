"""Acting on the run's newest policy, in this process."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime

from distreplay.actions import ActionParts
from distreplay.client.allowance import Exploration
from distreplay.client.protocol import RunDescription
from distreplay.client.stamp import UNKNOWN, StampedPolicy
from distreplay.errors import RunError


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    """Load an ONNX model, to run on one thread of the CPU."""
    onnxruntime.disable_telemetry_events()  # the program may have imported it before the variable was set
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def about_model(session: onnxruntime.InferenceSession) -> Any:
    """What the export wrote into the model's metadata."""
    return json.loads(session.get_modelmeta().custom_metadata_map["distreplay"])


@dataclass(frozen=True)
class _Loaded:
    stamped: StampedPolicy
    session: onnxruntime.InferenceSession
    inputs: list[str]
    renamed: dict[str, str]  # the model's names for inputs whose usual one is empty, or is a key of the observation


class LocalPolicy:
    """One thread may `load` while another acts. `memory` is from before the newest observation."""

    def __init__(self, run: RunDescription, rng: np.random.Generator) -> None:
        self.parts = ActionParts(run.action)
        self.exploration = Exploration()
        self.memory = np.zeros((1, run.memory_size), np.float32)
        self._rng, self._seeds = rng.spawn(2)
        self._loaded: _Loaded | None = None
        self._proposal: tuple[np.ndarray, np.ndarray] | None = None  # the model's action, and the memory after it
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

    def load(self, policy: StampedPolicy) -> None:
        onnxruntime.set_seed(int(self._seeds.integers(2**31)))  # or each new session would draw the same noise
        session = open_session(policy.model)
        inputs = [given.name for given in session.get_inputs()]
        self._loaded = _Loaded(policy, session, inputs, about_model(session).get("renamed", {}))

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
        action, *memory = self._run(loaded, rows, None)
        if not np.isfinite(action).all():
            raise RunError("The policy gave a NaN action.")
        self._proposal = (action, memory[0]) if memory else None
        self._players.add((loaded.stamped.id, loaded.stamped.updates))
        if rate := self.exploration.next_rate():  # branches explore apart, as a worker's do
            random = self._rng.random(() if parts.continuous else action.shape) < rate
            if random.any():
                action = np.where(random, parts.random(1, self._rng, parts.legal(rows)), action)
        return np.array(action[0])

    def took(self, obs: Mapping[str, np.ndarray], action: np.ndarray) -> None:
        """Move a recurrent agent's memory past an observation and the joined action that was executed."""
        proposal, self._proposal = self._proposal, None
        executed = np.array([action], self.parts.leaf.dtype)
        if proposal and np.array_equal(proposal[0], executed):
            self.memory = proposal[1]
        else:
            assert self._loaded
            self.memory = self._run(self._loaded, {path: x[None] for path, x in obs.items()}, executed)[1]

    def _run(self, loaded: _Loaded, obs: Mapping[str, np.ndarray], executed: np.ndarray | None) -> list[np.ndarray]:
        given = {path or loaded.renamed.get(path, path): rows for path, rows in obs.items()}
        if self.memory.size:
            leaf = self.parts.leaf
            own = {
                "memory": self.memory,
                "overrides": np.array([executed is not None]),
                "executed": leaf.low.astype(leaf.dtype)[None] if executed is None else executed,
            }
            given |= {loaded.renamed.get(name, name): value for name, value in own.items()}
        return list(loaded.session.run(None, {name: given[name] for name in loaded.inputs}))
