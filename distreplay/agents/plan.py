"""All that is needed to build an agent. Importing it loads no torch."""

from __future__ import annotations

from dataclasses import dataclass

from distreplay.agents.prior.file import Prior
from distreplay.agents.settings import AgentSettings
from distreplay.core.spaces import Space


@dataclass(frozen=True)
class AgentPlan:
    settings: AgentSettings
    obs: Space  # as the agent sees it: without dropped and internal keys
    action: Space
    prior: Prior | None = None
