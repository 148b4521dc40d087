"""The snapshots that wait to be evaluated, and what is done with their scores."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial

from distreplay.checks.preflight import Setup
from distreplay.checks.trial_steps import no_success
from distreplay.collecting.messages import Score
from distreplay.core.snapshot import Snapshot
from distreplay.runtime.driver.actor_pool import ManagedActor
from distreplay.runtime.driver.actor_scores import ActorScores, LaterEpisodes
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.fresh_scores import FreshScores, Series
from distreplay.runtime.driver.reporting import Reporter
from distreplay.runtime.driver.score_book import ScoreBook
from distreplay.runtime.driver.shared_weights import SharedWeights
from distreplay.runtime.roles import EvaluatorRole

CLIP_FRAMES, CLIP_SIDE = 200, 128
SLICE_SECONDS = 1.0  # of one call to an evaluator, so that a hung env can be told from a long evaluation
MAX_WAITING, MAX_WAIT_SECONDS = 16, 60.0  # past either, the oldest snapshot gives way to newer ones
FALLING_BEHIND = "evaluations are falling behind. Raise eval.workers or eval.every_steps"
AWAITS_TURN = "a newer one is due before the exclusive env has finished its episodes. Raise eval.every_steps"

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Evaluation:
    step: int
    snapshot: Snapshot
    final: bool
    added: float = field(default_factory=time.monotonic)
    score: Score | None = None
    later: LaterEpisodes | None = None  # with which outside actors confirm it


@dataclass(eq=False)
class Batch:
    """Some episodes of a confirmation or a test."""

    series: Series
    seeds: list[int]


class EvalQueue:
    """Hands snapshots to the evaluators while training goes on, and records their scores in step order.

    Fresh episodes go ahead of evaluations, and no score is recorded until the confirmation of the last has ended.
    """

    def __init__(
        self, setup: Setup, book: ScoreBook, counters: Counters, reporter: Reporter, frozen: SharedWeights
    ) -> None:
        self.book = book
        self._frozen = frozen
        self._counters = counters
        self._reporter = reporter
        self.fresh = FreshScores(setup, book, counters, reporter)
        self._config = config = setup.config
        self.pending: deque[Evaluation] = deque()  # waiting, under way, or scored ahead of an earlier one
        self._under_way: dict[ManagedActor, Evaluation | Batch] = {}
        every, progress = config.eval.every_steps, counters.progress(config.offline)
        self.scored_final = counters.finished and progress >= config.run.env_steps
        scored = book.scored_at
        # A resumed run makes up at once for an evaluation that its stop cut off.
        self.next_step = progress if scored // every < progress // every else (progress // every + 1) * every
        self.actor_scores: ActorScores | None = None  # which take the evaluators' place, with outside actors alone

    @property
    def busy(self) -> bool:
        return bool(self.pending or self.fresh.series)

    def add(self, step: int, snapshot: Snapshot, final: bool = False) -> None:
        self.next_step = (step // self._config.eval.every_steps + 1) * self._config.eval.every_steps
        for waiting in self._waiting() if self._config.takes_turns else ():
            self._skip(waiting, AWAITS_TURN)
        if not self._config.outside_only:
            self.pending.append(Evaluation(step, snapshot, final))
        elif final:
            has_score = bool(self._counters.last_score or self.pending)
            score = self.actor_scores.final(has_score) if self.actor_scores else None
            if score:
                self.add_score(step, score, final)
            else:
                self.scored_final = not self.pending  # or else the driver asks again, once those are recorded
        if len(queued := self._waiting()) > MAX_WAITING and not self._config.offline:
            self._skip(queued[0], FALLING_BEHIND)

    def add_score(self, step: int, score: Score, final: bool = False, later: LaterEpisodes | None = None) -> None:
        """Queue a score that outside actors have given."""
        assert score.weights
        self.pending.append(Evaluation(step, Snapshot.of(score.weights), final, score=score, later=later))

    def dispatch(self, evaluators: list[ManagedActor[EvaluatorRole]]) -> None:
        for evaluator in evaluators:
            if not evaluator.running or evaluator in self._under_way:
                continue
            begun = partial(self._begun, evaluator)
            series = self.fresh.series
            if series and series.batches:
                seeds = series.batches.popleft()
                self._under_way[evaluator] = Batch(series, seeds)
                evaluator.send(begun, EvaluatorRole.begin, self._frozen.snapshot_of(series.weights), 0, None, seeds)
            elif evaluation := self._next():
                self._under_way[evaluator] = evaluation
                number = self._counters.evaluations + self.pending.index(evaluation)
                frames = CLIP_FRAMES * (evaluation.final or number % self._config.eval.video_every == 0)
                evaluator.send(begun, EvaluatorRole.begin, evaluation.snapshot, frames, CLIP_SIDE, None)

    def begin_test(self) -> None:
        """Give up the evaluations that are left, and have the best policy tested."""
        self.pending.clear()
        self.fresh.test()

    def drop(self, evaluator: ManagedActor) -> None:
        """Put a lost evaluator's work back in the queue."""
        work = self._under_way.pop(evaluator, None)
        if isinstance(work, Batch):
            work.series.batches.appendleft(work.seeds)

    def record_next(self) -> None:
        """Record the earliest evaluation, if it has its score."""
        self.fresh.take_from_actors()
        if self.fresh.series or self._counters.solved(self._config):
            return
        if self.pending and (score := self.pending[0].score):
            evaluation = self.pending.popleft()
            self._record(evaluation.step, score)
            self.scored_final = evaluation.final
            self._reporter.scored(evaluation.step, score)
            if self._counters.awaits_verdict(self._config) and (evaluation.later or not self._config.outside_only):
                assert score.weights and self._counters.last_score
                self.fresh.confirm(score.weights, self._counters.last_score, evaluation.later)

    def _waiting(self) -> list[Evaluation]:
        return [one for one in self.pending if one.score is None and one not in self._under_way.values()]

    def _next(self) -> Evaluation | None:
        waiting, late = self._waiting(), time.monotonic() - MAX_WAIT_SECONDS
        by_age = self._config.runtime.mode != "serial" and not self._config.offline
        while by_age and len(waiting) > 1 and waiting[0].added < late:
            self._skip(waiting.pop(0), FALLING_BEHIND)
        return waiting[0] if waiting else None

    def _skip(self, evaluation: Evaluation, why: str) -> None:
        self.pending.remove(evaluation)
        self._counters.skipped_evaluations += 1
        if self._counters.skipped_evaluations.bit_count() == 1:  # the 1st, 2nd, 4th, 8th…
            count = self._counters.skipped_evaluations
            log.warning("The evaluation at step %d is skipped (%d so far), as %s.", evaluation.step, count, why)

    def _begun(self, evaluator: ManagedActor[EvaluatorRole], has_weights: bool) -> None:
        work = self._under_way[evaluator]
        if has_weights or not self._is_wanted(work):
            self._advanced(evaluator, None)
        else:
            assert isinstance(work, Evaluation)  # the weights of a batch travel with the call
            del self._under_way[evaluator]
            self._skip(work, "its weights were lost with the learner's node")

    def _played(self, evaluator: ManagedActor[EvaluatorRole], score: Score | None) -> None:
        evaluator.has_stepped = True
        self._advanced(evaluator, score)

    def _advanced(self, evaluator: ManagedActor[EvaluatorRole], score: Score | None) -> None:
        work = self._under_way[evaluator]
        if not self._is_wanted(work):
            del self._under_way[evaluator]
        elif score is None:
            seconds = min(SLICE_SECONDS, self._config.workers.hang_seconds / 4)
            evaluator.send(partial(self._played, evaluator), EvaluatorRole.advance, seconds)
        elif isinstance(work, Batch):
            del self._under_way[evaluator]
            if score.absurd:
                log.warning("%s The fresh episodes went on without that reading.", score.absurd)
            self.fresh.add(score.outcomes)
        else:
            del self._under_way[evaluator]
            assert score.weights
            work.score = replace(score, weights=self._frozen.whole(score.weights))

    def _is_wanted(self, work: Evaluation | Batch) -> bool:
        return work.series is self.fresh.series if isinstance(work, Batch) else work in self.pending

    def _record(self, step: int, score: Score) -> None:
        if self._config.run.stop_metric == "success" and score.success is None:
            raise no_success(self._config.env.id)
        if score.absurd:
            log.warning("%s The evaluation at step %d went on without that reading.", score.absurd, step)
        self.book.record(step, score)
