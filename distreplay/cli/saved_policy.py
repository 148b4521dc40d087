"""Playing a run's saved policy in this process, for `eval` and for the winner of a search."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from distreplay.checkpoint.load_policy import load_policy
from distreplay.checkpoint.mirrored import readable
from distreplay.checks.evaluated_env import is_built_apart, open_apart
from distreplay.checks.exclusive import only_instance
from distreplay.checks.preflight import policy_factory, role_seed
from distreplay.checks.trial_steps import check_env_fits
from distreplay.collecting.evaluator import Evaluator
from distreplay.collecting.messages import Score
from distreplay.config.eval_env import unsaid_levels
from distreplay.config.schema import Config, load_config
from distreplay.core.errors import InputError
from distreplay.core.snapshot import Snapshot
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import EnvDescription, describe, open_only
from distreplay.envs.schedule import RAMP_KEYS
from distreplay.runtime.resuming.refusal import require_trained_env

VIDEO_FRAMES = 3000


class SavedPolicy:
    """A run's `best` or `last` policy, on the env of the run's evaluations with `overrides`."""

    def __init__(self, run_dir: str, overrides: Sequence[str] = (), which: str = "best") -> None:
        with readable(run_dir) as folder:
            self.config = _with_overrides(folder.config, overrides)
            require_trained_env(folder, run_dir, overrides)
            self.policy = load_policy(folder.path, which)
            self._factory = policy_factory(self.config, self.config.eval_env, folder.reward)
        if self.config.env.spaces:
            raise InputError(f"{run_dir} was trained with no env. Name one, as in: env.spaces=null env.id=Pendulum-v1")
        self._has_overrides = bool(overrides)

    def play(
        self,
        episodes: int,
        seed: int | None,
        *,
        sample: bool = False,
        video: bool = False,
        show: Callable[[str], None] = lambda progress: None,
    ) -> Score:
        """Play episodes that no run plays, whatever the `seed`. With None, play those of the run's evaluations."""
        config = self.config
        plan = self.policy.plan
        if sample:
            plan.settings.check_sampling()
        seeds = role_seed(config.run.seed, "evaluator") if seed is None else role_seed(seed, "eval command")
        scoring = replace(config.eval, episodes=episodes, video=video)
        with self._described(video) as env, closing(Evaluator(env, plan, scoring, seeds, sample)) as evaluator:
            if video and not evaluator.can_film:
                raise InputError(
                    f"--video needs rgb_array frames, and {config.env.id} cannot draw them here. Install the video "
                    "extra, and for MuJoCo without a display libosmesa6."
                )
            evaluator.begin(Snapshot.of(self.policy.weights), VIDEO_FRAMES)
            while (score := evaluator.advance(0.25)) is None:
                show(evaluator.progress())
        return score

    @contextmanager
    def _described(self, video: bool) -> Iterator[EnvDescription]:
        """An exclusive env is built once, and is open inside."""
        factory = self._factory.for_whole_games()
        with closing(only_instance(self.config, factory, video)) as only:
            if factory.settings.is_exclusive:
                env = replace(EnvDescription.of(factory, open_only(factory, only)), only=only)
            else:
                env = _describe(self.config, self._factory)
            if self._has_overrides:
                check_env_fits(env, self.policy.plan)
            yield env


def _with_overrides(stored: os.PathLike[str], overrides: Sequence[str]) -> Config:
    """Where evaluations have conditions of their own, an override of `env` is laid over those."""
    config = load_config(stored)
    if config.eval.env or config.env.schedule:
        overrides = [f"eval.{text.strip()}" if _is_condition(text) else text for text in overrides]
    return load_config(stored, overrides)


def _is_condition(override: str) -> bool:
    key = override.partition("=")[0].strip()
    is_of_ramp = key.startswith("env.schedule.") and key.rpartition(".")[2] in RAMP_KEYS
    return key.startswith("env.") and key != "env.exclusive" and not is_of_ramp


def _describe(config: Config, factory: EnvFactory) -> EnvDescription:
    if not unsaid_levels(config.env, config.eval.env) or not is_built_apart(config):
        return describe(factory, "evaluator")
    trained = describe(EnvFactory(config.env, factory.outer_layer), "evaluator")
    with open_apart(config, trained, steps=False) as trial:
        return trial.description
