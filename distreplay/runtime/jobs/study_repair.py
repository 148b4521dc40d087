"""Opening a search's log, so that a torn line costs only itself.

Optuna numbers trials by their place in its journal, and stops at a line that it cannot use. So each start sorts the
sound lines by trial, and writes the journal anew. What a trial's lines lack, and whatever a line with no checksum
says, is taken from the trial's runs: its settings from their configs, and its score from their checkpoints.
"""

import contextlib
import logging
import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum
from pathlib import Path
from typing import Any

import yaml
from optuna.distributions import CategoricalDistribution, distribution_to_json, json_to_distribution
from optuna.study import StudyDirection
from optuna.trial import TrialState

from distreplay.config.reader import dump, read_config, validate
from distreplay.config.schema import Config
from distreplay.core.errors import InputError, Unreadable
from distreplay.core.files import list_folder, make_synced_folder, move_aside, read_bytes, write_data
from distreplay.metrics.curves import flat_settings
from distreplay.replay.journal.folder import ASIDE
from distreplay.runtime.jobs import sweep
from distreplay.runtime.jobs.search_space import Params, SearchSpace, describe, final_score, is_finished, words
from distreplay.runtime.jobs.study_log import Record, StudyLog, read_lines

STUDY, LOG = "sweep", "study.log"
_MISSHAPEN = AttributeError, IndexError, KeyError, TypeError, ValueError, yaml.YAMLError

log = logging.getLogger(__name__)


class Op(IntEnum):
    """The kinds of line in Optuna's journal that a search writes."""

    CREATE_STUDY = 0
    STUDY_ATTRIBUTE = 2
    CREATE_TRIAL = 4
    PARAM = 5
    END = 6
    REPORT = 7


@dataclass
class _Trial:
    """What the log says of a trial."""

    params: dict[str, float] = field(default_factory=dict)  # as Optuna stores them: a choice by its index
    reports: dict[int, float] = field(default_factory=dict)  # scores by step
    state: TrialState = TrialState.RUNNING
    score: float | None = None
    ended: str = ""
    checked: bool = True  # whether all of its lines had a checksum


def open_log(space: SearchSpace) -> StudyLog:
    """Return the log in the search's folder, mended if need be. Raises InputError if it is another search's."""
    return _Repair(space).open()


