"""A dataset's episodes as a run's demonstrations."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from distreplay.checkpoint.store import Checkpoint
from distreplay.config.schema import Config
from distreplay.config.sections import DemoSettings
from distreplay.datasets import read_dataset
from distreplay.errors import InputError
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.plan import BufferPlan


def lacks_demos(config: Config, last: Checkpoint | None) -> bool:
    """Return whether there are demonstrations still to be read."""
    return config.demos is not None and not (last and last.manifest["demos"])


def check_demos(demos: DemoSettings, plan: BufferPlan, saved: SavedReplay | None = None) -> None:
    """Refuse demonstrations that cannot be stored, or that would evict each other or a step that was `saved`."""
    held = [0] * plan.shards
    for rows in _packed(demos, ReplayBuffer.attach(plan, ShardClient([], plan.shards))):
        held[held.index(min(held))] += len(rows)
    if not sum(held):
        raise InputError(f"demos.path: {demos.path} holds no episodes.")
    taken = [entry["head"] - entry["tail"] for entry in saved.stores[: saved.shards]] if saved else [0]
    fullest = max(held) + max(*taken, -(-sum(taken) // plan.shards))
    if not demos.share and fullest > plan.shard_capacity:
        raise InputError(
            f"demos.path: {demos.path} holds {sum(held):,} observations, and replay.capacity={plan.capacity:,} "
            f"would drop some. Raise it to {fullest * plan.shards:,}."
        )


def add_demos(demos: DemoSettings, replay: ReplayBuffer) -> None:
    held = [0] * replay.plan.shards
    for rows in _packed(demos, replay):
        replay.client.turn = held.index(min(held))
        held[replay.client.turn] += len(rows)
        replay.add_rows([rows], demo=demos.share > 0)
    replay.client.settle(everything=True)


def _packed(demos: DemoSettings, replay: ReplayBuffer) -> Iterator[np.ndarray]:
    dataset, spec = read_dataset(demos.path), replay.spec
    dropped = set(spec.obs.leaves) - set(spec.stored.leaves)
    for what, theirs, ours in (
        ("observations", dataset.obs.without(dropped), spec.stored),
        ("actions", dataset.action, spec.action),
    ):
        if not theirs.matches(ours):
            raise InputError(f"demos.path: the {what} of {demos.path} are {theirs}, but the env's are {ours}.")
    for number, episode in enumerate(dataset):
        # An episode whose start was evicted: its first steps can only be context for stacks and past actions.
        before = spec.history if episode.start else 0
        if before and (before >= len(episode) or spec.needs_whole(replay.hindsight)):
            continue
        start = episode.start if before else 0
        try:
            yield replay.encode(
                replace(episode, id=number, extra={}, start=start, before=before, continues=False),
                demos.share > 0,
            )
        except InputError as error:
            raise InputError(f"demos.path: episode {number} of {demos.path}: {error}") from None
