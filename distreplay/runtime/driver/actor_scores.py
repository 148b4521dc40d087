"""Scores from the episodes of outside actors, each for the very weights that played them.

Shortly before an evaluation is due, the run keeps serving one policy until that has played `eval.episodes` whole
episodes. The learner goes on meanwhile. A policy that reaches `run.stop_at` is served for longer, so that its next
episodes can confirm and then test it.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from distreplay.collecting.messages import Score
from distreplay.config.schema import Config
from distreplay.core.scorer import Outcome
from distreplay.core.snapshot import Weights

KEPT_POLICIES = 4  # of those that were served last, so many can still be scored
PATIENCE = 3  # episodes of each actor, that may pass without one that counts before a hold is given up


class Served(Protocol):
    """The policy that actors fetch. Between `hold` and `release` it stays the same, however far the learner gets."""

    @property
    def actors(self) -> int: ...

    def hold(self) -> None: ...

    def release(self) -> None: ...

    def kept(self) -> dict[int, Weights]: ...


@dataclass
class LaterEpisodes:
    """Those that a policy plays after its score. Either side sets `over`, when no more will come or are wanted."""

    policy: int
    outcomes: deque[Outcome] = field(default_factory=deque)
    over: bool = False


class Scored(NamedTuple):
    step: int  # of the run
    score: Score
    later: LaterEpisodes | None = None  # if the score is to be confirmed


class ActorScores:
    """Give it the actors' steps in order, from the run's `step` on. It returns each score as that comes about."""

    def __init__(self, config: Config, policy: Served, step: int) -> None:
        self._config = config
        self._policy = policy
        self._due = self._evaluation_after(step)
        self._played: dict[int, deque[Outcome]] = {}  # by policy id, the newest episodes that no score has counted
        self._lengths: deque[int] = deque(maxlen=config.eval.episodes)  # of the newest episodes of any policy
        self._ready: Score | None = None  # for the evaluation that is due next
        self._ready_policy = 0  # whose score that is
        self._holding = False
        self._missed = 0  # steps in this hold since an episode counted
        self._rests_until = 0  # the step before which no hold begins, after one was given up
        self._later: LaterEpisodes | None = None  # while there are any, no other score is taken

    def note(self, first: int, steps: int, outcome: Outcome | None, policy: int | None, assisted: bool) -> list[Scored]:
        """Take an episode or a piece that begins at the run's step `first`. `policy` played its whole episode."""
        last = first + steps
        self.let_go_if_over()
        found = self._take_due(last - 1, first)
        self._missed += steps
        if outcome:
            self._lengths.append(outcome.length)
            if policy is not None:
                self._count(last, outcome, policy, assisted)
        found += self._take_to_confirm(last) or self._take_due(last, last)
        self._steer(last)
        return found

    def let_go_if_over(self) -> None:
        """Stop serving a policy whose later episodes are no longer wanted, or that has no actor left."""
        if self._later and (self._later.over or not self._policy.actors):
            self._release()

    def final(self, has_score: bool) -> Score | None:
        """The score that ends the run. Fewer than `eval.episodes` serve only a run that would end with none."""
        self._release()
        ready, self._ready = self._ready, None
        if ready or has_score:
            return ready
        kept = self._policy.kept()
        played = [policy for policy in reversed(kept) if self._played.get(policy)]
        if not played:
            return None
        policy = max(played, key=lambda one: len(self._played[one]))
        return Score(list(self._played.pop(policy)), [], 0, kept[policy])

    def _count(self, step: int, outcome: Outcome, policy: int, assisted: bool) -> None:
        """A person's help counts as a failure, but cannot be taken out of a return."""
        kept = self._policy.kept()
        if policy not in ([self._later.policy] if self._later else kept):
            return
        self._played = {one: played for one, played in self._played.items() if one in kept}
        played = self._played.setdefault(policy, deque(maxlen=self._config.eval.episodes))
        if self._config.run.stop_metric == "return" and assisted:
            played.clear()  # the episodes that needed no help are the better ones
            self._give_up(step)
            return
        if self._config.run.stop_metric == "success" and outcome.success is None:
            outcome = replace(outcome, success=False)
        self._missed = 0
        if self._later:
            self._later.outcomes.append(outcome)
            return
        played.append(outcome)
        if len(played) == played.maxlen and step >= self._opens():
            self._ready = Score(list(played), [], 0, kept[policy])
            self._ready_policy = policy

    def _take_to_confirm(self, step: int) -> list[Scored]:
        """Return a score that is ready and reaches `run.stop_at`, at once, and go on serving its policy."""
        run = self._config.run
        score = self._ready
        if not score or run.stop_at is None or not self._config.confirm_episodes or step >= run.env_steps:
            return []
        if (score.mean_return if run.stop_metric == "return" else score.success or 0.0) < run.stop_at:
            return []
        self._played.pop(self._ready_policy, None)
        self._ready = None
        self._due = self._evaluation_after(max(self._due, step))
        self._later = LaterEpisodes(self._ready_policy)
        if not self._holding:
            self._hold()
        return [Scored(step, score, self._later)]

    def _take_due(self, step: int, ready_at: int) -> list[Scored]:
        """Return the score that is ready, if an evaluation is due by `step`. The run's last one is `final`'s."""
        if not self._ready or step < self._due or step >= self._config.run.env_steps:
            return []
        scored = Scored(max(self._due, ready_at), self._ready)
        self._played.pop(self._ready_policy, None)
        self._ready = None
        self._release()
        self._due = self._evaluation_after(scored.step)
        return [scored]

    def _evaluation_after(self, step: int) -> int:
        every = self._config.eval.every_steps
        return (step // every + 1) * every

    def _opens(self) -> float:
        """The step from which a policy must play, to have its episodes when the next evaluation is due."""
        length = sum(self._lengths) / len(self._lengths)
        under_way = max(self._policy.actors, 1)  # episodes that began with another policy
        return min(self._due, self._config.run.env_steps) - (self._config.eval.episodes + under_way + 1) * length

    def _steer(self, step: int) -> None:
        """Begin or end a hold. None begins before an episode has ended, as some never do."""
        if self._ready:
            self._release()
        elif self._holding:
            if self._missed > PATIENCE * max(self._lengths) * max(self._policy.actors, 1):
                self._give_up(step)
        elif self._lengths and self._policy.actors and step >= max(self._opens(), self._rests_until):
            self._hold()

    def _hold(self) -> None:
        self._policy.hold()
        self._holding = True
        self._missed = 0

    def _give_up(self, step: int) -> None:
        if self._holding:
            self._release()
            self._rests_until = step + PATIENCE * max(self._lengths)

    def _release(self) -> None:
        self._policy.release()
        self._holding = False
        if self._later:
            self._later.over = True
            self._later = None
