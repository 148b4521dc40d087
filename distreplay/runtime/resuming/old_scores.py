"""Resuming a run of 0.3.0 or earlier, whose scores were sums of what its wrappers paid, and of one life each."""

import logging
from contextlib import closing

from distreplay.checkpoint.folder import RunFolder
from distreplay.checks.preflight import Setup
from distreplay.config.schema import Config
from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import copy_aside, exists, read_bytes, replace_file
from distreplay.core.snapshot import Snapshot, Weights
from distreplay.core.weights import META_KEY, pack_weights, read_agent, unpack_safetensors

log = logging.getLogger(__name__)


def with_ale_clipping(config: Config) -> Config:
    """Spell out ALE's default, under which the run's stored rewards were clipped."""
    env = config.env
    if not env.vector or not env.id.rpartition(":")[2].startswith("ALE/"):
        return config
    return config.with_settings(env={"kwargs": {"reward_clipping": True, **env.kwargs}})


def score_best_again(setup: Setup, folder: RunFolder) -> None:
    """Give an old best policy the env's own score, with which later ones can be compared."""
    if not setup.env.may_hide_scores or setup.config.outside_only or not exists(folder.best):
        return
    try:
        arrays, about = read_agent(folder.best)
    except CorruptError:  # `BestPolicy` sets it aside
        return
    file = read_bytes(folder.best)
    stored, metadata = unpack_safetensors(file, META_KEY)
    if "checksum" in metadata:  # which came with these scores
        return
    if setup.env.only:
        raise InputError("The best policy must be scored again on a spare env. Resume once without env.exclusive.")
    from distreplay.collecting.evaluator import Evaluator  # which loads torch, as a driver otherwise does not

    with closing(Evaluator(setup.eval_env, setup.agent, setup.config.eval, setup.seed("evaluator"))) as evaluator:
        evaluator.begin(Snapshot.of(Weights(about["updates"], arrays)))
        score = evaluator.advance()
    assert score
    own = {"eval_return": score.mean_return, "eval_success": score.success, "eval_length": score.mean_length}
    copy_aside(folder.best, file, folder.aside)
    replace_file(folder.best, pack_weights(stored, {**about, "score": about["score"] | own | score.per_agent}))
    log.warning(
        "Scores are now the env's own, beneath its wrappers. The best policy's return is %.6g, where it was %.6g.",
        score.mean_return,
        about["score"]["eval_return"],
    )
