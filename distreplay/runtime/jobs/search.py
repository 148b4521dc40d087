"""A sweep whose settings Optuna proposes, and whose poor runs it stops early."""

import logging
import math
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from distreplay.checkpoint.folder import RunFolder
from distreplay.collecting.messages import Score
from distreplay.config.reader import dump
from distreplay.config.schema import Config, load_config
from distreplay.core.errors import InputError, RunError
from distreplay.core.files import exists, move_aside, read_bytes, replace_file
from distreplay.core.intervals import Estimate, estimate, in_words
from distreplay.metrics.table import sound_rows
from distreplay.replay.journal.folder import ASIDE
from distreplay.runtime.jobs import sweep
from distreplay.runtime.jobs.search_space import SearchSpace, final_score, words
from distreplay.runtime.jobs.study_repair import STUDY, open_log
from distreplay.runtime.jobs.survivors import Survivors
from distreplay.runtime.signals import CTRL_C, STOPPED_EARLY, StopSignals

STARTUP_TRIALS = 5  # that are drawn at random and run to their end, so that there is something to compare with
WARM_UP = 0.25  # of a run's budget, before which none is stopped
POLL_SECONDS = 0.25

Play = Callable[[str, int, int], Score]  # scores a run's best policy on so many fresh episodes, from a seed

log = logging.getLogger(__name__)


@dataclass
class _Active:
    """A trial under way. Its seeds run one after another."""

    trial: optuna.Trial
    runs: list[sweep.Trial]
    scores: list[float] = field(default_factory=list)  # of the seeds that have finished
    process: subprocess.Popen | None = None
    started: float = 0.0  # when that process was
    held: bool = False  # whether one of its runs has outlived a search that was killed
    kills: int = 0  # of the present seed's run
    reported: int = -1


