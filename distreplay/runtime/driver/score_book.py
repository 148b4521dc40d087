"""What a run keeps of its evaluations: the rows of eval.csv, and the best policy."""

import contextlib
import logging
import tempfile
from pathlib import Path
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.errors import CorruptError
from distreplay.files import exists, make_synced_folder, move_aside, read_bytes, replace_file
from distreplay.loops.messages import Score
from distreplay.metrics.table import append_row, as_table, sound_rows
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.driver.counters import Counters
from distreplay.weights import pack_weights, read_weights

log = logging.getLogger(__name__)


class ScoreBook:
    """It takes over what earlier starts left. `scored_at` is the run's progress at the last row of those."""

    def __init__(self, setup: Setup, folder: RunFolder, counters: Counters) -> None:
        self._setup = setup
        self._config = setup.config
        self._folder = folder
        self._counters = counters
        self.scored_at = self._take_over_rows()
        self._best = self._take_over_best()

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
        try:
            append_row(self._folder.scores, row)
            counters.evaluations += 1
            if self._best is None or self._rank(row) >= self._rank(self._best):
                about = {"score": row, "updates": weights.updates, "env_steps": row["env_steps"]}
                self._write_best(pack_weights(weights.arrays, {**self._setup.about_agent, **about}))
                self._best = row
        except OSError as error:
            log.error("The evaluation at step %d was NOT saved: %s.", step, error)

    def _write_best(self, file: bytes) -> None:
        replace_file(self._folder.best, file)
        self._folder.hold_files()
        make_synced_folder(self._folder.checkpoints)
        replace_file(self._folder.spare_best, file)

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
            copy = _copy_aside(path, data, self._folder.aside)
            replace_file(path, table)
            log.warning("%s keeps %d rows, up to where the run goes on. It was as in %s.", path, len(rows), copy)
        counters.evaluations = max(counters.evaluations, len(rows))
        return max([saved, *(int(row[axis]) for row in rows)])

    def _take_over_best(self) -> dict[str, Any] | None:
        """Return the best policy's row. One that is torn or missing is restored from its spare."""
        folder = self._folder
        best = self._row_in(folder.best)
        spare = self._row_in(folder.spare_best)
        if spare and (best is None or self._rank(spare) > self._rank(best)):
            if best:
                move_aside(folder.best, folder.aside)
            replace_file(folder.best, read_bytes(folder.spare_best))
            log.warning("%s is restored from its spare copy.", folder.best)
            return spare
        if best and best != spare:
            with contextlib.suppress(OSError):
                self._write_best(read_bytes(folder.best))
        return best

    def _row_in(self, path: Path) -> dict[str, Any] | None:
        """Return the row of a policy's file, or None if that is missing. A torn one is moved aside."""
        if not exists(path):
            return None
        try:
            return read_weights(path)[1]["score"]
        except CorruptError as error:
            log.warning("%s It is kept as %s.", error, move_aside(path, self._folder.aside))
            return None

    def _rank(self, row: dict[str, Any]) -> tuple[float, float]:
        return row[f"eval_{self._config.run.stop_metric}"] or 0.0, row["eval_return"]


def _copy_aside(path: Path, data: bytes, aside: Path) -> Path:
    """Keep a file's content under its name in `aside`, while the file itself stays in place."""
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        replace_file(Path(scratch, path.name), data)
        return move_aside(Path(scratch, path.name), aside)
