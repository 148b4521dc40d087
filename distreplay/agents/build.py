"""Building the agent that some settings describe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from distreplay.agents.base import Agent
from distreplay.agents.dqn import DQN
from distreplay.agents.drq import DrQ
from distreplay.agents.ksl import KSL
from distreplay.agents.sac import SAC
from distreplay.agents.settings import AgentSettings
from distreplay.agents.td3 import TD3
from distreplay.spaces import Space

AGENTS: dict[str, Callable[[Any, Space, Space], Agent]] = {
    "dqn": DQN,
    "sac": SAC,
    "td3": TD3,
    "drq": DrQ,
    "ksl": KSL,
}


def build_agent(
    settings: AgentSettings, obs: Space, action: Space, device: torch.device | str = "cpu"
) -> Agent:
    """A new agent, its weights drawn from torch's global CPU generator. InputError if it does not fit."""
    settings.check(obs, action, try_kornia=False)
    return AGENTS[settings.name](settings, obs, action).to(device)
