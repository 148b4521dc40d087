"""Turns what the actors report into TensorBoard points, the progress line and calls of the user's callbacks."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distreplay.collecting.messages import RolloutResult, Score
from distreplay.config.schema import Config
from distreplay.core.intervals import Estimate, in_words
from distreplay.core.media import encode_gif, encode_png, grid
from distreplay.learning.messages import LearnResult
from distreplay.metrics.events import Events
from distreplay.metrics.progress import Progress, duration
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.driver.actor_pool import ActorPool
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.roles import LearnerRole

Callback = Callable[[dict[str, Any]], bool | None]

PICTURE_SECONDS = 10.0  # at least, between histograms and images

# Why each side may be waiting, by its name in TensorBoard.
REASONS = {
    "learner": {
        "start": "an actor to start",
        "min_size": "the replay to reach min_size",
        "workers": "env steps (rate limit)",
        "replay": "the replay",
        "evaluator": "the evaluator",
    },
    "workers": {
        "start": "an actor to start",
        "learner": "updates (rate limit)",
        "labels": "learned rewards",
        "journal": "the journal",
        "evaluator": "an evaluation to give the env back",
        "replay": "the replay",
    },
}


class Reporter:
    def __init__(
        self,
        config: Config,
        counters: Counters,
        events: Events,
        progress: Progress,
        callbacks: Sequence[Callback],
        began: float,
    ) -> None:
        self._callbacks, self.began = callbacks, began
        self.stop = False  # a callback has asked for that, or failed
        self.failure: Exception | None = None
        self._config, self._counters, self._events, self.progress = config, counters, events, progress
        self._means: dict[str, tuple[float, int]] = {}  # the sum and the count of each curve's values
        self._waited: dict[str, float] = defaultdict(float)
        self._waits: Mapping[str, str] = {}
        self._ticked, self._logged, self._pictured = began, time.monotonic(), -math.inf
        self.unlabelled_at = -math.inf  # when a worker last took no step for want of learned rewards
        self._notes: set[str] = set()
        self._priorities: list[np.ndarray] = []
        self._counts = counters.env_steps, counters.updates
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=40)  # time, progress, updates
        self._draws: dict[int, tuple[int, int]] = {}
        self._rewards: list[np.ndarray] = []
        self._step = -1

    @property
    def due(self) -> bool:
        return time.monotonic() - self._logged >= self._config.run.log_seconds

    def collected(self, report: RolloutResult) -> None:
        if report.steps and report.policy_updates is not None:
            self._add("workers/policy_lag", max(self._counters.updates - report.policy_updates, 0))
        elif report.labelling:
            self.unlabelled_at = time.monotonic()
        self._rewards += report.rewards
        self._waited["wait/workers_for_labels"] += report.labelling / max(self._config.workers.count, 1)
        for name, (total, count) in report.tracked.items():
            before = self._means.get(name, (0.0, 0))
            self._means[name] = before[0] + total, before[1] + count
        success = report.outcomes["success"]
        self._add("train/return", report.outcomes["score"])
        if report.team_size > 1:
            self._add("train/agent_return", report.outcomes["score"] / report.team_size)
        self._add("train/length", report.outcomes["length"])
        self._add("train/success", success[~np.isnan(success)])

    def learned(self, report: LearnResult) -> None:
        if report.updates and not self._counters.updates and self._counters.first_update_seconds is None:
            self._counters.first_update_seconds = round(time.monotonic() - self.began, 2)
        if report.note and report.note not in self._notes:
            self._notes.add(report.note)
            self.progress.say(report.note)
        self._waited["wait/learner_for_replay"] += report.waited
        for name, value in report.metrics.items():
            self._add(name, value)

    def _add(self, name: str, values: float | np.ndarray) -> None:
        """Count one value, or an array of them, towards the next point of a curve."""
        if count := np.size(values):
            total, before = self._means.get(name, (0.0, 0))
            self._means[name] = total + float(np.sum(values)), before + count

    def scored(self, step: int, score: Score) -> None:
        values = {
            "eval/return": score.mean_return,
            "eval/success": score.success,
            "eval/length": score.mean_length,
            "eval/agent_return": score.per_agent.get("eval_agent_return"),
        }
        self._events.scalars(step, values)
        if score.frames:
            self._events.image(step, "eval/episode", encode_gif(score.frames, score.fps), score.frames[0].shape)
        self._events.flush()
        unit = "update" if self._config.offline else "step"
        self.progress.say(f"eval at {unit} {step:,}: {self._score()} ({duration(self._counters.seconds)})")
        self._call_back({"event": "eval", **(self._counters.last_score or {})})

    def judged(self, confirmed: bool, found: Estimate) -> None:
        """Say what a confirmation has found."""
        verdict = "confirmed" if confirmed else "not confirmed"
        self.progress.say(f"run.stop_at is {verdict} by {found['episodes']:,} fresh episodes: {in_words(found)}")

    def tested(self, test: Estimate) -> None:
        values: dict[str, Any] = {}
        for metric in ("return", "success"):
            low, high = test[f"{metric}_interval"] or (None, None)
            values |= {f"test/{metric}": test[metric], f"test/{metric}_low": low, f"test/{metric}_high": high}
        self._events.scalars(self._now(), values)
        self._events.flush()

    def ask_for_pictures(self, pool: ActorPool) -> None:
        """Now and then, ask the shards for a sample of priorities and the learner for augmented frames."""
        if self._counters.updates and self._ticked - self._pictured >= max(
            PICTURE_SECONDS, self._counters.seconds / 20
        ):
            self._pictured = self._ticked
            if pool.learner.running:
                pool.learner.send(self._frames, LearnerRole.preview)
            for shard in pool.shards:
                if self._config.replay.priority and shard.running:
                    shard.send(lambda values: self._priorities.append(np.array(values)), Shard.some_priorities, 2048)

    def _frames(self, frames: np.ndarray | None) -> None:
        if frames is not None:
            image = grid(frames)
            self._events.image(self._now(), "learner/augmented", encode_png(image), image.shape)

    def tick(self, learning: bool, waits: Mapping[str, str], note: Callable[[], str]) -> None:
        """Count the time since the last tick, and show the progress line. `waits` holds from now on."""
        now = time.monotonic()
        self._counters.seconds += now - self._ticked
        self._counters.learning_seconds += (now - self._ticked) * learning
        for side, reason in self._waits.items():
            self._waited[f"wait/{side}_for_{reason}"] += now - self._ticked
        self._waits, self._ticked = waits, now
        if not self._recent or now - self._recent[-1][0] >= 0.25:
            self._recent.append((now, self._now(), self._counters.updates))
        if self.progress.due:
            self.progress.show(self._line(note()))

    def log(
        self, shards: Sequence[Mapping[str, Any] | None], more: Mapping[str, float | None], last: bool = False
    ) -> None:
        """Write a point of each curve. A step gets one point, so that no curve runs backwards or straight up."""
        counters, now = self._counters, time.monotonic()
        if self._now() <= self._step and not (last and self._means):
            return
        self._step = max(self._step, self._now())
        seconds, self._logged = max(now - self._logged, 1e-6), now
        values: dict[str, float | None] = {name: total / count for name, (total, count) in self._means.items()}
        for side, reasons in REASONS.items():
            for tag in (f"wait/{side}_for_{reason}" for reason in reasons):
                values[tag] = min(self._waited[tag] / seconds, 1)
        values["rate/env_steps_per_second"] = (counters.env_steps - self._counts[0]) / seconds
        values["rate/updates_per_second"] = max(counters.updates - self._counts[1], 0) / seconds
        values["run/updates"] = counters.updates
        values["run/skipped_evaluations"] = counters.skipped_evaluations
        values["run/restarts"] = sum(counters.restarts.values())
        values["run/lost_steps"] = counters.lost_steps
        values["run/failed_saves"] = counters.failed_saves
        values["run/set_aside_steps"] = counters.set_aside + sum(stats.get("set_aside", 0) for stats in shards if stats)
        if self._rewards:
            learned, own = np.concatenate(self._rewards, 1)
            values["reward/learned"], values["reward/env"], self._rewards = learned.mean(), own.mean(), []
            values["reward/correlation"] = np.corrcoef(learned, own)[0, 1] if learned.std() and own.std() else None
        values = {
            name: value for name, value in {**values, **self._replay(shards), **more}.items() if value is not None
        }
        self._events.scalars(self._step, values)
        if any(map(len, self._priorities)):
            self._events.histogram(self._step, "replay/priorities", np.concatenate(self._priorities))
        self._priorities.clear()
        self._events.flush()
        self._means.clear()
        self._waited.clear()
        self._counts = counters.env_steps, counters.updates
        self._call_back({"event": "metrics", "env_steps": counters.env_steps, "updates": counters.updates, **values})

    def _call_back(self, event: dict[str, Any]) -> None:
        """Call the user's callbacks. An error in one is kept, to be raised once the run is saved."""
        try:
            for callback in () if self.failure else self._callbacks:
                answer = callback(dict(event))  # one such as a file's `write` returns a number, and means nothing by it
                self.stop |= isinstance(answer, bool | np.bool_) and bool(answer)
        except Exception as error:
            self.stop, self.failure = True, error

    def _replay(self, shards: Sequence[Mapping[str, Any] | None]) -> dict[str, float | None]:
        values: dict[str, float | None] = {}
        count, drawn, ages = self._config.shards, 0, 0
        for index, stats in enumerate(shards):
            if stats:
                name = f"shard_{index}" if index < count else "demonstrations"
                values[f"{name}/size"], values[f"{name}/priority_mass"] = stats["size"], stats["mass"]
                before = self._draws.get(index, (0, 0))
                if index < count and stats["drawn"] > before[0] and stats["age_sum"] >= before[1]:
                    drawn, ages = drawn + stats["drawn"] - before[0], ages + stats["age_sum"] - before[1]
                self._draws[index] = stats["drawn"], stats["age_sum"]
        if all(shards):
            for name in ("size", "bytes", "stale_updates"):
                values[f"replay/{name}"] = sum(stats[name] for stats in shards if stats)
            if len(shards) > count:  # a person's steps are demonstrations too, and lie in the other shards
                values["demonstrations/size"] = sum(stats["demonstrations"] for stats in shards if stats)
                values["demonstrations/priority_mass"] = sum(stats["demonstrations_mass"] for stats in shards if stats)
        # An age is counted in a shard's own rows, and the shards take turns.
        values["replay/sample_age"] = ages / drawn * count if drawn else None
        return values

    def _now(self) -> int:
        return self._counters.progress(self._config.offline)

    def _score(self) -> str:
        if (score := self._counters.last_score) is None:
            return "no score yet"
        success = "" if score["eval_success"] is None else f", success {score['eval_success']:.0%}"
        each = f" ({score['eval_agent_return']:.1f} an agent)" if "eval_agent_return" in score else ""
        return f"return {score['eval_return']:.1f}{each}{success}"

    def _line(self, note: str) -> str:
        (then, progress, updates), budget = self._recent[0], self._config.run.env_steps
        seconds = max(time.monotonic() - then, 1e-6)
        speed = (self._now() - progress) / seconds
        rate = max(self._counters.updates - updates, 0) / seconds
        parts = [
            f"{self._now():,}/{budget:,} {'updates' if self._config.offline else 'steps'}",
            f"{rate:,.{int(rate < 10)}f} updates/s",
            self._score(),
            f"{duration((budget - self._now()) / speed) if speed > 0 else '?'} left",
        ]
        waits = [f"{side}: waiting for {REASONS[side][why]}" for side, why in self._waits.items()]
        return " | ".join([*parts, *([note] if note else waits)])
