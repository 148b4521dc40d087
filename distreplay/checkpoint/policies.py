"""Reading the weights of a run's best or last policy."""

import contextlib
import logging
from typing import Any

import numpy as np

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoints
from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import exists
from distreplay.core.intervals import Estimate
from distreplay.core.weights import read_agent, read_weights

log = logging.getLogger(__name__)


def read_policy(folder: RunFolder, which: str, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and their metadata. The best policy of a run that was never evaluated is its only one."""
    if which == "best" and exists(folder.best):
        try:
            return read_agent(folder.best)
        except CorruptError as error:
            raise _no_best(folder, name, str(error)) from None
    checkpoint = Checkpoints(folder.checkpoints).newest(with_replay=False)
    if which == "best" and (exists(folder.spare_best) or (checkpoint and checkpoint.manifest["ledger"]["evaluations"])):
        raise _no_best(folder, name, f"Its {folder.best.name} is missing.")
    if checkpoint is None:
        raise InputError(f"{name} has no checkpoint yet.")
    if which == "best":
        log.warning("%s has had no evaluation, so its best policy is its last.", name)
    return read_agent(checkpoint.learner_file())


def read_test(folder: RunFolder) -> Estimate | None:
    """Return the best policy's scores on fresh episodes, if it has had a test."""
    for path in filter(exists, (folder.best, folder.spare_best)):
        with contextlib.suppress(CorruptError):
            return read_weights(path)[1].get("test")
    return None


def _no_best(folder: RunFolder, name: str, cause: str) -> CorruptError:
    advice = "For the newest policy, pass `--which last`, or `which='last'` in Python."
    if exists(folder.spare_best):
        advice = f"`distreplay resume` restores it from {folder.spare_best.relative_to(folder.path)}. {advice}"
    return CorruptError(f"The best policy of {name} cannot be used. {cause} {advice}")
