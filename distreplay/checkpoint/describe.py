"""What a checkpoint or a saved replay holds, as JSON data. Only manifests and headers are read."""

from pathlib import Path
from typing import Any

from distreplay.checkpoint.store import MANIFEST, Checkpoint, Checkpoints
from distreplay.core.errors import InputError
from distreplay.core.machine import format_bytes
from distreplay.core.weights import read_weights
from distreplay.replay.io import saving
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.journal.folder import files_of


def describe(path: Path, verify: bool = False) -> dict[str, Any]:
    """Describe a run's folder, a checkpoint or a saved replay. `verify` also checks the stored steps' checksums."""
    if (path / MANIFEST).exists():
        return _checkpoint(Checkpoint(path), verify)
    if (path / saving.MANIFEST).exists():
        return _replay(saved := SavedReplay(path), verify, saved.has_journal)
    if newest := Checkpoints(path / "checkpoints").newest(with_replay=False):
        return _checkpoint(newest, verify, follow=not newest.diverged)
    raise InputError(f"{path} is not a saved replay, a checkpoint, or a run that has one.")


def _checkpoint(checkpoint: Checkpoint, verify: bool, follow: bool = False) -> dict[str, Any]:
    counters, (arrays, about) = checkpoint.manifest["ledger"], read_weights(checkpoint.learner_file())
    return {
        "checkpoint": checkpoint.folder.name,
        "format_version": checkpoint.manifest["version"],
        "env": checkpoint.manifest["identity"]["env.id"],
        "agent": about["agent"]["name"],
        "weights": sum(array.size for name, array in arrays.items() if not name.startswith("learner.")),
        **{name: counters[name] for name in ("env_steps", "updates", "episodes", "restarts", "finished", "last_score")},
        "replay": _replay(checkpoint.replay, verify, follow),
    }


def _replay(saved: SavedReplay, verify: bool, follow: bool) -> dict[str, Any]:
    """With `follow`, the steps that the journal has had since the manifest count too."""
    if verify:
        saved.verify(follow)
    elif follow:
        saved.follow_journal()
    else:
        saved.without_journal()
    spec, shards = saved.spec, saved.stores[: saved.shards]
    demonstrations = sum(entry["size"] for entry in saved.stores[saved.shards :])
    if spec.demo_share:
        demonstrations += sum(entry["interventions"] for entry in shards)
    return {
        "format_version": saved.manifest["version"],
        "steps": sum(entry["size"] for entry in saved.stores),
        "steps_by_shard": [entry["size"] for entry in shards],
        "demonstrations": demonstrations,
        "interventions": saved.interventions,
        "set_aside": sum(entry["set_aside"] for entry in saved.stores),
        "evicted": sum(entry["evicted"] for entry in shards),
        "capacity": saved.capacity,
        "on_disk": format_bytes(sum(file["bytes"] for file in files_of(saved.stores))),
        "observation": str(spec.stored),
        "action": str(spec.action),
        "extra": [*spec.extra, *(f"info/{name}" for name in spec.info)],
        "priorities": {name: vars(options) for name, options in spec.priorities.items()},
        "hindsight": bool(saved.manifest["hindsight"]),
        "n_step": spec.n_step,
        "gamma": spec.gamma,
    }
