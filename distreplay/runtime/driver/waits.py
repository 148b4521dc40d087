"""Why the learner or the workers are waiting, for TensorBoard and the progress line."""

import time

from distreplay.metrics.progress import duration
from distreplay.replay.journal.writer import Journal
from distreplay.runtime.driver.actor_pool import ActorPool, ManagedActor
from distreplay.runtime.driver.actor_state import ActorState
from distreplay.runtime.driver.reporting import Reporter
from distreplay.runtime.driver.training import Training
from distreplay.runtime.roles import Role

SLOW_SECONDS = 0.1  # for which the store has had rows, before it is named as the cause of a wait
SLOW_START_SECONDS = 2.0  # for which envs have been starting, before they are named
RECENT_SECONDS = 3.0  # a worker that waits reports it more often than this


def journal_wait(training: Training, journal: Journal | None) -> str | None:
    """What is wrong with the store, if the workers are waiting for the journal."""
    now = time.monotonic()
    if training.stall or not journal or not journal.started:
        return training.stall
    waiting = now - training.backlogged_at < RECENT_SECONDS if training.scheduler.collecting else training.undrained
    return str(journal.error or "the store is slow") if waiting and journal.lag(now) > SLOW_SECONDS else None


def waits(pool: ActorPool, training: Training, journal: str | None) -> dict[str, str]:
    """The reason of each side that waits, as a key of `reporting.REASONS`."""
    scheduler, found = training.scheduler, {}
    if not pool.learner.running or not pool.supervisor.started:
        found["learner"] = "start"
    elif scheduler.collecting and not scheduler.update_leases:
        found["learner"] = (
            "evaluator" if pool.evaluators and not pool.workers else "workers" if scheduler.filled else "min_size"
        )
    if journal:
        found["workers"] = "journal"
    elif training.refusals:
        found["workers"] = "replay"
    elif scheduler.collecting and pool.workers and not scheduler.active:
        if pool.supervisor.started and not pool.supervisor.has_replay:
            found["workers"] = "replay"
        elif training.has_lent_env:
            found["workers"] = "evaluator"
        elif not scheduler.may_collect:
            found["workers"] = "learner"
        elif not scheduler.leased:
            found["workers"] = "start"
    return found


def note(pool: ActorPool, training: Training, reporter: Reporter, saving: bool, journal: str | None, fresh: str) -> str:
    """Describe any unusual delay for the progress line, which shows it in place of the usual waits."""
    scheduler, now = training.scheduler, time.monotonic()
    actors = [actor for actor in pool.actors if actor.state is not ActorState.FAILED]

    def awaited(actor: ManagedActor) -> bool:
        """Others do a silent worker's or evaluator's work, or go on without it, until the end."""
        return actor.role not in (Role.WORKER, Role.EVALUATOR) or (scheduler.may_collect and not scheduler.active)

    if journal and not saving:
        return f"workers: waiting for the journal ({journal})"
    if training.refusals and not saving:
        return "workers: waiting for room on replay.disk"
    if slow := [actor for actor in actors if actor.starts_envs and _starting_for(actor, now) > SLOW_START_SECONDS]:
        return _envs_starting(pool, slow, now)
    if silent := [actor for actor in actors if actor.state is ActorState.SILENT and awaited(actor)]:
        return f"waiting for {_names(silent)}, silent for {silent[0].silence(now):.0f} s"
    if unplaced := [actor for actor in actors if actor.node is None]:
        role, running = unplaced[0].role, sum(worker.running for worker in pool.workers)
        so_far = f"{running or 'none'} of {len(pool.workers)} workers running; " if unplaced[0] in pool.workers else ""
        names = _names([actor for actor in unplaced if actor.role is role])
        return f"{so_far}waiting for a place for {names} ({pool.backend.wants(role)})"
    if starting := [actor for actor in actors if not actor.running]:
        return f"waiting for {_names(starting)} to start or load"
    if saving:
        return "saving"
    if fresh:
        return fresh
    if scheduler.collecting and now - reporter.unlabelled_at < 2:
        return "workers: waiting for learned rewards"
    if scheduler.starved:
        return f"learner: {scheduler.starved.value}"
    return "waiting for the last evaluation" if not scheduler.collecting and training.up_to_date else ""


def _starting_for(actor: ManagedActor, now: float) -> float:
    return actor.start_seconds + actor.silence(now)


def _envs_starting(pool: ActorPool, actors: list[ManagedActor], now: float) -> str:
    """Describe the longest start, with the other actors of its role that are at the same stage."""
    first = max(actors, key=lambda actor: _starting_for(actor, now))
    names = _names([actor for actor in actors if (actor.role, actor.running) == (first.role, first.running)])
    count = pool.supervisor.env_counts[first.role]
    work = f"{'take the first step of' if first.running else 'build'} {count:,} {'env' if count == 1 else 'envs'}"
    return f"waiting for {names} to {work} ({duration(first.silence(now))} of {duration(pool.supervisor.limit(first))})"


def _names(actors: list[ManagedActor]) -> str:
    return ", ".join(actor.name for actor in actors[:3]) + (f" and {len(actors) - 3} more" if len(actors) > 3 else "")