class _Repair:
    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._path = space.out / LOG
        self._now = datetime.now().astimezone().isoformat()
        self._began: dict[str, Any] | None = None  # the ranges and the config
        self._began_checked = False
        self._ranges: dict[str, set[str]] = defaultdict(set)  # of each key, as the trials' lines give them
        self._starts: list[str] = []
        self._trials: dict[int, _Trial] = defaultdict(_Trial)
        self._count = 0  # of trials
        self._faults: list[str] = []

    def open(self) -> StudyLog:
        self._read()
        self._refuse_another_search()
        began = {"ranges": self._space.described(), "config": dump(self._space.ends()[0])}
        records = [
            _record(Op.CREATE_STUDY, study_name=STUDY, directions=[StudyDirection.MAXIMIZE.value]),
            _record(Op.STUDY_ATTRIBUTE, study_id=0, user_attr={"began": began}),
        ]
        for number in range(self._count):
            records += self._records_of(number, self._mended(number))
        if self._faults:
            self._report()
        return StudyLog(self._path, records)

    def _read(self) -> None:
        lines = read_lines(self._path)
        self._faults += [f"line {number} is torn" for number in lines.torn]
        for records, checked in (lines.unchecked, False), (lines.checked, True):
            for record in records:
                try:
                    self._take(record, checked)
                except _MISSHAPEN:
                    self._faults.append("a line is not as a search writes it")
        folders = (re.fullmatch(r"trial-(\d{1,4})", path.name) for path in list_folder(self._space.out))
        numbers = [int(found[1]) for found in folders if found]
        numbers += [record["trial_id"] for record in lines.checked if "trial_id" in record]
        self._count = max(len(self._starts), max(numbers, default=-1) + 1)

    def _take(self, record: Record, checked: bool) -> None:
        op = Op(record["op_code"])
        if op is Op.STUDY_ATTRIBUTE:
            self._began = record["user_attr"]["began"]
            self._began_checked = checked
        elif op is Op.CREATE_TRIAL:
            self._starts.append(datetime.fromisoformat(record["datetime_start"]).isoformat())
        elif op is not Op.CREATE_STUDY:
            trial = self._trials[int(record["trial_id"])]
            trial.checked &= checked
            if op is Op.PARAM:
                self._ranges[record["param_name"]].add(describe(json_to_distribution(record["distribution"])))
                trial.params[record["param_name"]] = float(record["param_value_internal"])
            elif op is Op.REPORT:
                trial.reports[int(record["step"])] = float(record["intermediate_value"])
            else:
                trial.ended = datetime.fromisoformat(record["datetime_complete"]).isoformat()
                trial.score = float(record["values"][0]) if record["values"] else None
                trial.state = TrialState(record["state"])

    def _refuse_another_search(self) -> None:
        """A trial's score compares only with those of the same search, so the log keeps what that began with."""
        has_runs = any(map(self._ran_with, range(self._count)))
        try:
            if self._compare_with_beginning() or not has_runs:
                return
        except InputError:
            if self._began_checked or not has_runs:
                raise
        self._compare_with_trials()
        self._faults.append("its settings are taken from the trials")

    def _compare_with_beginning(self) -> bool:
        """Raise InputError if the search began with other settings. Returns False if the log does not say."""
        began = self._began or {}
        try:
            ranges = dict(began["ranges"])
            earlier = validate(Config, yaml.safe_load(began["config"]), origin=str(self._path))
        except _MISSHAPEN:
            if self._began_checked:
                raise
            return False
        sweep.refuse_changes(self._what, ranges, self._space.described(), ())
        sweep.refuse_changes(self._what, _settings(earlier), _settings(self._space.ends()[0]), sweep.MAY_CHANGE)
        return True

    def _compare_with_trials(self) -> None:
        now = self._space.described()
        before = {key: now[key] if now.get(key) in seen else min(seen) for key, seen in self._ranges.items()}
        before = before or dict(now)
        before["--seeds"] = now["--seeds"]
        for number in range(self._count):
            if self._trials[number].state is TrialState.COMPLETE and self._ran_with(number):
                before["--seeds"] = str(len(self._run_folders(number)))
        sweep.refuse_changes(self._what, before, now, ())
        earlier = next(filter(None, map(self._ran_with, range(self._count))))
        planned = sweep.as_started(self._space.runs(0, self._params_in(earlier))[0].config, earlier)
        sweep.refuse_changes(self._what, _settings(earlier), _settings(planned), sweep.MAY_CHANGE)

    @property
    def _what(self) -> str:
        return f"{self._space.out} holds a search"

    def _mended(self, number: int) -> _Trial:
        trial = self._trials[number]
        params = self._logged_params(trial)
        if trial.checked and params is not None:
            return trial
        earlier = self._ran_with(number)
        if earlier is None:
            return trial if params is not None and _is_consistent(trial) else self._begun_again(number)
        ran = self._params_in(earlier)
        if params is None or words(params) != words(ran):
            self._faults.append(f"trial {number} has the settings of its run")
            trial.params = {key: one.to_internal_repr(ran[key]) for key, one in self._space.distributions.items()}
        if not trial.checked and not self._ended_as_logged(number, ran, earlier):
            self._faults.append(f"trial {number} is scored again from its runs")
            trial.state = TrialState.RUNNING
        return trial

    def _ended_as_logged(self, number: int, params: Params, earlier: Config) -> bool:
        trial = self._trials[number]
        runs = self._space.runs(number, params)
        if not _is_consistent(trial):
            return False
        if trial.state is TrialState.PRUNED:
            return not all(is_finished(run.config) for run in runs)
        if trial.state is not TrialState.COMPLETE or earlier.run.env_steps != runs[0].config.run.env_steps:
            return True  # in the second case its user has trained it further, so it has another score now
        scores = [score for run in runs if (score := final_score(run.config)) is not None]
        return len(scores) < len(runs) or statistics.fmean(scores) == trial.score

    def _begun_again(self, number: int) -> _Trial:
        """A trial whose settings are lost gets new ones, and must not meet the runs of the old."""
        if self._run_folders(number):
            moved = move_aside(self._space.folder(number), self._space.out / ASIDE)
            self._faults.append(f"trial {number} begins again, and its runs are kept in {moved}")
        return _Trial()

    def _logged_params(self, trial: _Trial) -> Params | None:
        """Return a trial's values, if the log has one for each key that is within its range."""
        params = {}
        for key, extremes in self._space.extremes().items():
            distribution = self._space.distributions[key]
            low, high = (0, len(extremes) - 1) if isinstance(distribution, CategoricalDistribution) else extremes
            if not low <= trial.params.get(key, math.nan) <= high:
                return None
            params[key] = distribution.to_external_repr(trial.params[key])
        return params

    def _params_in(self, config: Config) -> Params:
        """Return the values with which a trial's run was started."""
        settings = _all_settings(config)
        extremes = self._space.extremes()
        first = {key: values[0] for key, values in extremes.items()}

        def gives(key: str, choice: str) -> bool:
            planned = self._space.runs(0, first | {key: choice})[0].config
            chosen = _all_settings(sweep.as_started(planned, config))
            return all(settings.get(name) == chosen[name] for name in chosen if f"{name}.".startswith(f"{key}."))

        params: Params = {}
        for key, distribution in self._space.distributions.items():
            with contextlib.suppress(KeyError, StopIteration, ValueError):
                if isinstance(distribution, CategoricalDistribution):
                    params[key] = next(choice for choice in extremes[key] if gives(key, choice))
                else:
                    params[key] = _within(float(settings[key]), *extremes[key])
            if key not in params:
                raise InputError(f"{config.run.dir} holds a run with another {key}. Choose another --out.")
        return params

    def _run_folders(self, number: int) -> list[Path]:
        return [path for path in list_folder(self._space.folder(number), "seed-*") if path.is_dir()]

    def _ran_with(self, number: int) -> Config | None:
        """Return the config of one of a trial's runs, if any can be read."""
        for folder in self._run_folders(number):
            try:
                return read_config(Config, folder / "config.yaml")
            except Unreadable:
                raise
            except InputError:
                continue
        return None

    def _records_of(self, number: int, trial: _Trial) -> list[Record]:
        started = self._starts[number] if number < len(self._starts) else self._now
        records = [_record(Op.CREATE_TRIAL, study_id=0, datetime_start=started)]
        for key, distribution in self._space.distributions.items():
            if key in trial.params:
                param = {"param_value_internal": trial.params[key], "distribution": distribution_to_json(distribution)}
                records.append(_record(Op.PARAM, trial_id=number, param_name=key, **param))
        for step, score in trial.reports.items():
            records.append(_record(Op.REPORT, trial_id=number, step=step, intermediate_value=score))
        if trial.state.is_finished():
            values = None if trial.score is None else [trial.score]
            end = {"state": trial.state.value, "values": values, "datetime_complete": trial.ended}
            records.append(_record(Op.END, trial_id=number, **end))
        return records

    def _report(self) -> None:
        kept = ""
        if self._path.exists():  # it stays in place until the new one is whole
            scratch = self._space.out / f".{LOG}" / LOG
            make_synced_folder(scratch.parent)
            write_data(scratch, [read_bytes(self._path)])
            kept = f" It is kept as {move_aside(scratch, self._space.out / ASIDE)}."
            scratch.parent.rmdir()
        log.warning("%s was damaged, and is mended: %s.%s", self._path, "; ".join(dict.fromkeys(self._faults)), kept)


def _is_consistent(trial: _Trial) -> bool:
    """Whether a trial's score suits its state. Optuna gives one that was stopped early its last report."""
    if trial.state is TrialState.COMPLETE:
        return trial.score is not None and math.isfinite(trial.score)
    return trial.state is TrialState.PRUNED or trial.score is None


def _within(value: float, low: float, high: float) -> float:
    """Return a run's value as one of its range, which it may have left by rounding. Raises ValueError if it is not."""
    nearest = min(max(value, low), high)
    if not math.isclose(nearest, value, rel_tol=1e-5):
        raise ValueError
    return type(low)(nearest)


def _record(op: Op, **content: Any) -> Record:
    return {"op_code": op.value, "worker_id": "", **content}


def _settings(config: Config) -> dict[str, str]:
    return sweep.settings_of(config) | {
        "run.env_steps": str(config.run.env_steps),
        "run.stop_metric": config.run.stop_metric,
    }


def _all_settings(config: Config) -> dict[str, str]:
    return flat_settings(yaml.safe_load(dump(config)))
