"""What an env is like. It is found once, by looking at the env, and all else is built from it and the config."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gymnasium.vector import AutoresetMode

from distreplay.core.actions import ActionParts
from distreplay.core.errors import InputError
from distreplay.core.scorer import SUCCESS_KEYS, Scorer
from distreplay.core.spaces import Space
from distreplay.envs.action_mask import DEFAULT_KEY, find_mask, mask_paths
from distreplay.envs.build import EnvFactory, has_method
from distreplay.envs.exclusive import OnlyInstance
from distreplay.envs.games.scorer import GameScorer
from distreplay.envs.info_keys import MAY_LACK_FINAL_OBS
from distreplay.envs.mask_methods import mask_method, team_mask_method, vector_mask_method
from distreplay.envs.opening import open_envs
from distreplay.envs.stagger import stagger_span
from distreplay.envs.stepper import Stepper
from distreplay.envs.vector.base import CheckedVectorEnv, Layer
from distreplay.envs.vector.info import of_env
from distreplay.envs.vector.native import Native
from distreplay.envs.vector.teams import Teams

GOAL_FUNCTIONS = ("compute_reward", "compute_rewards", "compute_terminated", "sample_goals")


@dataclass(frozen=True, kw_only=True)
class EnvDescription:
    factory: EnvFactory  # builds it, with any masks in its observations
    obs: Space  # with the leaves that are not arrays
    action: Space  # with its mask
    stacks: Mapping[str, int]  # the frames in each stacked leaf, by path
    goal_functions: frozenset[str]  # those of `GOAL_FUNCTIONS` that it has
    is_team: bool  # whether it is one of PettingZoo's games
    team_size: int  # the agents in a game
    has_wrappers: bool  # whether it is a plain env with wrappers of the user's, from `env.wrappers` or a factory
    may_hide_scores: bool  # whether its rewards or ends may be other than those of the game beneath
    shows_last_frames: bool  # False under same-step autoreset: an episode's last state is gone before it can be drawn
    autoreset: AutoresetMode  # as the env loop sees it
    step_limit: int | None  # the most steps of the agent in an episode, where that is known
    stagger_span: int | None  # the steps over which first time-outs can be spread, if they can
    as_built: Mapping[str, np.ndarray | None]  # the numbers with which each scheduled attribute is built
    only: OnlyInstance | None = None  # of an exclusive env

    @classmethod
    def of(cls, factory: EnvFactory, envs: Stepper) -> "EnvDescription":
        """Describe envs that `factory` has built. It neither resets nor steps them."""
        env = envs.env
        obs = Space.of(env.single_observation_space)
        action = Space.of(env.single_action_space, "action")
        if key := factory.settings.action_mask:
            action = replace(action, action_mask=find_mask(obs, action, key, env.stacks, env.adds_mask))
        step_limit = _step_limit(factory, env)
        if env.metadata.get(MAY_LACK_FINAL_OBS) and step_limit is not None and step_limit <= 2:
            raise InputError(
                f"An episode of {factory.spec.id} has at most {step_limit} steps. The step at a time-out may be left "
                "out, which would leave nothing to store. Raise env.max_episode_steps."
            )
        return cls(
            factory=factory,
            obs=obs,
            action=action,
            stacks=dict(env.stacks),
            goal_functions=frozenset(name for name in GOAL_FUNCTIONS if has_method(env.first, name)),
            is_team=isinstance(env, Teams),
            team_size=env.team_size,
            has_wrappers=env.has_wrappers,
            may_hide_scores=env.tallies is not None,
            shows_last_frames=env.shows_last_frames,
            autoreset=env.metadata["autoreset_mode"],
            step_limit=step_limit,
            stagger_span=stagger_span(env, factory.settings, step_limit),
            as_built={name: envs.attributes.as_built(name) for name in factory.settings.schedule or ()},
        )

    @property
    def id(self) -> str:
        return self.factory.spec.id

    def open(
        self, where: str, count: int, *, rendered: int = 0, info: Collection[str] | None = (), threads: int = 1
    ) -> Stepper:
        """Build `count` envs or games. Their steps give what a score needs, and the named `info`, or with None all.

        Of an exclusive env it returns the one instance, as that is.
        """
        if self.only:
            return open_only(self.factory, self.only, self.is_team)
        keys = None if info is None else dict.fromkeys([*SUCCESS_KEYS, *info])
        return open_envs(
            self.factory, where, count, rendered=rendered, info=keys, threads=threads, is_team=self.is_team
        )

    def for_whole_games(self) -> "EnvDescription":
        """The same env, as `EnvFactory.for_whole_games` builds it."""
        return replace(self, factory=self.factory.for_whole_games())

    def scorer(self, envs: Stepper) -> Scorer:
        settings = self.factory.settings
        games = len(envs.games)
        any_step = settings.success == "any"
        if envs.env.tallies is None:
            return Scorer(games, self.team_size, any_step)
        return GameScorer(
            games,
            self.team_size,
            any_step,
            read=partial(envs.call, "while its score was read", envs.env.tallies),
            own_rewards=not settings.reward,
            whole_games=self.factory.whole_games,
        )


def describe(factory: EnvFactory, where: str) -> EnvDescription:
    """Build one env to look at, and close it."""
    with closing(open_envs(factory, where, 1)) as envs:
        return EnvDescription.of(factory, envs)


def open_only(factory: EnvFactory, only: OnlyInstance, is_team: bool = False) -> Stepper:
    """Return this process's instance of an exclusive env, and build it if there is none."""
    options = {"rendered": only.rendered, "threads": only.threads}
    return only.get(partial(open_envs, factory, "exclusive", only.count, info=None, is_team=is_team, **options))


def refuse_unnamed_masks(factory: EnvFactory) -> None:
    """Masks that are found in an env are followed by building it again, which an exclusive one does not allow."""
    if factory.settings.is_exclusive:
        raise InputError(
            f"{factory.spec.id} gives action masks, and is exclusive, so it cannot be built again to follow them. "
            f"Set env.action_mask={DEFAULT_KEY}, or to false."
        )


def may_have_masks(factory: EnvFactory, action: Space) -> bool:
    """Whether `env.action_mask` is unset, and may come to mean the usual key."""
    return factory.settings.action_mask is None and ActionParts(action).choices > 0


def gives_masks(envs: Stepper, may_reset: bool = True) -> bool:
    """Whether envs have the usual key for masks in their observation or a reset's info, or the usual method."""
    if mask_paths(envs.env.space, DEFAULT_KEY) or _has_mask_method(envs.env):
        return True
    if not may_reset:
        return False
    first = envs.reset([0]).rows[0]
    return DEFAULT_KEY in envs.info and DEFAULT_KEY in of_env(envs.info, int(first))


def _has_mask_method(env: CheckedVectorEnv) -> bool:
    if isinstance(env, Layer):
        return _has_mask_method(env.env)
    if isinstance(env, Native):
        return vector_mask_method(env.env, DEFAULT_KEY) is not None
    if isinstance(env, Teams):
        return team_mask_method(env.games[0].env, DEFAULT_KEY) is not None
    return mask_method(env.first, DEFAULT_KEY) is not None


def _step_limit(factory: EnvFactory, env: CheckedVectorEnv) -> int | None:
    settings = factory.settings
    own = env.first.get_wrapper_attr("max_episode_steps") if settings.has_adapter else factory.spec.max_episode_steps
    limit = settings.own_step_limit or (None if settings.atari else own)
    if limit is None or settings.action_mask:  # a mask may cut every repeat down to one step
        return limit
    return -(-limit // settings.action_repeat)
