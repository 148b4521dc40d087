"""Shortening the first episodes of many envs, so that they do not all time out together for the rest of a run."""

import math
from typing import Any

import numpy as np

from distreplay.envs.games.vector import vector_layers
from distreplay.envs.settings import EnvSettings
from distreplay.envs.stepper import Stepper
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
    return math.ceil(own / settings.action_repeat) if isinstance(own, int) and own > 0 else step_limit


def first_lengths(games: int, span: int, rng: np.random.Generator) -> np.ndarray:
    """Spread lengths evenly over 1..span. Their order is random, as an env's rate of exploration follows its index."""
    return rng.permutation([-(-span * (game + 1) // games) for game in range(games)])


def shorten_episodes(envs: Stepper, settings: EnvSettings, lengths: np.ndarray) -> None:
    """Have each game, which has just been reset, time out after its number of the agent's steps."""
    env = innermost(envs.env)
    own_steps = lengths * settings.action_repeat
    if isinstance(env, Teams):
        for game, steps in zip(env.games, own_steps.tolist(), strict=True):
            game.shorten(steps)
    elif isinstance(env, Native) and hasattr(base := _base(env), "shorten_episodes"):
        limit = getattr(base, "max_episode_steps", None)
        envs.call("in shorten_episodes", base.shorten_episodes, np.minimum(own_steps, limit) if limit else own_steps)
    else:
        envs.truncate_after(lengths)


def _base(env: Native) -> Any:
    return vector_layers(env.env)[0]
