"""Acting on the run's newest policy, in this process."""

from collections.abc import Mapping

import numpy as np
import onnxruntime

from distreplay.actions import ActionParts
from distreplay.client.protocol import RunDescription
from distreplay.errors import RunError


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    """Load an ONNX model, to run on one thread of the CPU."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class LocalPolicy:
    """One thread may `load` while another acts. `memory` is from before the newest observation."""

    def __init__(self, run: RunDescription, seed: int | None) -> None:
        self.parts, self.epsilon = ActionParts(run.action), 0.0
        self.memory = np.zeros((1, run.memory_size), np.float32)
        self._rng, self._seeds = np.random.default_rng(seed).spawn(2)
        self._loaded: tuple[onnxruntime.InferenceSession, list[str], int | None] | None = None
        self._players: set[int | None] = set()  # the updates of the policies that have acted in this episode
        self._proposal: tuple[np.ndarray, np.ndarray] | None = None  # the model's action, and the memory after it

    @property
    def sole_player(self) -> int | None:
        """The updates of the policy that has acted in this episode. None if several have, or it is not known."""
        return next(iter(self._players)) if len(self._players) == 1 else None

    def load(self, model: bytes, updates: int | None = None) -> None:
        onnxruntime.set_seed(int(self._seeds.integers(2**31)))  # or each new session would draw the same noise
        session = open_session(model)
        self._loaded = session, [given.name for given in session.get_inputs()], updates

    def reset(self) -> None:
        self.memory, self._proposal = np.zeros_like(self.memory), None
        self._players.clear()

    def act(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return a joined action, with the agent's own noise, or uniform at the rate `epsilon`."""
        parts, rows = self.parts, {path: x[None] for path, x in obs.items()}
        parts.require_a_choice(rows)
        action, *memory = self._run(rows, None)
        if not np.isfinite(action).all():
            raise RunError("The policy gave a NaN action.")
        self._proposal = (action, memory[0]) if memory else None
        if self.epsilon:  # branches explore apart, as a worker's do
            random = self._rng.random(() if parts.continuous else action.shape) < self.epsilon
            if random.any():
                action = np.where(random, parts.random(1, self._rng, parts.legal(rows)), action)
        return np.array(action[0])

    def took(self, obs: Mapping[str, np.ndarray], action: np.ndarray) -> None:
        """Move the memory past an observation and the joined action that was executed."""
        if self.memory.size:
            proposal, self._proposal, executed = self._proposal, None, np.array([action], self.parts.leaf.dtype)
            if proposal and np.array_equal(proposal[0], executed):
                self.memory = proposal[1]
            else:
                self.memory = self._run({path: x[None] for path, x in obs.items()}, executed)[1]

    def _run(self, obs: Mapping[str, np.ndarray], executed: np.ndarray | None) -> list[np.ndarray]:
        assert self._loaded
        (session, names, updates), given, leaf = self._loaded, dict(obs), self.parts.leaf
        self._players.add(updates)
        if self.memory.size:
            given["memory"], given["overrides"] = self.memory, np.array([executed is not None])
            given["executed"] = leaf.low.astype(leaf.dtype)[None] if executed is None else executed
        return session.run(None, {name: given[name] for name in names})
