"""What a run keeps of its evaluations: the rows of eval.csv, and the best policy."""

import logging
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.errors import CorruptError
from distreplay.files import replace_file
from distreplay.loops.messages import Score
from distreplay.metrics.table import append_row, keep_rows
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.driver.counters import Counters
from distreplay.weights import pack_weights, read_weights

log = logging.getLogger(__name__)


class ScoreBook:
    def __init__(self, setup: Setup, folder: RunFolder, counters: Counters) -> None:
        self._setup = setup
        self._config = setup.config
        self._folder = folder
        self._counters = counters
        keep_rows(folder.scores, counters.evaluations)
        self.scored_at: int = (counters.last_score or {}).get("updates" if self._config.offline else "env_steps", 0)
        self._best: dict[str, Any] | None = None
        if folder.best.exists():
            try:
                self._best = read_weights(folder.best)[1]["score"]
            except CorruptError as error:
                log.warning("%s The next evaluation will replace it.", error)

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
                about = {**self._setup.about_agent, "score": row, "updates": weights.updates}
                replace_file(self._folder.best, pack_weights(weights.arrays, {**about, "env_steps": row["env_steps"]}))
                self._best = row
        except OSError as error:
            log.error("The evaluation at step %d was NOT saved: %s.", step, error)

    def _rank(self, row: dict[str, Any]) -> tuple[float, float]:
        return row[f"eval_{self._config.run.stop_metric}"] or 0.0, row["eval_return"]
