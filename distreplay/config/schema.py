"""The whole config of a run, and `load_config`, which reads one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, model_validator

from distreplay.agents.algorithms.registry import AnyAgentSettings
from distreplay.agents.algorithms.sac_settings import PriorSettings
from distreplay.agents.algorithms.xqc_settings import XQCSettings
from distreplay.agents.settings import OwnAgentSettings
from distreplay.collecting.settings import CONFIRM_EPISODES, EvalSettings, WorkerSettings
from distreplay.config.eval_env import eval_settings
from distreplay.config.own_files import code_sections, data_paths, find_code, find_data, with_data_paths
from distreplay.config.presets import find_config
from distreplay.config.reader import given_keys, read_with_folders
from distreplay.config.sections import (
    CheckpointSettings,
    DemoSettings,
    IngestSettings,
    ReplaySettings,
    RunSettings,
    RuntimeSettings,
)
from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.files import is_uri
from distreplay.core.schedule import with_steps
from distreplay.envs.schedule import ramps_of, with_lengths
from distreplay.envs.settings import EnvSettings
from distreplay.learning.settings import LearnerSettings
from distreplay.rewards.settings import RewardSettings

# The stored configs of every release have all of these keys, and one that a person writes does not.
WRITTEN_OUT = {f"agent.{name}" for name in ("tau", "target_every", "grad_clip", "normalize", "images", "image_layout")}


@dataclass(frozen=True)
class _Origin:
    """Where a config's values came from. Configs with equal values are equal, whatever their origins."""

    preset_keys: frozenset[str] = field(default=frozenset(), compare=False)
    named_keys: frozenset[str] = field(default=frozenset(), compare=False)
    torso_is_implied: bool = field(default=False, compare=False)  # by ingest, as the user named none


