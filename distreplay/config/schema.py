"""A whole config, and where to find one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from distreplay.agents.settings import AnyAgentSettings, PriorSettings
from distreplay.checks import suggestion
from distreplay.config.reader import read_config
from distreplay.config.sections import (
    CheckpointSettings,
    DemoSettings,
    ReplaySettings,
    RunSettings,
    RuntimeSettings,
)
from distreplay.envs.settings import EnvSettings
from distreplay.errors import InputError
from distreplay.loops.settings import EvalSettings, LearnerSettings, WorkerSettings
from distreplay.rewards.settings import RewardSettings

_PACKAGE = Path(__file__).parent.parent
PRESETS = _PACKAGE / "launch" if (_PACKAGE / "launch").is_dir() else _PACKAGE.parent / "launch"


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    env: EnvSettings
    agent: AnyAgentSettings
    run: RunSettings = RunSettings()
    replay: ReplaySettings = ReplaySettings()
    demos: DemoSettings | None = None
    reward: RewardSettings | None = None
    workers: WorkerSettings = WorkerSettings()
    learner: LearnerSettings = LearnerSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    runtime: RuntimeSettings = RuntimeSettings()

    @property
    def offline(self) -> bool:
        return not self.workers.count

    @property
    def prior(self) -> PriorSettings | None:
        return getattr(self.agent, "prior", None)

    @model_validator(mode="after")
    def _options_combine(self) -> Self:
        if self.offline and self.demos is None:
            raise InputError("workers.count is 0, so there would be nothing to learn from. Set demos.path.")
        if self.offline and self.prior:
            raise InputError("agent.prior is for exploring, and workers.count is 0. Remove one.")
        if self.reward and (self.demos or self.replay.hindsight):
            other = "demos" if self.demos else "replay.hindsight"
            raise InputError(f"reward cannot be combined with {other}, whose rewards are the env's. Remove one.")
        if self.reward and self.reward.device == "cuda" and not self.reward.actors:
            raise InputError("reward.device is cuda, but workers label on the CPU. Set reward.actors to 1 or more.")
        if self.run.stop_metric == "success" and not 0 <= (self.run.stop_at or 0) <= 1:
            raise InputError(f"run.stop_at is {self.run.stop_at:g}, but success is a share from 0 to 1.")
        return self

    def with_settings(self, **sections: dict[str, Any]) -> Config:
        return self.model_copy(update={name: replace(getattr(self, name), **new) for name, new in sections.items()})

    def resolved(self, earlier: Config | None = None) -> Config:
        """With schedules fixed in steps and paths absolute, so that a resume changes neither.

        A schedule that is left open keeps the length that it had `earlier`.
        """
        workers, priority, budget = self.workers, self.replay.priority, self.run.env_steps
        new: dict[str, dict[str, Any]] = {"workers": {}}
        if workers.epsilon is None:
            new["workers"]["epsilon"] = self.agent.default_epsilon
        if workers.epsilon_steps is None:
            new["workers"]["epsilon_steps"] = earlier.workers.epsilon_steps if earlier else budget // 5
        if workers.random_steps is None:
            new["workers"]["random_steps"] = 0 if self.prior else self.replay.min_size
        if priority and priority.beta_steps is None:
            before = earlier and earlier.replay.priority
            new["replay"] = {"priority": replace(priority, beta_steps=before.beta_steps if before else budget)}
        if self.demos:
            new["demos"] = {"path": _absolute(self.demos.path)}
        if self.reward:
            new["reward"] = {"path": _absolute(self.reward.path)}
        if self.prior:
            new["agent"] = {"prior": replace(self.prior, path=_absolute(self.prior.path))}
        if self.run.dir:
            new["run"] = {"dir": _absolute(self.run.dir)}
        return self.with_settings(**new)


def presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def find_config(name: str) -> Path:
    """A file, or else the preset of that name."""
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    if name.removesuffix(".yaml") in presets():
        return PRESETS / f"{name.removesuffix('.yaml')}.yaml"
    hint = suggestion(name, presets()) or f" The presets are {', '.join(presets())}."
    raise InputError(f"{name} is neither a config file nor a preset.{hint}")


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> Config:
    return read_config(Config, find_config(str(name)), overrides)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
