"""Giving steps a learned reward in place of the env's."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distreplay.core.errors import InputError
from distreplay.rewards.encoder import Embedder, frozen_encoder, network
from distreplay.rewards.model import RewardModel, read_model
from distreplay.rewards.plan import ENV_REWARD, FRAME, SUBGOAL, RewardPlan
from distreplay.rewards.settings import RewardSettings


class Labeller:
    """`labeller(episode)` takes an episode with `extra["frame"]`, the frame after each action.

    It returns one with the learned reward, the env's own as `extra["env_reward"]`, and no frames. Under the
    subgoal reward, `extra["subgoal"]` is the embedding that each step was aiming for.
    """

    def __init__(self, settings: RewardSettings, model: RewardModel) -> None:
        self.settings = settings
        self.model = model
        self._plan = RewardPlan(settings, model)
        size = settings.size or model.size
        if (model.objective == "frozen") != (settings.encoder is not None):
            fitted = "a frozen encoder: name it again in" if settings.encoder is None else "its own encoder: remove"
            raise InputError(f"{settings.path} was fitted with {fitted} reward.encoder.")
        if model.objective != "frozen" and (model.objective == "classifier") != (settings.kind == "classifier"):
            raise InputError(
                f"reward.kind is {settings.kind}, but {settings.path} was fitted with --objective {model.objective}. "
                "Only the classifier reward takes a classifier."
            )
        if settings.encoder is None and size != model.size:
            raise InputError(f"reward.size is {list(size)}, but {settings.path} was trained at {list(model.size)}.")
        with torch.random.fork_rng(devices=[]):
            encoder = frozen_encoder(settings.encoder, settings.encoder_args) if settings.encoder else _saved_net(model)
        self.embed = Embedder(encoder, size, settings.frames_per_pass, settings.device)
        width = self.embed(np.zeros((1, *size, 3), np.uint8)).shape[1]
        if width != len(model.goal):
            raise InputError(
                f"The encoder {settings.encoder} gives {width} numbers a frame, but the goal in {settings.path} has "
                f"{len(model.goal)}. Use the encoder and arguments that it was fitted with."
            )
        if settings.kind == "classifier" and width != 1:
            raise InputError(f"The classifier reward needs 1 logit a frame, but {settings.encoder} gives {width}.")

    @classmethod
    def load(cls, path: str | os.PathLike[str], **settings: Any) -> Labeller:
        """Load a fitted reward from its file. `settings` are those of a config's `reward` section."""
        return cls(RewardSettings(path=Path(path), **settings), read_model(Path(path)))

    @property
    def extra(self) -> dict[str, Any]:
        """The fields that labelled episodes have, for a buffer's `extra=`."""
        subgoal = {SUBGOAL: (self.model.goal.shape, np.float32)} if self.settings.kind == "subgoal" else {}
        return {ENV_REWARD: np.float32, **subgoal}

    def __call__(self, episode: Any) -> Any:
        return self.label([episode])[0]

    def label(self, episodes: Sequence[Any]) -> list[Any]:
        """Label several episodes at once, so that the encoder's batches stay full across episode ends."""
        for episode in episodes:
            if (found := len(episode.extra.get(FRAME, ()))) != len(episode):
                raise InputError(f"An episode of {len(episode)} steps needs as many in extra['frame'], not {found}.")
            if self.settings.kind == "subgoal" and episode.start:
                raise InputError("Subgoals advance from an episode's start. Make the buffer with whole_episodes=True.")
        if not episodes:
            return []
        embeddings = self.embed([np.asarray(frame) for episode in episodes for frame in episode.extra[FRAME]])
        parts = np.split(embeddings, np.cumsum([len(episode) for episode in episodes])[:-1])
        return [relabelled(episode, *self._rewards(part)) for episode, part in zip(episodes, parts, strict=True)]

    def rewards(self, frames: np.ndarray) -> np.ndarray:
        """Compute the goal or classifier rewards of frames, which may come from any episodes."""
        return self._plan.rewards(self.embed(frames))

    def _rewards(self, embeddings: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if self.settings.kind != "subgoal":
            return self._plan.rewards(embeddings), {}
        rewards, subgoals = self._plan.follow_subgoals(embeddings)
        return rewards, {SUBGOAL: subgoals[:-1]}


def embedder(plan: RewardPlan) -> Embedder:
    """Build the plan's encoder on the CPU. `reward.device` is for the labelling actors."""
    return Labeller(replace(plan.settings, device="cpu"), plan.model).embed


def relabelled(episode: Any, rewards: np.ndarray, more: dict[str, np.ndarray]) -> Any:
    extra = {name: values for name, values in episode.extra.items() if name != FRAME}
    return replace(episode, reward=rewards, extra={**extra, ENV_REWARD: episode.reward, **more})


def _saved_net(model: RewardModel) -> torch.nn.Module:
    net = network(model.size, len(model.goal))
    net.load_state_dict({name: torch.tensor(array) for name, array in model.weights.items()})
    return net