class Config(BaseModel):
    """Every setting of a run, by section."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    env: EnvSettings
    agent: AnyAgentSettings
    run: RunSettings = RunSettings()
    replay: ReplaySettings = ReplaySettings()
    demos: DemoSettings | None = None
    reward: RewardSettings | None = None
    workers: WorkerSettings = WorkerSettings()
    ingest: IngestSettings | None = None
    learner: LearnerSettings = LearnerSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    runtime: RuntimeSettings = RuntimeSettings()

    _origin: _Origin = PrivateAttr(_Origin())

    @property
    def preset_keys(self) -> frozenset[str]:
        """The dotted keys whose values a preset gave, and the user left alone."""
        return self._origin.preset_keys

    @property
    def named_keys(self) -> frozenset[str]:
        """With `run.init_from`, the dotted keys that the user wrote: no preset's, and none of a run's stored config."""
        return self._origin.named_keys

    @property
    def offline(self) -> bool:
        return not self.workers.count and not self.ingest

    @property
    def outside_only(self) -> bool:
        """Whether all steps, and so the scores, come from outside actors."""
        return not self.workers.count and self.ingest is not None

    @property
    def demo_share(self) -> float:
        if self.demos and self.demos.share:
            return self.demos.share
        return self.ingest.demo_share if self.ingest else 0.0

    @property
    def shards(self) -> int:
        """The shards that share `replay.capacity`."""
        return self.learner.count if self.replay.on_learner else self.replay.shards

    @property
    def stores_on_learners(self) -> int:
        """The shards in learners' processes. That of the demonstrations is one, unless several learners share it."""
        if not self.replay.on_learner:
            return 0
        return self.learner.count + (self.learner.count == 1 and self.demo_share > 0)

    @property
    def workers_on_learners(self) -> int:
        """The workers in learners' processes. They are the first of `workers.count`."""
        return self.learner.count if self.workers.on_learner else 0

    @property
    def all_act_with_live_weights(self) -> bool:
        """Whether every env that trains is beside a learner, so that only the evaluators read snapshots."""
        return 0 < self.workers.count <= self.workers_on_learners and not self.ingest

    @property
    def takes_turns(self) -> bool:
        """Whether the evaluator and the worker share one exclusive env."""
        return self.env.is_exclusive and self.workers.count > 0

    @property
    def takes_trial_steps(self) -> bool:
        """Whether the start-up checks may step an env: one that workers will step anyway, and that can be spared."""
        return self.workers.count > 0 and not self.env.is_exclusive

    @property
    def prior(self) -> PriorSettings | None:
        return getattr(self.agent, "prior", None)

    @property
    def eval_env(self) -> EnvSettings:
        """The settings of the env that evaluations play in."""
        return eval_settings(self.env, self.eval.env)

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        if self.outside_only and (self.env.schedule or self.eval.env):
            raise CannotCombine(
                f"{'env.schedule' if self.env.schedule else 'eval.env'} is for envs that the run steps, but only "
                "outside actors step any, and they give the scores. Remove it, and set that in their programs."
            )
        if self.offline and any(ramp.moves for ramp in ramps_of(self.env.schedule).values()):
            raise CannotCombine(
                "env.schedule follows the run's env steps, but an offline run takes none. Give each attribute one "
                "level, or remove it."
            )
        eval_settings(self.env, self.eval.env)
        return self

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        workers = self.workers
        learner = self.learner
        if workers.on_learner and not workers.count:
            raise CannotCombine(
                "workers.on_learner puts a worker in the learner's process, but workers.count is 0. That worker "
                "counts, so set workers.count to 1, or workers.on_learner to false."
            )
        is_elsewhere = workers.device != "cpu" and learner.device == "cpu"
        if workers.count <= self.workers_on_learners and is_elsewhere:
            raise CannotCombine(
                f"workers.device is {workers.device}, but with workers.on_learner every worker acts on learner.device, "
                "which is cpu. Change one of the three."
            )
        if ":" in workers.device and self.runtime.mode == "ray":
            raise CannotCombine(f"workers.device is {workers.device}, but Ray deals the GPUs out. Write cuda.")
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.offline and self.demos is None:
            raise InputError(
                "workers.count is 0, so there would be nothing to learn from. Set demos.path or ingest.port."
            )
        if self.offline and self.prior:
            raise CannotCombine("agent.prior is for exploring, and workers.count is 0. Remove one.")
        if self.ingest and not self.replay.journal:
            raise CannotCombine(
                "ingest confirms steps once the journal has them, but replay.journal is false. Remove that."
            )
        if self.env.spaces and not self.outside_only:
            raise CannotCombine(
                "env.spaces builds no env for workers to step. Set workers.count to 0, and ingest.port."
            )
        if self.env.spaces and self.replay.hindsight and not self.replay.hindsight.compute_reward:
            raise CannotCombine(
                "replay.hindsight needs a goal function, and env.spaces has no env to ask for one. Name it in "
                "replay.hindsight.compute_reward, as module:name."
            )
        if self.ingest and (unstored := sorted(self.ingest.info.keys() - set(self.replay.info))):
            raise InputError(f"ingest.info describes {unstored[0]!r}, which is not in replay.info. Add it there.")
        if self.reward and self.replay.hindsight:
            raise CannotCombine(
                "reward cannot be combined with replay.hindsight: it has one goal, that of its videos. Remove one."
            )
        if self.reward and self.ingest and self.reward.kind == "subgoal":
            raise CannotCombine(
                "reward.kind is subgoal, but an outside actor has no encoder to find its subgoal as it acts. Use "
                "another kind."
            )
        if self.reward and self.reward.device == "cuda" and not self.reward.actors:
            raise CannotCombine("reward.device is cuda, but workers label on the CPU. Set reward.actors to 1 or more.")
        clip = self.replay.reward_clip
        if isinstance(self.agent, XQCSettings) and self.agent.measures_returns and clip and clip.on == "sum":
            raise CannotCombine(
                "replay.reward_clip.on is sum, so xqc would scale clipped rewards by returns that are not clipped. "
                "Set it to step, or agent.reward_scale to a number."
            )
        if self.learner.count > 1 and self.runtime.mode == "serial":
            raise CannotCombine(f"learner.count is {self.learner.count}, but runtime.mode is serial. Change one.")
        if self.run.stop_metric == "success" and not 0 <= (self.run.stop_at or 0) <= 1:
            raise InputError(f"run.stop_at is {self.run.stop_at:g}, but success is a share from 0 to 1.")
        return self

    @property
    def confirm_episodes(self) -> int:
        """`eval.confirm_episodes`, or its default."""
        if self.eval.confirm_episodes is not None:
            return self.eval.confirm_episodes
        fewest, most = CONFIRM_EPISODES
        affordable = fewest if self.outside_only else min(10 * self.eval.episodes, most)
        return max(affordable, fewest, self.eval.episodes)

    def with_settings(self, **sections: dict[str, Any]) -> Self:
        """Return a copy with some settings changed, as in `with_settings(run={"seed": 1})`."""
        return self.model_copy(update={name: replace(getattr(self, name), **new) for name, new in sections.items()})

    def resolved(self, earlier: Self | None = None) -> Self:
        """Return a copy with schedules fixed in steps and paths made absolute, so that a resume changes neither.

        A schedule with no length takes the one that it has in `earlier`, the config of the run being resumed.
        """
        workers = self.workers
        priority = self.replay.priority
        budget = self.run.env_steps
        new: dict[str, dict[str, Any]] = {"workers": {}}
        if earlier and workers.has_lone_rate:
            changed = {f"workers.{key}" for key, value in vars(workers).items() if value != vars(earlier.workers)[key]}
            was_ladder = not earlier.workers.has_lone_rate and workers.epsilon != self.agent.default_epsilon
            if "workers.epsilon" in changed or was_ladder:
                new["workers"] = workers.lone_rates(changed - {"workers.epsilon_steps"})
        if workers.count < self.workers_on_learners:
            new["workers"]["count"] = self.workers_on_learners
        if workers.epsilon is None:
            new["workers"]["epsilon"] = self.agent.default_epsilon
        if workers.epsilon_steps is None:
            new["workers"]["epsilon_steps"] = earlier.workers.epsilon_steps if earlier else budget // 5
        if workers.random_steps is None:
            new["workers"]["random_steps"] = 0 if self.prior or self.run.init_from else self.replay.min_size
        if priority and priority.beta_steps is None:
            before = earlier and earlier.replay.priority
            new["replay"] = {"priority": replace(priority, beta_steps=before.beta_steps if before else budget)}
        if self.env.schedule:
            new["env"] = {
                "schedule": with_lengths(self.env.schedule, earlier.env.schedule if earlier else None, budget)
            }
        if self.ingest:
            new["ingest"] = {name: self._for_actors(name, earlier) for name in ("random_steps", "epsilon")}
        if earlier and self._origin.torso_is_implied:
            new["agent"] = {"torso": earlier.agent.torso}
        config = self.with_settings(**new)
        ratio = 1 if self.offline else self.learner.updates_per_step
        sections = {
            name: with_steps(getattr(config, name), getattr(earlier, name, None), steps, name)
            for name, steps in (("agent", ratio and ratio * budget), ("workers", budget))
        }
        return config.model_copy(update=sections).with_absolute_paths()

    def _for_actors(self, name: str, earlier: Self | None) -> Any:
        """Resolve `ingest.random_steps` or `ingest.epsilon`: to `workers` if the user set theirs, and otherwise to 0.

        The workers' defaults are stored in a config like any other value, so this is how a resume tells them apart.
        """
        own = getattr(self.ingest, name)
        own_before = getattr(earlier.ingest, name, None) if earlier else None
        keys = ("epsilon", "epsilon_start") if name == "epsilon" else (name,)
        chosen = [key for key in keys if self._is_chosen(key)]
        changed = [key for key in chosen if not earlier or getattr(self.workers, key) != getattr(earlier.workers, key)]
        if own is not None:
            overridden = earlier and changed and self.outside_only and own == own_before
            return "workers" if overridden else own
        if own_before == "workers":
            asked = chosen
        elif name == "epsilon" and earlier:
            asked = [key for key in chosen if key != "epsilon" or self.workers.epsilon != self.agent.default_epsilon]
        else:
            asked = changed
        if name == "epsilon" and not asked and self.outside_only and not self.agent.explores_by_itself:
            raise InputError(
                f"{self.agent.name} explores only by uniform actions, and outside actors take none unless you ask. Set "
                "ingest.epsilon to their rate, such as 0.1, or to 0 for none; or use btr or sac, which explore by "
                "themselves."
            )
        return "workers" if asked else 0

    def _is_chosen(self, key: str) -> bool:
        """Whether a setting of `workers` has a value that is neither its default nor a preset's."""
        return getattr(self.workers, key) != getattr(WorkerSettings, key) and f"workers.{key}" not in self.preset_keys

    def with_absolute_paths(self) -> Self:
        new: dict[str, dict[str, Any]] = {"run": {"code": self.run.code and _absolute(self.run.code)}}
        if self.run.dir and not is_uri(self.run.dir):
            new["run"]["dir"] = str(_absolute(Path(self.run.dir)))
        if ingest := self.ingest:
            new["ingest"] = {
                name: _absolute(path) for name in ("certificate", "key") if (path := getattr(ingest, name))
            }
        paths = {key: _absolute(path) for key, path in data_paths(self).items()}
        return with_data_paths(self.with_settings(**new), paths)


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Read a config from a file, a preset's name or a dict, and find the data and code that it names."""
    found = source if isinstance(source, Mapping) else find_config(os.fspath(source))
    config, folders, preset_keys, keys = read_with_folders(Config, found, overrides)
    named_keys = _written_by_user(found, overrides) - preset_keys if config.run.init_from else frozenset()
    config._origin = _Origin(preset_keys, named_keys)
    if "workers.epsilon" not in preset_keys and config.workers.has_lone_rate:
        in_overrides = {text.partition("=")[0].strip() for text in overrides}
        given = in_overrides if "workers.epsilon" in in_overrides else keys
        config = config.with_settings(workers=config.workers.lone_rates(given))
    if keys >= WRITTEN_OUT and "agent.critic_only" not in keys:  # of a release whose actors saw every leaf
        config = config.with_settings(agent={"critic_only": ()})
    if config.ingest:
        config = _with_robot_defaults(config, "agent.torso" in keys)
    config = with_data_paths(config, {key: find_data(path, folders) for key, path in data_paths(config).items()})
    code = config.run.code or find_code(code_sections(config), (*folders, Path()))
    return config.with_settings(run={"code": code})


def _written_by_user(source: Path | Mapping[str, Any], overrides: Sequence[str]) -> frozenset[str]:
    """The keys that a config and its overrides name. One that names `WRITTEN_OUT` is a run's stored config."""
    in_file = given_keys(Config, source, ())
    is_written_out = in_file >= WRITTEN_OUT
    return given_keys(Config, {} if is_written_out else source, overrides)


def _with_robot_defaults(config: Config, names_torso: bool) -> Config:
    """Settle the defaults of a run with ingest that depend on who wrote a key, which a written-out config forgets.

    A person's steps show few of the possible actions, and a plain critic overrates the others without bound. So an
    agent that starts from new weights gets LayerNorm.
    """
    for name in ("random_steps", "epsilon"):
        if any(key.startswith(f"workers.{name}") for key in config.preset_keys):
            config = config.with_settings(ingest={name: config._for_actors(name, None)})
    agent = config.agent
    is_plain = agent.torso == "mlp" and agent.name != "btr" and not isinstance(agent, OwnAgentSettings)
    if is_plain and not names_torso and not config.run.init_from:
        config = config.with_settings(agent={"torso": "layer_norm"})
        config._origin = replace(config._origin, torso_is_implied=True)
    return config


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
