"""What `distreplay check` says of the settings that would make a run faster."""

from collections.abc import Iterator
from dataclasses import replace

from distreplay.checks.preflight import Setup
from distreplay.core.machine import format_bytes

LARGE_BATCH_BYTES = 1_000_000  # moving that much to the learner takes about as long as an update on a GPU
MANY_ENVS = 256  # of one worker


def beside_advice(setup: Setup) -> Iterator[str]:
    """Yield a line for each of `replay.on_learner` and `workers.on_learner` that is off, and would pay."""
    config = setup.config
    if config.runtime.mode == "serial" and config.learner.device == "cpu":  # nothing travels
        return
    spec = setup.replay.spec
    length = spec.sequence_steps if spec.sequences else 0
    batch_bytes = config.learner.batch_size * setup.replay.layout.drawn_bytes(length, decode=False)
    if not config.replay.on_learner and batch_bytes >= LARGE_BATCH_BYTES:
        on_gpu = replace(setup.replay, shards=config.learner.count, device="cuda").device_bytes
        yield (
            f"Speed: each update needs {format_bytes(batch_bytes)} from the replay. Where it takes a few milliseconds, "
            f"as on a GPU, replay.on_learner=true would pay. A learner's GPU would hold {format_bytes(on_gpu)}."
        )
    envs = config.workers.envs * setup.env.team_size
    if config.workers.count and not config.workers.on_learner and envs >= MANY_ENVS:
        yield (
            f"Speed: a worker steps {envs:,} envs at once. Where that is quick, as with a simulator on a GPU, "
            "workers.on_learner=true would pay, with replay.on_learner=true."
        )
