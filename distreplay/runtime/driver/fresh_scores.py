"""Scores from episodes that no policy has played: the confirmation of a stop, and the test of the best policy.

Evaluations choose among policies, and a confirmation chooses when to stop, so both flatter what they chose. The test
has episodes of its own, which choose nothing.
"""

import math
import secrets
import statistics
from collections import deque
from dataclasses import dataclass, field

from distreplay.checks.preflight import Setup
from distreplay.core.intervals import estimate, standard_error, values_of
from distreplay.core.scorer import Outcome
from distreplay.core.snapshot import Weights
from distreplay.runtime.driver.actor_scores import LaterEpisodes
from distreplay.runtime.driver.best_policy import Row
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.reporting import Reporter
from distreplay.runtime.driver.score_book import ScoreBook

MOST_BATCHES = 10  # of one series, which the evaluators share
FEWEST_TO_REFUTE = 10  # episodes, before a confirmation may end early


def clears(values: list[float], goal: float, attempt: int) -> bool:
    """Whether the mean is above the goal by a margin: one standard error at a run's first attempt, 2.4 at its tenth.

    Without one that grows, a policy just short of the goal would pass sooner or later. Equal values need none.
    """
    margin = math.sqrt(1 + 2 * math.log(attempt)) * standard_error(values)
    return statistics.mean(values) - margin >= goal


@dataclass(eq=False)
class Series:
    """The fresh episodes of one policy."""

    weights: Weights
    row: Row  # of that policy's evaluation
    is_test: bool
    from_actors: LaterEpisodes | None  # None: evaluators play them
    batches: deque[list[int]]  # the seeds that no evaluator has taken
    outcomes: list[Outcome] = field(default_factory=list)


class FreshScores:
    """It has one `series` under way at most. Its owner has that played, and passes the outcomes to `add`."""

    def __init__(self, setup: Setup, book: ScoreBook, counters: Counters, reporter: Reporter) -> None:
        self._config = setup.config
        self._wanted = setup.config.confirm_episodes
        self._book = book
        self._counters = counters
        self._reporter = reporter
        # An earlier start that had a policy to score may have used more seeds than any checkpoint knows of.
        self._seeds = setup.seed("fresh", secrets.randbits(64) if book.best.row else 0)
        self.series: Series | None = None
        if book.best.row and counters.awaits_verdict(self._config) and not self._config.outside_only:
            self.confirm(book.best.weights(), book.best.row)

    def confirm(self, weights: Weights, row: Row, from_actors: LaterEpisodes | None = None) -> None:
        """Begin to find out whether a policy that has reached `run.stop_at` does so again."""
        self._counters.confirmations += 1
        self._begin(weights, row, False, from_actors)

    def test(self, from_actors: LaterEpisodes | None = None) -> None:
        """Begin the best policy's test, unless it has had one. Any confirmation is given up."""
        best = self._book.best
        self.series = None
        if best.row and best.lacks_test(self._wanted):
            self._begin(best.weights(), best.row, True, from_actors)

    def add(self, outcomes: list[Outcome]) -> None:
        series = self.series
        assert series
        series.outcomes += outcomes
        complete = len(series.outcomes) >= self._wanted
        if not series.is_test and (complete or self._is_hopeless(series)):
            self._judge(series, complete)
        elif complete:
            self.series = None
            self._book.record_test(estimate(series.outcomes))
            self._reporter.tested(estimate(series.outcomes))

    def take_from_actors(self) -> None:
        """Count the episodes that outside actors have played, and give the series up if no more will come."""
        while self.series and (later := self.series.from_actors):
            if later.outcomes:
                self.add([later.outcomes.popleft()])
            elif later.over:
                self.series = None
            else:
                return
            later.over |= self.series is None

    def progress(self) -> str:
        """Describe the series under way, for the progress line."""
        if not self.series:
            return ""
        what = "testing the best policy" if self.series.is_test else "confirming run.stop_at"
        return f"{what}: {len(self.series.outcomes):,} of {self._wanted:,} episodes"

    def _begin(self, weights: Weights, row: Row, is_test: bool, from_actors: LaterEpisodes | None) -> None:
        seeds = self._seeds.spawn(1)[0].generate_state(self._wanted).tolist()
        episodes = self._config.eval.episodes
        size = episodes * math.ceil(self._wanted / (MOST_BATCHES * episodes))
        if self._config.takes_turns:  # all of its envs step, however few of them play
            size = max(size, self._config.workers.envs)
        batches = deque(seeds[first : first + size] for first in range(0, len(seeds), size))
        self.series = Series(weights, row, is_test, from_actors, batches)

    def _is_hopeless(self, series: Series) -> bool:
        """Whether the goal is above the whole confidence interval already. Giving up early causes no false stop."""
        if len(series.outcomes) < FEWEST_TO_REFUTE:
            return False
        run = self._config.run
        interval = estimate(series.outcomes)[f"{run.stop_metric}_interval"]
        return interval is not None and interval[1] < run.stop_at

    def _judge(self, series: Series, complete: bool) -> None:
        run = self._config.run
        assert run.stop_at is not None
        values = values_of(series.outcomes, run.stop_metric)
        confirmed = complete and clears(values, run.stop_at, self._counters.confirmations)
        self.series = None
        if confirmed:
            self._book.make_best(series.row, series.weights)
        self._counters.verdict = {
            "goal": run.stop_at,
            "episodes": self._wanted,
            "confirmed": series.row if confirmed else None,
        }
        self._reporter.judged(confirmed, estimate(series.outcomes))
        if confirmed and series.from_actors:  # they cannot be given this policy again, once they have a newer one
            self.test(series.from_actors)
