"""Reading an agent's weights from a run of format 2, which is that of release 0.3.0."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# Beside its own network, its DQN trained one that guessed action masks. Neither read the other's weights.
_MASK_GUESSER = ("mask_model.", "learner.adam.mask.")


def without_mask_guesser(arrays: dict[str, np.ndarray], about: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the arrays of a policy or a checkpoint, less that network and its optimiser."""
    if about.get("agent", {}).get("name") != "dqn":
        return arrays
    return {name: array for name, array in arrays.items() if not name.startswith(_MASK_GUESSER)}
