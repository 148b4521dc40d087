"""A sweep whose settings Optuna proposes, and whose poor runs it stops early."""

import math
import re
import statistics
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
import optuna.storages.journal
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from distreplay.checkpoint.folder import RunFolder
from distreplay.config.reader import dump, validate
from distreplay.config.scalars import read_scalar
from distreplay.config.schema import Config, load_config
from distreplay.errors import InputError
from distreplay.files import make_folder, replace_file
from distreplay.metrics.curves import read_scores
from distreplay.runtime.jobs import sweep
from distreplay.runtime.signals import STOPPED_EARLY, StopSignals

STARTUP_TRIALS = 5  # that are drawn at random and run to their end, so that there is something to compare with
WARM_UP = 0.25  # of a run's budget, before which none is stopped
POLL_SECONDS = 0.25


@dataclass
class _Active:
    """A trial under way. Its seeds run one after another."""

    trial: optuna.Trial
    runs: list[sweep.Trial]
    scores: list[float] = field(default_factory=list)  # of the seeds that have finished
    process: subprocess.Popen | None = None
    reported: int = -1


class Search:
    """A trial's score is the mean, over its seeds, of the last evaluation's `run.stop_metric`."""

    def __init__(
        self, source: str, overrides: Sequence[str], ranges: Sequence[str], grid: Sequence[str], seeds: int, out: Path
    ) -> None:
        self._source, self._overrides, self._seeds, self._out = source, list(overrides), seeds, out
        choices = [
            (axis[0].partition("=")[0], [text.partition("=")[2] for text in axis]) for axis in map(sweep.axis, grid)
        ]
        self._space = dict([*map(_range, ranges), *((key, CategoricalDistribution(texts)) for key, texts in choices)])
        if len(self._space) < len(ranges) + len(grid) or {"run.seed", "run.dir"} & self._space.keys():
            raise InputError("A search sets run.dir and run.seed itself, and takes each key once.")

    def ends(self) -> list[Config]:
        """The configs at the ends of the ranges, and with each choice, which must all pass a run's checks."""
        values = {key: getattr(one, "choices", None) or (one.low, one.high) for key, one in self._space.items()}  # type: ignore[attr-defined]
        first = {key: each[0] for key, each in values.items()}
        points = [first, *(first | {key: value} for key, each in values.items() for value in each[1:])]
        return [self._runs(0, point)[0].config for point in points]

    def run(self, trials: int, parallel: int, prune: bool) -> int:
        """Go on until `trials` have ended, and return the exit status."""
        with RunFolder(make_folder(self._out)), StopSignals() as signals:  # its lock keeps a second search out
            study = self._study(prune)
            unfinished = [optuna.Trial(study, one._trial_id) for one in study.get_trials(states=[TrialState.RUNNING])]
            active: list[_Active] = []
            try:
                while signals.received is None and (active or unfinished or len(study.get_trials(False)) < trials):
                    if len(active) < parallel and (unfinished or len(study.get_trials(False)) < trials):
                        active.append(self._begin(unfinished.pop(0) if unfinished else study.ask()))
                    active = [one for one in active if self._advance(study, one)]
                    time.sleep(POLL_SECONDS)
            finally:
                sweep.stop([one.process for one in active if one.process])
            if signals.received is not None:
                return sweep.interrupted(signals.received)
        if not study.get_trials(False, [TrialState.COMPLETE]):
            print(f"No trial finished. Their logs are in {self._out}.", flush=True)
            return 1
        best = study.best_trial
        self._write_best(study)
        print(f"The best is trial {best.number}, with {best.value:.4g}: {' '.join(_words(best.params))}")
        print(f"Its config is {self._out / 'best.yaml'}.", flush=True)
        return 0

    def _study(self, prune: bool) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal, path = optuna.storages.journal, self._out / "study.log"
        path.with_suffix(".log.lock").unlink(missing_ok=True)  # a search that was killed may have left it
        config = self.ends()[0]
        study = optuna.create_study(
            storage=journal.JournalStorage(journal.JournalFileBackend(str(path))),
            pruner=optuna.pruners.MedianPruner(STARTUP_TRIALS, int(WARM_UP * config.run.env_steps))
            if prune
            else optuna.pruners.NopPruner(),
            study_name="sweep",
            direction="maximize",
            load_if_exists=True,
        )
        # A restart that had the same seed would draw the first trials again.
        seed = (config.run.seed + len(study.get_trials(False))) % 2**32
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=seed)
        self._refuse_another_search(study, config)
        return study

    def _refuse_another_search(self, study: optuna.Study, config: Config) -> None:
        """The study keeps what it was begun with, as its scores compare only with those of the same search."""
        ranges = {key: _describe(one) for key, one in self._space.items()} | {"--seeds": str(self._seeds)}
        if "began" not in study.user_attrs:
            study.set_user_attr("began", {"ranges": ranges, "config": dump(config)})
        began, what = study.user_attrs["began"], f"{self._out} holds a search"
        sweep.refuse_changes(what, began["ranges"], ranges, ())
        earlier = validate(Config, yaml.safe_load(began["config"]), origin=str(self._out / "study.log"))
        before, now = (sweep.settings_of(one) | {"run.env_steps": str(one.run.env_steps)} for one in (earlier, config))
        sweep.refuse_changes(what, before, now, sweep.MAY_CHANGE)

    def _runs(self, number: int, params: dict[str, Any]) -> list[sweep.Trial]:
        folder = str(self._out / f"trial-{number}")
        return sweep.plan(self._source, [*self._overrides, *_words(params)], (), self._seeds, folder)

    def _begin(self, trial: optuna.Trial) -> _Active:
        params = {key: _suggest(trial, key, one) for key, one in self._space.items()}  # a resumed trial keeps its own
        print(f"Trial {trial.number}: {' '.join(_words(params))}", flush=True)
        try:
            return _Active(trial, self._runs(trial.number, params))
        except InputError as error:  # values that suit alone may not suit together
            print(error, flush=True)
            return _Active(trial, [])

    def _advance(self, study: optuna.Study, one: _Active) -> bool:
        """Start the trial's next run, or look at the one that is going. Returns False once the trial has ended."""
        if not one.runs:
            return self._end(study, one, TrialState.FAIL)
        run = one.runs[len(one.scores)]
        if (not one.process or one.process.poll()) and RunFolder(str(run.config.run.dir)).in_use():
            one.process = None  # the run has outlived a search that was killed, and is waited for
            return True
        one.process = one.process or sweep.start(run, self._out / f"trial-{one.trial.number}")
        status, points = one.process.poll(), _scores(run.config)
        for progress, score in points:
            if (step := len(one.scores) * run.config.run.env_steps + progress) > one.reported:
                one.reported = step
                if step not in study.trials[one.trial.number].intermediate_values:
                    one.trial.report(statistics.fmean([*one.scores, score]), step)
        if points and (status == 0 or (status == STOPPED_EARLY and run.config.run.max_seconds)):
            one.scores.append(points[-1][1])
            one.process = None
            if len(one.scores) == len(one.runs):
                return self._end(study, one, TrialState.COMPLETE)
        elif status is not None:
            return self._end(study, one, TrialState.FAIL)
        return not one.trial.should_prune() or self._end(study, one, TrialState.PRUNED)

    def _end(self, study: optuna.Study, one: _Active, state: TrialState) -> bool:
        sweep.stop([one.process] if one.process else [])
        score = statistics.fmean(one.scores) if state is TrialState.COMPLETE else None
        study.tell(one.trial, score, state)
        how = "failed" if state is TrialState.FAIL else "was stopped early" if score is None else f"scored {score:.4g}"
        print(f"Trial {one.trial.number} {how}.", flush=True)
        if score is not None:
            self._write_best(study)
        return False

    def _write_best(self, study: optuna.Study) -> None:
        best = study.best_trial
        config = load_config(self._source, [*self._overrides, *_words(best.params)]).with_absolute_paths()
        replace_file(
            self._out / "best.yaml", f"# Trial {best.number}, which scored {best.value:.6g}.\n{dump(config)}".encode()
        )


