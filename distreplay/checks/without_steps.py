"""What trial steps would show, for a run that takes none: it has no workers, or its env is exclusive."""

from typing import Any

import numpy as np

from distreplay.checkpoint.folder import RunFolder
from distreplay.checks.trial_steps import compressed_bytes
from distreplay.config.schema import Config
from distreplay.config.sections import InfoEntry
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.datasets.demos import Demonstrations
from distreplay.replay.plan import BufferPlan


def info_columns(config: Config, resumed: RunFolder | None) -> dict[str, Any]:
    """The shape and dtype of each entry of `replay.info`: as stored already, declared, or in the demonstrations."""
    last = resumed.open_checkpoints().newest() if resumed else None
    stored = last.replay.spec.info if last else {}
    declared = config.ingest.info if config.ingest else {}
    columns: dict[str, Any] = {}
    for name in config.replay.info:
        if name in declared:
            columns[name] = declared[name].shape, np.dtype(declared[name].dtype)
        elif name in stored:
            columns[name] = stored[name]
        elif config.demos:
            columns[name] = _demonstrated_column(config, name)
        else:
            columns[name] = InfoEntry.shape, np.dtype(InfoEntry.dtype)
    return columns


def frame_bytes(config: Config, plan: BufferPlan) -> float | None:
    """What one observation's frames take. Those yet to come count whole, as a camera's barely compress.

    None: they are those of demonstrations that are gone, mapped or do not fit, which other checks deal with.
    """
    if not config.offline:
        return plan.layout.frame_bytes
    assert config.demos
    try:
        demos = Demonstrations(config.demos)
    except InputError:
        return None
    dataset = demos.dataset
    framed = {path: leaf for path, leaf in plan.spec.stored.leaves.items() if f"obs/{path}" in plan.layout.frames}
    for path, leaf in framed.items():
        theirs = dataset.obs.leaves.get(path)
        if config.demos.map or theirs is None or (theirs.shape, theirs.dtype) != (leaf.shape, leaf.dtype):
            return None
    episodes = ((dataset.obs.flatten(episode.obs), len(episode)) for episode in demos)
    observations = ({path: flat[path][t] for path in framed} for flat, steps in episodes for t in range(steps + 1))
    return compressed_bytes(plan, observations)


def example_of(obs: Space) -> dict[str, Any]:
    """An observation to try an agent on, by path."""
    space = obs.to_gymnasium()
    space.seed(0)
    return obs.flatten(space.sample())


def _demonstrated_column(config: Config, name: str) -> tuple[tuple[int, ...], np.dtype]:
    assert config.demos
    episode = next(iter(Demonstrations(config.demos)), None)
    given = episode.info if episode else {}
    if name not in given:
        raise InputError(f"replay.info asks for {name!r}, but the info of {config.demos.path} has {list(given)}.")
    values = np.asarray(given[name])
    if values.dtype.kind not in "biuf":
        raise InputError(f"replay.info asks for {name!r}, which holds {values.dtype}. Only numbers can be stored.")
    # Whole numbers in the first episode may well be 0.5 in the next.
    return values.shape[1:], np.dtype(np.float64) if values.dtype.kind in "iu" and values.ndim == 1 else values.dtype
