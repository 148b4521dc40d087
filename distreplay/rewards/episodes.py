"""Giving a run's learned reward to the episodes of a dataset or an outside actor. Loads no torch."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from distreplay.core.errors import InputError
from distreplay.replay.episode import Episode
from distreplay.rewards.plan import ENV_REWARD, FRAME, SUBGOAL, RewardPlan

Embed = Callable[[np.ndarray], np.ndarray]  # from N frames to (N, D), as `labeller.embedder` gives it


def label_episode(episode: Episode, plan: RewardPlan, embed: Embed) -> Episode:
    """Return the episode or piece with the rewards that a worker's steps would get, and its own as `env_reward`.

    Its frames are the observation's `plan.image`, or else its `own_frames`. Under the subgoal reward it must begin
    at its episode's start, and its observations gain the subgoal.
    """
    obs = episode.obs
    if plan.settings.kind == "subgoal" and not isinstance(obs, Mapping):
        obs = {"obs": obs}
    frames = plan.image.in_episode(obs)[1:] if plan.image else own_frames(episode)
    if frames is None:
        raise InputError(f"the learned reward needs the frame after each action in extra[{FRAME!r}], which it lacks.")
    if len(frames) != len(episode):
        raise InputError(f"it has {len(episode)} steps, and {len(frames)} frames for the learned reward.")
    embeddings = embed(frames)
    if plan.settings.kind == "subgoal":
        reward, subgoals = plan.follow_subgoals(embeddings)
        obs = {**obs, SUBGOAL: subgoals}
    else:
        reward = plan.rewards(embeddings)
    extra = {name: values for name, values in episode.extra.items() if name != FRAME}
    extra.setdefault(ENV_REWARD, episode.reward)  # the steps of a run with a learned reward have it already
    return replace(episode, obs=obs, reward=reward, extra=extra)


def own_frames(episode: Episode) -> np.ndarray | None:
    """The frame after each action, if the episode has those as an extra field or in its info."""
    frames = episode.extra.get(FRAME, episode.info.get(FRAME))
    return frames if frames is not None and np.ndim(frames) >= 3 else None