def _scores(config: Config) -> list[tuple[int, float]]:
    """A run's evaluations so far, each with its step."""
    if (columns := read_scores(RunFolder(str(config.run.dir)).scores)) is None:
        return []
    steps, scores = columns["updates" if config.offline else "env_steps"], columns[f"eval_{config.run.stop_metric}"]
    return [(int(step), float(score)) for step, score in zip(steps, scores, strict=True) if math.isfinite(score)]


def _range(text: str) -> tuple[str, BaseDistribution]:
    """Read `key=low..high` or `key=log:low..high`. Two whole numbers give whole numbers."""
    found = re.fullmatch(r"\s*([^=\s]+)\s*=\s*(log:)?(.+?)\.\.(.+)", text)
    ends: list[Any] = [read_scalar(text.strip()) for text in found.group(3, 4)] if found else [None, None]
    low, high = ends
    if not found or not all(type(end) in (int, float) and math.isfinite(end) for end in (low, high)) or low >= high:
        raise InputError(
            f"--range must be written key=low..high or key=log:low..high, with low below high, not {text!r}."
        )
    if found[2] and low <= 0:
        raise InputError(f"--range {text} is logarithmic, so it must start above 0.")
    kind = IntDistribution if type(low) is type(high) is int else FloatDistribution
    return found[1], kind(low, high, log=bool(found[2]))


def _describe(space: BaseDistribution) -> str:
    """A range or the choices, as on the command line."""
    if isinstance(space, IntDistribution | FloatDistribution):
        return f"{'log:' * space.log}{space.low}..{space.high}"
    assert isinstance(space, CategoricalDistribution)
    return ",".join(map(str, space.choices))


def _suggest(trial: optuna.Trial, key: str, space: BaseDistribution) -> Any:
    if isinstance(space, IntDistribution):
        return trial.suggest_int(key, space.low, space.high, log=space.log)
    if isinstance(space, FloatDistribution):
        return trial.suggest_float(key, space.low, space.high, log=space.log)
    assert isinstance(space, CategoricalDistribution)
    return trial.suggest_categorical(key, space.choices)


def _words(params: dict[str, Any]) -> list[str]:
    return [f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}" for key, value in params.items()]
