"""All that is needed to build an agent. Importing it loads no torch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from distreplay.agents.critic_only import paths_under
from distreplay.agents.prior.file import Prior
from distreplay.agents.settings import AgentSettings
from distreplay.core.spaces import Space


@dataclass(frozen=True)
class AgentPlan:
    settings: AgentSettings
    obs: Space  # as the agent sees it: without dropped and internal keys
    action: Space
    prior: Prior | None = None

    @cached_property
    def actor_obs(self) -> Space:
        """The observation without the leaves that only critics see. An agent that acts is given no more than this."""
        return self.obs.without(paths_under(self.settings.critic_only, self.obs))
