"""Building envs, with the stepper that their kind needs."""

from collections.abc import Collection
from contextlib import ExitStack

from distreplay.envs.build import EnvFactory
from distreplay.envs.exclusive import claim
from distreplay.envs.failures import env_error
from distreplay.envs.schedule import ramps_of
from distreplay.envs.stepper import RepeatStepper, Stepper
from distreplay.envs.team_stepper import TeamStepper
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed
from distreplay.envs.vector.teams import Teams


def open_envs(
    factory: EnvFactory,
    where: str,
    count: int,
    *,
    rendered: int = 0,
    info: Collection[str] | None = (),
    threads: int = 1,
    is_team: bool = False,
) -> Stepper:
    """Build `count` envs or games, as `EnvFactory.vector` does. `where` names their user in errors.

    Scheduled attributes are at their first levels.
    """
    env_id = factory.spec.id
    with ExitStack() as held:
        if factory.settings.exclusive:
            held.enter_context(claim(factory.settings))
        try:
            env = factory.vector(count, rendered, info, threads, is_team)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, EnvFailed) else error
            raise env_error(f"{env_id} ({where})", "while it was built", None, cause or error) from None
        envs = _stepper(env, env_id, where)
        envs.closers.enter_context(held.pop_all())
    try:
        if factory.settings.schedule:
            envs.set_attributes(ramps_of(factory.settings.schedule))
    except BaseException:
        envs.close()
        raise
    return envs


def _stepper(env: CheckedVectorEnv, env_id: str, where: str) -> Stepper:
    if isinstance(env, Teams):
        return TeamStepper(env, env_id, where)
    return RepeatStepper(env, env_id, where) if env.holds_actions else Stepper(env, env_id, where)
