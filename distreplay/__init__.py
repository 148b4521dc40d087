"""Off-policy reinforcement learning on Ray, with exact sharded replay.

Names are imported when first used, so `import distreplay` loads neither Ray nor torch.
"""

from __future__ import annotations

# ruff: noqa: F401
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distreplay.adapters.tensors import to_torch
    from distreplay.agents.base import Agent, SequenceBatch, Transitions, Update, Windows
    from distreplay.checkpoint.load_policy import load_policy
    from distreplay.client.actor import connect
    from distreplay.core.errors import SpoolFull
    from distreplay.replay.batch import Batch, Sequences
    from distreplay.replay.buffer import ReplayBuffer
    from distreplay.replay.episode import Episode
    from distreplay.replay.options import Derived, GoalMix, Hindsight, Masks, Prioritized, RewardClip, SequenceSpec
    from distreplay.replay.writer import Writer
    from distreplay.rewards.labeller import Labeller
    from distreplay.runtime.api import train
    from distreplay.runtime.sharded import ShardedReplay

__version__ = "0.4.0"

_HOMES = {
    "Agent": "agents.base",
    "Batch": "replay.batch",
    "Derived": "replay.options",
    "Episode": "replay.episode",
    "GoalMix": "replay.options",
    "Hindsight": "replay.options",
    "Labeller": "rewards.labeller",
    "Masks": "replay.options",
    "Prioritized": "replay.options",
    "ReplayBuffer": "replay.buffer",
    "RewardClip": "replay.options",
    "SequenceBatch": "agents.base",
    "SequenceSpec": "replay.options",
    "Sequences": "replay.batch",
    "ShardedReplay": "runtime.sharded",
    "SpoolFull": "core.errors",
    "Transitions": "agents.base",
    "Update": "agents.base",
    "Windows": "agents.base",
    "Writer": "replay.writer",
    "connect": "client.actor",
    "load_policy": "checkpoint.load_policy",
    "to_torch": "adapters.tensors",
    "train": "runtime.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'distreplay' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distreplay.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
