"""Building the agent that some settings describe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from distreplay.agents.algorithms.dqn import DQN
from distreplay.agents.algorithms.drq import DrQ
from distreplay.agents.algorithms.guided_sac import GuidedSAC
from distreplay.agents.algorithms.ksl import KSL
from distreplay.agents.algorithms.sac import SAC
from distreplay.agents.algorithms.sunrise import Sunrise
from distreplay.agents.algorithms.td3 import TD3
from distreplay.agents.base import Agent
from distreplay.agents.prior.file import Prior
from distreplay.agents.settings import AgentSettings, OwnAgentSettings, SACSettings
from distreplay.errors import InputError
from distreplay.imports import call_path, shape_of
from distreplay.spaces import Space

AGENTS: dict[str, Callable[[Any, Space, Space], Agent]] = {
    "dqn": DQN,
    "sac": SAC,
    "td3": TD3,
    "sunrise": Sunrise,
    "drq": DrQ,
    "ksl": KSL,
}


def build_agent(
    settings: AgentSettings,
    obs: Space,
    action: Space,
    device: torch.device | str = "cpu",
    prior: Prior | None = None,
) -> Agent:
    """A new agent, its weights drawn from torch's global CPU generator. InputError if it does not fit.

    `prior` is what `settings.prior.path` holds. Without it such an agent can load weights and be evaluated,
    but can neither explore nor learn.
    """
    settings.check(obs, action, try_kornia=False)
    if prior is not None and not (isinstance(settings, SACSettings) and settings.prior):
        raise InputError("An action prior was given to an agent that would not use it. Use sac with agent.prior.")
    if isinstance(settings, OwnAgentSettings):
        agent = call_path(
            settings.name, "agent.name", {"settings": settings, "obs": obs, "action": action}, settings.args
        )
        if not isinstance(agent, Agent):
            raise InputError(
                f"agent.name {settings.name} must be a subclass of distreplay.Agent, not give {shape_of(agent)}."
            )
        return agent.to(device)
    if isinstance(settings, SACSettings) and (settings.prior or settings.self_imitation):
        return GuidedSAC(settings, obs, action, prior).to(device)
    return AGENTS[settings.name](settings, obs, action).to(device)
