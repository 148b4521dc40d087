"""What a run keeps of its evaluations: the rows of eval.csv, and the best policy."""

import contextlib
import logging
import os
from pathlib import Path

from distreplay.checkpoint.folder import RunFolder
from distreplay.checks.preflight import Setup
from distreplay.collecting.messages import Score
from distreplay.core.files import copy_aside, exists, read_bytes, replace_file
from distreplay.core.intervals import Estimate
from distreplay.core.snapshot import Weights
from distreplay.core.weights import pack_weights
from distreplay.metrics.table import append_row, as_table, sound_rows
from distreplay.runtime.driver.best_policy import BestPolicy, Row
from distreplay.runtime.driver.counters import Counters

log = logging.getLogger(__name__)


class ScoreBook:
    """It takes over what earlier starts left. `scored_at` is the run's progress at the last row of those."""

    def __init__(self, setup: Setup, folder: RunFolder, counters: Counters) -> None:
        self._setup = setup
        self._config = setup.config
        self._folder = folder
        self._counters = counters
        self._unsaved_rows: list[Row] = []
        self.scored_at = self._take_over_rows()
        self.best = BestPolicy(folder, self._config.run.stop_metric)
        if counters.verdict and counters.verdict["confirmed"] not in (None, self.best.row):
            counters.verdict = None  # the policy that it is about has been lost, or replaced since

    def record(self, step: int, score: Score) -> None:
        """Add a row for `score`, and keep its weights if they are the best so far."""
        counters = self._counters
        weights = score.weights
        assert weights
        row = {
            "env_steps": 0 if self._config.offline else step,
            "updates": weights.updates,
            "seconds": round(counters.seconds, 2),
            "eval_return": score.mean_return,
            "eval_success": score.success,
            "eval_length": score.mean_length,
            **score.per_agent,
        }
        counters.last_score = row
        counters.verdict = None
        counters.evaluations += 1
        self._unsaved_rows.append(row)
        if self.best.yields_to(row):
            self._take(row, weights)
        if error := self.save():
            log.error("The evaluation at step %d was NOT saved: %s. The run keeps trying.", step, error)

    def make_best(self, row: Row, weights: Weights) -> None:
        """Put a confirmed policy in the place of any that had more luck in its evaluation."""
        if row != self.best.row:
            self._take(row, weights)
            self.save()

    def record_test(self, test: Estimate) -> None:
        self.best.add_test(test)
        self.save()

    def save(self) -> OSError | None:
        """Write what the folder still lacks, as after a full disk. Returns the error if that fails."""
        try:
            while self._unsaved_rows:
                _append_whole(self._folder.scores, self._unsaved_rows[0])
                del self._unsaved_rows[0]
            self.best.save()
        except OSError as error:
            return error
        return None

    def _take(self, row: Row, weights: Weights) -> None:
        about = {"score": row, "updates": weights.updates, "env_steps": row["env_steps"]}
        self.best.take(row, pack_weights(weights.arrays, {**self._setup.about_agent, **about}))

    def _take_over_rows(self) -> int:
        """Keep the rows up to where the run goes on. If there are others, or torn ones, the file is set aside."""
        counters = self._counters
        axis = "updates" if self._config.offline else "env_steps"
        progress = counters.progress(self._config.offline)
        saved = (counters.last_score or {}).get(axis, 0)
        path = self._folder.scores
        if not exists(path):
            return saved
        data = read_bytes(path)
        rows = [row for row in sound_rows(data) if int(row[axis]) <= saved or int(row[axis]) < progress]
        if (table := as_table(rows)) != data:
            copy = copy_aside(path, data, self._folder.aside)
            replace_file(path, table)
            log.warning("%s keeps %d rows, up to where the run goes on. It was as in %s.", path, len(rows), copy)
        counters.evaluations = max(counters.evaluations, len(rows))
        return max([saved, *(int(row[axis]) for row in rows)])


def _append_whole(path: Path, row: Row) -> None:
    """A part of a row would spoil the next one, so a write that fails is undone."""
    size = path.stat().st_size if path.exists() else 0
    try:
        append_row(path, row)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise
