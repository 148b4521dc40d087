"""Settling an unset `agent.critic_only`, so that a run's config and its saved weights say what the actor sees."""

import logging

from distreplay.agents.critic_only import check_keys, find_keys, has_usual_name, paths_under
from distreplay.config.schema import Config
from distreplay.core.errors import CannotCombine
from distreplay.envs.description import EnvDescription
from distreplay.rewards.plan import SUBGOAL

log = logging.getLogger(__name__)


def with_critic_only(config: Config, env: EnvDescription, earlier: Config | None) -> Config:
    """Keep the keys that have the usual names from the policy. A resumed run goes by its `earlier` config.

    An agent whose Q function is its policy has no use for them, so there they are dropped.
    """
    if earlier:
        return as_settled_by(earlier, config)
    if config.agent.critic_only is not None:
        return config
    replay = config.replay
    dropped = [key for key, how in replay.storage.items() if how == "drop"]
    internal = replay.hindsight.internal_keys if replay.hindsight else ()
    obs = env.obs.without([*env.obs.non_arrays, *dropped, *internal])
    found = find_keys(obs)
    if not found:
        return config
    check_keys(found, obs, env.action)
    if config.agent.has_actor:
        return config.with_settings(agent={"critic_only": found})
    log.warning(
        "%s has no critic apart from its policy, so the privileged %s is dropped. To let the policy see it, set "
        "agent.critic_only=[].",
        config.agent.name,
        " and ".join(map(repr, found)),
    )
    return _dropping(config, found)


def as_settled_by(earlier: Config, config: Config) -> Config:
    """Return `config` with what a run with the `earlier` config found, unless it sets `agent.critic_only` itself."""
    if config.agent.critic_only is not None:
        return config
    config = config.with_settings(agent={"critic_only": earlier.agent.critic_only})
    if config.agent.has_actor:
        return config
    dropped = (key for key, how in earlier.replay.storage.items() if how == "drop")
    return _dropping(config, tuple(filter(has_usual_name, dropped)))


def refuse_leak_by_subgoals(config: Config, env: EnvDescription) -> None:
    reward = config.reward
    hidden = paths_under(config.agent.critic_only, env.obs)
    if reward and reward.kind == "subgoal" and reward.image in hidden and SUBGOAL not in hidden:
        raise CannotCombine(
            f"The actor's subgoal would follow from reward.image, {reward.image!r}, which only critics may see. Use "
            f"another image or another reward.kind, or add {SUBGOAL} to agent.critic_only."
        )


def _dropping(config: Config, keys: tuple[str, ...]) -> Config:
    return config.with_settings(replay={"storage": {**config.replay.storage, **dict.fromkeys(keys, "drop")}})
