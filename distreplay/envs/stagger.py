"""Shortening the first episodes of many envs, so that they do not all time out together for the rest of a run."""

import math
from typing import Any

import numpy as np

from distreplay.envs.games.vector import vector_layers
from distreplay.envs.settings import EnvSettings
from distreplay.envs.stepper import NEVER, Stepper
from distreplay.envs.vector.base import CheckedVectorEnv, innermost
from distreplay.envs.vector.native import Native
from distreplay.envs.vector.teams import Teams


def stagger_span(env: CheckedVectorEnv, settings: EnvSettings, step_limit: int | None) -> int | None:
    """The agent's steps in a whole episode. None: that is unknown, or no one env's episode can be ended sooner."""
    env = innermost(env)
    if not isinstance(env, Native):
        return step_limit
    base = _base(env)
    if not (env.resets_alone or hasattr(base, "shorten_episodes")):
        return None
    own = getattr(base, "max_episode_steps", None)
    if not isinstance(own, int) or own < 1:
        return step_limit
    return math.ceil(min(own, settings.own_step_limit or own) / settings.action_repeat)


def first_lengths(games: int, span: int, rng: np.random.Generator) -> np.ndarray:
    """Spread lengths evenly over 1..span. Their order is random, as an env's rate of exploration follows its index."""
    return rng.permutation([-(-span * (game + 1) // games) for game in range(games)])


def shorten_episodes(envs: Stepper, settings: EnvSettings, lengths: np.ndarray, span: int) -> None:
    """Have each game, which has just been reset, time out after its number of the agent's steps.

    One with the whole `span` is left to its own limit, which a wrapper may have raised.
    """
    env = innermost(envs.env)
    is_short = lengths < span
    own_steps = lengths * settings.action_repeat
    if isinstance(env, Teams):
        for game in is_short.nonzero()[0]:
            env.games[game].shorten(int(own_steps[game]))
    elif isinstance(env, Native) and hasattr(base := _base(env), "shorten_episodes"):
        whole = getattr(base, "max_episode_steps", None) or own_steps
        envs.call("in shorten_episodes", base.shorten_episodes, np.where(is_short, own_steps, whole))
    else:
        envs.truncate_after(np.where(is_short, lengths, NEVER))


def _base(env: Native) -> Any:
    return vector_layers(env.env)[0]
