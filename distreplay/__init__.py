"""Off-policy reinforcement learning on Ray, with exact sharded replay.

Names are imported when first used, so `import distreplay` loads neither Ray nor torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distreplay.policy import load_policy
    from distreplay.replay.batch import Batch, Sequences
    from distreplay.replay.buffer import ReplayBuffer
    from distreplay.replay.episode import Episode
    from distreplay.replay.options import Derived, GoalMix, Hindsight, Masks, Prioritized, RewardClip
    from distreplay.replay.writer import Writer
    from distreplay.rewards.labeller import Labeller
    from distreplay.runtime.sharded import ShardedReplay

__all__ = [
    "Batch",
    "Derived",
    "Episode",
    "GoalMix",
    "Hindsight",
    "Labeller",
    "Masks",
    "Prioritized",
    "ReplayBuffer",
    "RewardClip",
    "Sequences",
    "ShardedReplay",
    "Writer",
    "load_policy",
]

_HOMES = {
    "Batch": "replay.batch",
    "Episode": "replay.episode",
    "Labeller": "rewards.labeller",
    "ReplayBuffer": "replay.buffer",
    "Sequences": "replay.batch",
    "ShardedReplay": "runtime.sharded",
    "Writer": "replay.writer",
    "load_policy": "policy",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'distreplay' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distreplay.{_HOMES.get(name, 'replay.options')}"), name)


def __dir__() -> list[str]:
    return __all__
