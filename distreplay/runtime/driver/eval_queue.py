"""The queue of policies to evaluate, and what is done with their scores."""

from __future__ import annotations

import logging
from collections import deque
from dataclasses import dataclass
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.errors import CorruptError
from distreplay.files import replace_file
from distreplay.loops.messages import Score, Weights
from distreplay.metrics.table import append_row, keep_rows
from distreplay.rpc import Reply
from distreplay.runtime.backends import SLICE_SECONDS, Backend
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.checks.trial_steps import no_success
from distreplay.runtime.driver.actor_pool import Member
from distreplay.runtime.driver.counters import Counters
from distreplay.weights import pack_weights, read_weights

CLIP_FRAMES, CLIP_SIDE = 200, 128

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    step: int
    weights: Reply
    final: bool


class EvalQueue:
    def __init__(self, setup: Setup, folder: RunFolder, counters: Counters, backend: Backend) -> None:
        self._setup, self._folder, self._counters, self._backend = setup, folder, counters, backend
        self._config = config = setup.config
        self.queue: deque[Entry] = deque()
        keep_rows(folder.scores, counters.evaluations)
        every, scored = config.eval.every_steps, counters.last_score or {}
        last = scored.get("updates" if config.offline else "env_steps", 0)
        self.next_step = max(last // every + 1, counters.progress(config.offline) // every) * every
        self._best: dict[str, Any] | None = None
        if folder.best.exists():
            try:
                self._best = read_weights(folder.best)[1]["score"]
            except CorruptError as error:
                log.warning("%s The next evaluation will replace it.", error)

    def add(self, step: int, weights: Reply, final: bool = False) -> None:
        self.queue.append(Entry(step, weights, final))
        self.next_step = (step // self._config.eval.every_steps + 1) * self._config.eval.every_steps

    def dispatch(self, evaluator: Member) -> None:
        if not self.queue or not evaluator.ready or evaluator.calls:
            return
        entry = self.queue[0]
        if evaluator.life.given is not entry:
            evaluator.life.given = entry
            films = entry.final or self._counters.evaluations % self._config.eval.video_every == 0
            evaluator.send("begin", self._backend.forward(entry.weights), CLIP_FRAMES * films, CLIP_SIDE)
        evaluator.send("advance", SLICE_SECONDS if self._backend.remote else 5.0)

    def record(self, score: Score) -> int:
        """Returns the step that the score belongs to."""
        entry, counters, config = self.queue.popleft(), self._counters, self._config
        if config.run.stop_metric == "success" and score.success is None:
            raise no_success(config.env.id)
        weights: Weights = entry.weights.result()
        row = {
            "env_steps": 0 if config.offline else entry.step,
            "updates": weights.updates,
            "seconds": round(counters.seconds, 2),
            "eval_return": score.mean_return,
            "eval_success": score.success,
            "eval_length": score.mean_length,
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
            log.error("The evaluation at step %d was NOT saved: %s.", entry.step, error)
        return entry.step

    def _rank(self, row: dict[str, Any]) -> tuple[float, float]:
        return row[f"eval_{self._config.run.stop_metric}"] or 0.0, row["eval_return"]
