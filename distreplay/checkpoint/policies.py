"""Reading the weights of a run's best or last policy."""

import logging
from typing import Any

import numpy as np

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoints
from distreplay.errors import CorruptError, InputError
from distreplay.weights import read_weights

log = logging.getLogger(__name__)


def read_policy(folder: RunFolder, which: str, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and their metadata. With no sound best policy, they are the last checkpoint's."""
    if which == "best" and folder.best.exists():
        try:
            return read_weights(folder.best)
        except CorruptError as error:
            log.warning("%s Using the last checkpoint.", error)
    if (checkpoint := Checkpoints(folder.checkpoints).newest(with_replay=False)) is None:
        raise InputError(f"{name} has no checkpoint yet.")
    return read_weights(checkpoint.learner_file())
