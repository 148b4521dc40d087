"""A dataset's episodes as a run's demonstrations."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from distreplay.checkpoint.store import Checkpoint
from distreplay.checks.demos.task_fit import TaskFit
from distreplay.checks.preflight import Setup
from distreplay.config.schema import Config
from distreplay.config.sections import DemoSettings
from distreplay.core.errors import InputError
from distreplay.datasets.demos import Demonstrations
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.limits import StepLimits
from distreplay.replay.plan import BufferPlan
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.block import Block
from distreplay.rewards.episodes import Embed, label_episode
from distreplay.rewards.plan import ENV_REWARD, SUBGOAL, RewardPlan
from distreplay.runtime.demo_masks import with_checked_masks

log = logging.getLogger(__name__)


def lacks_demos(config: Config, last: Checkpoint | None) -> bool:
    """Return whether there are demonstrations still to be read."""
    return config.demos is not None and not (last and last.manifest["demos"])


def check_demos(demos: DemoSettings, plan: BufferPlan, setup: Setup, saved: SavedReplay | None = None) -> BufferPlan:
    """Refuse demonstrations that do not fit the task, or that would evict each other or a step that was `saved`.

    Returns the plan with the memory that they take.
    """
    held = [0] * plan.shards
    frame_bytes = 0
    replay = ReplayBuffer.attach(plan, ShardRouter([], plan.shards))
    for rows in _packed(demos, replay, setup, partial(_without_encoder, setup.reward)):
        held[held.index(min(held))] += len(rows)
        if demos.share:
            frame_bytes += len(plan.layout.pack(Block(rows, {})).frames)
    if not sum(held):
        raise InputError(f"demos.path: {demos.path} holds no episodes.")
    taken = [entry["head"] - entry["tail"] for entry in saved.stores[: saved.shards]] if saved else [0]
    fullest = max(held) + max(*taken, -(-sum(taken) // plan.shards))
    if not demos.share and fullest > plan.shard_capacity:
        raise InputError(
            f"demos.path: {demos.path} holds {sum(held):,} observations, and replay.capacity={plan.capacity:,} "
            f"would drop some. Raise it to {fullest * plan.shards:,}."
        )
    return plan.with_demos(sum(held), frame_bytes) if demos.share else plan


def add_demos(demos: DemoSettings, replay: ReplayBuffer, setup: Setup | None = None) -> None:
    """Store the demonstrations. With a run's `setup`, they get its masks and its rewards."""
    embed = None
    if setup and setup.reward:
        from distreplay.rewards.labeller import embedder

        embed = embedder(setup.reward)
    held = [0] * replay.plan.shards
    for rows in _packed(demos, replay, setup, embed, tell=True):
        replay.router.turn = held.index(min(held))
        held[replay.router.turn] += len(rows)
        replay.add_rows([rows], demo=demos.share > 0)
    replay.router.settle(everything=True)


def _packed(
    settings: DemoSettings, replay: ReplayBuffer, setup: Setup | None, embed: Embed | None, tell: bool = False
) -> Iterator[np.ndarray]:
    """Check, label and pack each episode. With `tell`, say how many steps cannot be drawn."""
    demos = Demonstrations(settings)
    spec = replay.spec
    action_mask = setup.agent.action.action_mask if setup else None
    reward = setup.reward if setup else None
    has_subgoals = reward is not None and reward.settings.kind == "subgoal"
    replaced = [SUBGOAL] * has_subgoals
    added = list(replaced)
    if action_mask and action_mask.from_info and action_mask.key not in demos.dataset.obs.leaves:
        added.append(action_mask.key)
    fit = TaskFit(demos, spec, setup, added, replaced)
    limits = StepLimits(spec)
    only_context = 0
    for index, (number, episode) in enumerate(fit):
        # An episode whose start was evicted: its first steps can only be context for stacks and past actions.
        before = spec.history if episode.start else 0
        if has_subgoals and episode.start:  # and nothing tells which subgoal it had reached
            before = len(episode)
        only_context += min(before, len(episode))
        if before and before >= len(episode):
            continue
        try:
            if action_mask:
                episode = with_checked_masks(episode, fit.spaces, action_mask)
            extra = {}
            if reward and embed:
                episode = label_episode(episode, reward, embed)
                extra[ENV_REWARD] = episode.extra[ENV_REWARD]
            if spec.sequences and (state := spec.sequences.state):  # no memory of this agent's goes with them
                extra[state] = np.zeros((len(episode), *spec.extra[state][0]), np.float32)
            start = episode.start if before else 0
            episode = replace(episode, id=index, extra=extra, start=start, before=before, continues=False)
            rows = replay.encode(episode, settings.share > 0, alone=True)
            limits.check(episode)
        except InputError as error:
            raise demos.refusal(number, error) from None
        yield rows
    if only_context and tell:
        log.warning(
            "%s steps of %s are not trained on: their stacks, burn-in or subgoals need earlier steps that it lacks.",
            f"{only_context:,}",
            settings.path,
        )


def _without_encoder(reward: RewardPlan | None, frames: np.ndarray) -> np.ndarray:
    """Check frames and put them all at the goal. A check of demonstrations keeps no reward, so it runs no encoder."""
    from distreplay.rewards.videos import resized

    assert reward
    resized(np.asarray(frames[0]), reward.model.size)
    return np.tile(reward.model.goal, (len(frames), 1))
