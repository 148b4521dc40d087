"""The actor that runs an exported model. It needs neither torch nor Ray."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from distreplay.core.actions import ActionParts
from distreplay.core.actor import Decision, Override, overridden
from distreplay.core.errors import RunError
from distreplay.core.spaces import Space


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


class OnnxActor:
    """Whether it explores was settled at the export. Only a model that explores can follow an override in its state."""

    def __init__(self, model: bytes, action: Space, seed: int = 0) -> None:
        onnxruntime.set_seed(seed)  # or each new session would draw the same noise
        self._session = open_session(model)
        # The names in the place of usual ones that are empty, or are keys of the observation.
        self._renamed: dict[str, str] = about_model(self._session).get("renamed", {})
        self._leaf = ActionParts(action).leaf
        self._shapes = {given.name: given.shape for given in self._session.get_inputs()}
        self._outputs = [self._name("action")]
        self.state_size = 0
        if self._name("next_memory") in (output.name for output in self._session.get_outputs()):
            self._outputs.append(self._name("next_memory"))
            self.state_size = int(self._shapes[self._name("memory")][1])

    def step(
        self, obs: Mapping[str, np.ndarray], state: np.ndarray, explore: bool, override: Override | None = None
    ) -> Decision:
        if override is not None and override.where.all():
            return Decision(override.action, self._state_after(obs, state, override.action))
        chosen, *next_state = self._run(obs, state, None)
        if not np.isfinite(chosen).all():
            raise RunError("The policy gave a NaN action.")
        action = overridden(chosen, override)
        if next_state and np.array_equal(action, chosen):
            return Decision(action, next_state[0])
        return Decision(action, self._state_after(obs, state, action))

    def _name(self, usual: str) -> str:
        return self._renamed.get(usual, usual)

    def _state_after(self, obs: Mapping[str, np.ndarray], state: np.ndarray, executed: np.ndarray) -> np.ndarray:
        return self._run(obs, state, executed)[1] if self.state_size else state

    def _run(self, obs: Mapping[str, np.ndarray], state: np.ndarray, executed: np.ndarray | None) -> list[np.ndarray]:
        given = {path or self._name(path): rows for path, rows in obs.items()}
        if self.state_size:
            leaf = self._leaf
            given[self._name("memory")] = state
            given[self._name("overrides")] = np.full(len(state), executed is not None)
            if executed is None:
                executed = np.repeat(leaf.low[None], len(state), 0)
            given[self._name("executed")] = executed.astype(leaf.dtype)
        return list(self._session.run(self._outputs, {name: given[name] for name in self._shapes}))
