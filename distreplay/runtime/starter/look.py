"""What `init` finds out about an env, by building one."""

from dataclasses import dataclass, replace

from distreplay.checks.trial import open_trial
from distreplay.core.scorer import SUCCESS_KEYS
from distreplay.core.spaces import Space
from distreplay.envs.build import EnvFactory, GivesVectorEnv
from distreplay.envs.description import EnvDescription, describe
from distreplay.envs.registry import is_vector_only
from distreplay.envs.settings import EnvSettings
from distreplay.envs.simulators.envpool import needed_settings


@dataclass(frozen=True)
class Look:
    settings: EnvSettings  # the user's, with those that the env needs
    env: EnvDescription
    obs: Space  # without any mask that comes from the info
    has_success: bool

    @property
    def stored(self) -> Space:
        return self.obs.without(self.obs.non_arrays)

    @property
    def has_goals(self) -> bool:
        has_keys = {"achieved_goal", "desired_goal"} <= self.obs.leaves.keys()
        return has_keys and "compute_reward" in self.env.goal_functions

    @property
    def is_atari(self) -> bool:
        return "ale_py" in str(self.env.factory.spec.entry_point)

    @property
    def simulator(self) -> str:
        """The prefix of its id, such as `envpool`."""
        return self.settings.id.strip().partition(":")[0] if self.settings.vector else ""


def look_at(settings: EnvSettings) -> Look:
    try:
        return _look(replace(settings, vector=settings.vector or is_vector_only(settings.id)))
    except GivesVectorEnv:
        return _look(replace(settings, vector=True))


def _look(settings: EnvSettings) -> Look:
    factory = _factory(settings)
    may_move = not settings.is_exclusive
    with open_trial(factory, steps=may_move, resets=may_move, find_masks=may_move) as trial:
        env = trial.description
        has_success = may_move and not trial.first_info().keys().isdisjoint(SUCCESS_KEYS)
    obs = env.obs
    if env.action.action_mask and env.action.action_mask.from_info and may_move:
        obs = describe(factory.with_options(action_mask=None), "start-up check").obs
    return Look(factory.settings, env, obs, has_success)


def _factory(settings: EnvSettings) -> EnvFactory:
    """With the settings that some of EnvPool's tasks need, to have bounded actions or only legal ones."""
    factory = EnvFactory(settings)
    if not settings.is_envpool:
        return factory
    needed = needed_settings(factory.spec.kwargs["task"])
    needed["kwargs"] = needed.get("kwargs", {}) | settings.kwargs
    if settings.action_mask is not None:
        needed.pop("action_mask", None)
    return EnvFactory(replace(factory.settings, **needed))