class Search:
    """A trial's score is the mean, over its seeds, of `run.stop_metric` in the test of the best policy."""

    def __init__(self, space: SearchSpace, parallel: int, play: Play) -> None:
        self._space = space
        self._play = play
        self._parallel = parallel
        self._best = space.out / "best.yaml"
        self._active: list[_Active] = []

    def run(self, trials: int, prune: bool) -> int:
        """Go on until `trials` have ended, and return the exit status."""
        with sweep.alone_in(str(self._space.out)), StopSignals() as signals:
            self._survivors = Survivors()
            study = self._open_study(prune)
            self._check_best(study)
            running = study.get_trials(states=[TrialState.RUNNING])
            self._active = [self._begin(optuna.Trial(study, one._trial_id)) for one in running]
            try:
                while signals.received is None and (self._active or len(study.get_trials(False)) < trials):
                    if len(self._active) < self._parallel and len(study.get_trials(False)) < trials:
                        self._active.append(self._begin(study.ask()))
                    for one in list(self._active):
                        self._advance(study, one)
                    time.sleep(POLL_SECONDS)
            finally:
                sweep.stop([one.process for one in self._active if one.process])
            if signals.received is not None:
                self._survivors.stop(run.location for one in self._active for run in one.runs)
                return sweep.interrupted(signals.received)
            best = _best_of(study)
            if best is None:
                print(f"No trial finished. Their logs are in {self._space.out}.", flush=True)
                return 1
            self._write_best(best)
        found = self._score_anew(best)
        score = found[self._space.config(best.params).run.stop_metric] if found else None
        with_score = "" if score is None else f", with {score:.4g}"
        print(f"The best is trial {best.number}{with_score}: {' '.join(words(best.params))}")
        if found:
            print(f"That is from {found['episodes']:,} fresh episodes, which give {in_words(found)}.")
        print(f"Its config is {self._best}.", flush=True)
        return 0

    def _score_anew(self, best: FrozenTrial) -> Estimate | None:
        """Score the winner's policies on episodes of their own, as those that ranked it first flatter it."""
        outcomes = []
        for run in self._space.runs(best.number, best.params):
            config = run.config
            if config.outside_only:  # only its actors may move the env
                return None
            episodes = config.confirm_episodes or config.eval.episodes
            try:
                outcomes += self._play(run.location, episodes, config.run.seed).outcomes
            except (InputError, RunError) as error:
                log.warning("The best trial cannot be scored on fresh episodes. %s", error)
                return None
        return estimate(outcomes)

    def _open_study(self, prune: bool) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        run = self._space.ends()[0].run
        median = optuna.pruners.MedianPruner(STARTUP_TRIALS, int(WARM_UP * run.env_steps))
        study = optuna.load_study(
            study_name=STUDY,
            storage=optuna.storages.JournalStorage(open_log(self._space)),
            pruner=median if prune else optuna.pruners.NopPruner(),
        )
        # A restart that had the same seed would draw the first trials again.
        seed = (run.seed + len(study.get_trials(False))) % 2**32
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=seed)
        return study

    def _begin(self, trial: optuna.Trial) -> _Active:
        # A resumed trial keeps its own values.
        params = {key: _suggest(trial, key, one) for key, one in self._space.distributions.items()}
        print(f"Trial {trial.number}: {' '.join(words(params))}", flush=True)
        try:
            one = _Active(trial, self._space.runs(trial.number, params))
        except InputError as error:  # values that suit alone may not suit together
            print(error, flush=True)
            return _Active(trial, [])
        one.held = self._is_held(one)
        if one.held:
            print(f"A run of trial {trial.number} is still going, and is waited for.", flush=True)
        return one

    def _is_held(self, one: _Active) -> bool:
        return any(self._survivors.holds(run.location) for run in one.runs)

    def _advance(self, study: optuna.Study, one: _Active) -> None:
        """Start the trial's next run if there is room, and look at the one that is going."""
        if not one.runs:
            self._end(study, one, TrialState.FAIL)
            return
        run = one.runs[len(one.scores)]
        if not one.process:
            one.held = self._is_held(one)
            if one.held or sum(bool(other.process or other.held) for other in self._active) >= self._parallel:
                return
            one.started = time.monotonic()
            one.process = sweep.start(run, self._space.folder(one.trial.number))
        status = one.process.poll()
        self._report(study, one, run.config)
        if status is not None:
            one.process = None
            if ending := self._after_exit(one, run.config, status):
                self._end(study, one, ending)
                return
        if one.trial.should_prune():
            self._end(study, one, TrialState.PRUNED)

    def _after_exit(self, one: _Active, config: Config, status: int) -> TrialState | None:
        """Take in the end of a run's process. Returns how the trial has ended, or None if it goes on."""
        out_of_time = time.monotonic() - one.started >= (config.run.max_seconds or math.inf)
        if status == 0 or (status == STOPPED_EARLY and out_of_time):
            score = final_score(config)
            if score is None:
                return TrialState.FAIL
            one.scores.append(score)
            one.kills = 0
            return TrialState.COMPLETE if len(one.scores) == len(one.runs) else None
        if status < 0 or status in (STOPPED_EARLY, CTRL_C):
            one.kills += 1
            if one.kills > max(config.run.max_restarts, 1):  # as when its settings take too much memory
                print(f"The run of trial {one.trial.number} was killed {one.kills} times.", flush=True)
                return TrialState.FAIL
            print(f"The run of trial {one.trial.number} was killed or stopped, and is resumed.", flush=True)
            return None
        return None if self._is_held(one) else TrialState.FAIL

    def _report(self, study: optuna.Study, one: _Active, config: Config) -> None:
        for progress, score in _scores(config):
            step = len(one.scores) * config.run.env_steps + progress
            if step > one.reported:
                one.reported = step
                if step not in study.get_trials(False)[one.trial.number].intermediate_values:
                    one.trial.report(statistics.fmean([*one.scores, score]), step)

    def _end(self, study: optuna.Study, one: _Active, state: TrialState) -> None:
        sweep.stop([one.process] if one.process else [])
        self._active.remove(one)
        score = statistics.fmean(one.scores) if state is TrialState.COMPLETE else None
        study.tell(one.trial, score, state)
        how = "failed" if state is TrialState.FAIL else "was stopped early" if score is None else f"scored {score:.4g}"
        print(f"Trial {one.trial.number} {how}.", flush=True)
        if score is not None:
            self._write_best(study.best_trial)

    def _check_best(self, study: optuna.Study) -> None:
        """Set aside a best.yaml that is not the config of the log's best trial, as it is torn or was edited."""
        best = _best_of(study)
        if not exists(self._best):
            return
        try:
            found = sweep.settings_of(load_config(self._best))
            expected = sweep.settings_of(self._config_of(best)) if best else {}
            sweep.refuse_changes("", found, expected, sweep.MAY_CHANGE)
        except InputError:
            moved = move_aside(self._best, self._space.out / ASIDE)
            log.warning("%s is not the config of the best trial so far. It is kept as %s.", self._best, moved)
            if best:
                self._write_best(best)

    def _config_of(self, trial: FrozenTrial) -> Config:
        return self._space.config(trial.params).with_absolute_paths()

    def _write_best(self, best: FrozenTrial) -> None:
        text = f"# Trial {best.number}, which ranks first.\n{dump(self._config_of(best))}"
        replace_file(self._best, text.encode())


def _best_of(study: optuna.Study) -> FrozenTrial | None:
    return study.best_trial if study.get_trials(False, [TrialState.COMPLETE]) else None


def _scores(config: Config) -> list[tuple[int, float]]:
    """A run's evaluations so far, each with its step."""
    path = RunFolder(str(config.run.dir)).scores
    rows = sound_rows(read_bytes(path)) if exists(path) else []
    axis = "updates" if config.offline else "env_steps"
    points = [(int(row[axis]), float(row[f"eval_{config.run.stop_metric}"] or "nan")) for row in rows]
    return [(step, score) for step, score in points if math.isfinite(score)]


def _suggest(trial: optuna.Trial, key: str, space: BaseDistribution) -> Any:
    if isinstance(space, IntDistribution):
        return trial.suggest_int(key, space.low, space.high, log=space.log)
    if isinstance(space, FloatDistribution):
        return trial.suggest_float(key, space.low, space.high, log=space.log)
    assert isinstance(space, CategoricalDistribution)
    return trial.suggest_categorical(key, space.choices)
