"""The checks of an exclusive env. Its one instance is described where it will be stepped, and takes no trial step."""

from dataclasses import replace
from typing import NamedTuple, Protocol

from distreplay.checks.evaluated_env import is_built_apart
from distreplay.checks.goals import require_named_functions
from distreplay.checks.running_statistics import find_running_statistics
from distreplay.config.schema import Config
from distreplay.core.errors import CannotCombine, InputError
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import EnvDescription, gives_masks, may_have_masks, open_only, refuse_unnamed_masks
from distreplay.envs.exclusive import OnlyInstance
from distreplay.envs.randomness import GlobalRandom
from distreplay.envs.schedule import ramps_of


class Findings(NamedTuple):
    description: EnvDescription
    running_statistics: str | None  # as `find_running_statistics` says


class Inspection:
    """Builds the instance, which stays in this process until it is closed.

    With `find_masks` it looks for masks that the config does not name, and with `may_reset` also in a reset's info.
    """

    def __init__(self, config: Config, factory: EnvFactory, find_masks: bool, may_reset: bool) -> None:
        self._only = only_instance(config, factory, bool(config.eval.video))
        try:
            with GlobalRandom(config.run.seed):
                self._findings = self._look(config, factory, find_masks, may_reset)
        except BaseException:
            self.close()
            raise

    def findings(self) -> Findings:
        return self._findings

    def close(self) -> None:
        self._only.close()

    def _look(self, config: Config, factory: EnvFactory, find_masks: bool, may_reset: bool) -> Findings:
        envs = open_only(factory, self._only)
        description = replace(EnvDescription.of(factory, envs), only=self._only)
        envs.set_attributes(ramps_of(config.eval_env.schedule), section="eval.env")
        envs.set_attributes(ramps_of(config.env.schedule))
        if config.eval.video and envs.env.first.render_mode != "rgb_array":
            raise InputError(f"eval.video is on, but {description.id} has no rgb_array render mode. Turn it off.")
        if find_masks and may_have_masks(factory, description.action) and gives_masks(envs, may_reset):
            refuse_unnamed_masks(factory)
        return Findings(description, find_running_statistics(description, envs, may_step=False))


class Keeper(Protocol):
    """The process in which an exclusive env lives."""

    def inspect(self, config: Config, factory: EnvFactory, find_masks: bool) -> Findings:
        """Make an `Inspection` there."""

    def close(self) -> None:
        """Close the env, unless a run has taken it over."""


class LocalKeeper:
    """Keeps it in this process. Unless that is `for_a_run`, the env is never reset."""

    def __init__(self, for_a_run: bool = False) -> None:
        self._for_a_run = for_a_run
        self._inspection: Inspection | None = None

    def inspect(self, config: Config, factory: EnvFactory, find_masks: bool) -> Findings:
        """Only the first call builds the env. Any later one must be for the same settings of it."""
        if self._inspection is None:
            self._inspection = Inspection(config, factory, find_masks, self._for_a_run)
        return self._inspection.findings()

    def close(self) -> None:
        if self._inspection:
            self._inspection.close()


def only_instance(config: Config, factory: EnvFactory, films: bool) -> OnlyInstance:
    """It has `workers.envs` envs, or in a run without workers those of an evaluation."""
    count = config.workers.envs if config.workers.count else config.eval.side_by_side
    return OnlyInstance(count=count if factory.is_native else 1, rendered=int(films), threads=config.workers.threads)


def refuse_second_instance(config: Config, factory: EnvFactory) -> None:
    """Refuse the settings that would take another instance of the env. It builds none."""
    name = f"{config.env.id} is exclusive"
    workers = max(config.workers.count, config.workers_on_learners)
    if workers > 1 or config.eval.workers > 1:
        key = "learner.count" if config.workers_on_learners > 1 else "workers.count" if workers > 1 else "eval.workers"
        raise CannotCombine(f"{name}, but with {key} above 1 several processes would each build it. Set that to 1.")
    if workers and config.workers.envs > 1 and not factory.is_native:
        raise CannotCombine(
            f"{name}, but workers.envs={config.workers.envs} would build that many copies. Set it to 1, or set "
            "env.vector=true for a simulator that holds them all."
        )
    if config.outside_only:
        raise CannotCombine(
            f"{name}, and only outside actors step it, so the run must build none. Describe what they send in "
            "env.spaces, in the place of env.id."
        )
    if is_built_apart(config):
        raise CannotCombine(
            f"{name}, so evaluations play in the instance that trains, and eval.env cannot build another. Keep only "
            "eval.env.schedule, which sets attributes for their turns."
        )
    if config.reward and not config.reward.image:
        raise CannotCombine(f"{name}, so no trial can show what it renders for the learned reward. Set reward.image.")
    if hindsight := config.replay.hindsight:
        require_named_functions(hindsight, config.env.id, has_terminated=False)
