"""Settling an unset `agent.critic_only`, so that a run's config and its saved weights say what the actor sees."""

from distreplay.agents.critic_only import find_keys
from distreplay.config.schema import Config
from distreplay.core.spaces import Space


def with_critic_only(config: Config, obs: Space, earlier: Config | None) -> Config:
    """Name the keys of `obs` that have the usual names. A resumed run keeps those of its `earlier` config."""
    if config.agent.critic_only is not None:
        return config
    if earlier:
        return config.with_settings(agent={"critic_only": earlier.agent.critic_only})
    found = find_keys(obs) if config.agent.has_actor else ()
    return config.with_settings(agent={"critic_only": found}) if found else config
