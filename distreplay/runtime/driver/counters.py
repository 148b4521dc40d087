"""A run's counters. Each checkpoint's manifest has them as `ledger`, so they carry over a resume."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distreplay.config.schema import Config

STEP_COUNTS = ("env_steps", "stored", "unstored", "episodes", "lost_steps", "lost_at_start", "preloaded", "rate")
SCORE_COUNTS = ("last_score", "evaluations", "verdict")


@dataclass
class Counters:
    env_steps: int = 0
    stored: int = 0  # of those, the steps sent to the replay
    unstored: int = 0  # of those, the steps lost with a worker before it sent them
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0  # over all starts, start-up included
    learning_seconds: float = 0.0  # of those, since the learner could begin
    restarts: dict[str, int] = field(default_factory=dict)  # by role
    lost_steps: int = 0
    lost_at_start: int = 0  # of those, the ones that were certain when this start began
    set_aside: int = 0  # steps that were in doubt or absurd, and so were kept from the replay
    failed_saves: int = 0
    lives: int = 0  # workers ever started
    evaluations: int = 0
    skipped_evaluations: int = 0
    last_score: dict[str, Any] | None = None  # the last row of eval.csv
    confirmations: int = 0  # begun
    # What came of confirming `last_score`: the `goal`, the `episodes`, and as `confirmed` the policy's row or None.
    verdict: dict[str, Any] | None = None
    tests_at_end: bool = False  # a release that tests the best policy has run it
    rate: dict[str, Any] | None = None  # the `RateLimit` in force
    finished: bool = False  # the budget was used up, and the last policy scored
    first_update_seconds: float | None = None  # from the first start's command until an update was reported
    preloaded: int | None = None  # steps that the shards were given other than by a worker; None: not counted yet
    run_id: str | None = None
    began_without_id: bool = False  # a release that gave no ids first started the run
    logged_as: str | None = None  # the run's id in W&B and MLflow

    def progress(self, offline: bool) -> int:
        """The run's progress for its budget and schedules: env steps, or updates when it is offline."""
        return self.updates if offline else self.env_steps

    def lose_unsent(self, steps: int) -> None:
        self.unstored += steps
        self.lost_steps += steps

    def notes(self) -> dict[str, int]:
        """The counts that the journal keeps with its steps."""
        return {name: getattr(self, name) for name in ("env_steps", "stored", "unstored", "episodes", "lives")}

    def catch_up(self, notes: Mapping[str, int]) -> None:
        """Advance to `notes` that the journal took after these counters were saved."""
        for name, count in self.notes().items():
            setattr(self, name, max(count, notes.get(name, 0)))

    def count_taken(self, other: "Counters") -> None:
        """Advance to the counts of `other`, whose further steps are set aside: they were taken, but earn no updates."""
        self.env_steps = other.env_steps
        self.episodes = other.episodes
        self.lives = other.lives

    def balance(self, added: int, damaged: int = 0) -> None:
        """Make the counts agree with the steps ever `added` to the shards, at a time when no step is on its way.

        The shards may have steps that no worker lived to report, and so may segments that were `damaged`.
        """
        self.lose_unsent(self.env_steps - self.stored - self.unstored)  # episodes that were under way
        if self.preloaded is None:
            self.preloaded = max(added - (self.env_steps - self.lost_steps), 0)
        self.stored = max(self.stored, added - self.preloaded + damaged)
        self.env_steps = max(self.env_steps, self.stored, added - self.preloaded + damaged + self.lost_at_start)
        self.unstored = self.env_steps - self.stored
        self.count_lost(added)
        self.lost_at_start = self.lost_steps - damaged

    def count_lost(self, added: int) -> None:
        """Count as lost all steps but those that were `added` to the shards."""
        self.lost_steps = max(self.env_steps - (added - (self.preloaded or 0)), 0)

    def reached(self, config: Config) -> bool:
        """Whether the last evaluation met `run.stop_at`."""
        goal = config.run.stop_at
        score = (self.last_score or {}).get(f"eval_{config.run.stop_metric}")
        return goal is not None and score is not None and score >= goal

    def solved(self, config: Config) -> bool:
        """Whether the last evaluation met `run.stop_at`, and enough fresh episodes have confirmed that."""
        if not self.reached(config):
            return False
        if not config.confirm_episodes:
            return True
        verdict = self.verdict
        if not verdict or not verdict["confirmed"]:
            return False
        return verdict["goal"] >= config.run.stop_at and verdict["episodes"] >= config.confirm_episodes

    def awaits_verdict(self, config: Config) -> bool:
        """Whether the last evaluation met `run.stop_at`, and has been neither confirmed nor refuted."""
        if not self.reached(config) or self.solved(config):
            return False
        verdict = self.verdict
        return not verdict or bool(verdict["confirmed"]) or verdict["goal"] > config.run.stop_at
