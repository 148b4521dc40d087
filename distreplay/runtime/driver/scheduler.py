"""Leases env steps and updates, within the budget and the rate limit. It calls nothing and reads no clock."""

import math
from collections import deque
from dataclasses import asdict, dataclass, field

from distreplay.collecting.messages import Lease, RolloutResult
from distreplay.config.lag import lag, slack
from distreplay.config.schema import Config
from distreplay.learning.messages import LearnResult
from distreplay.replay.routing.prefetch import Starved
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.rate_limit import RateLimit

LEASE_SECONDS = 0.25, 2.0  # the least and the most; between them, all workers together report 8 times a second
TURN_SECONDS = 0.08  # of a lease in a learner's process that has guests, as all other calls there wait for its end
SERIAL_LEASE = 16  # steps or updates
MAX_LEASE = 4096  # steps
MAX_LEASE_EACH = 256  # steps of each env, where that makes a larger lease
LEASES_IN_REPLAY = 4  # of each worker, at least, so that no push evicts steps that have just come
LEASES_IN_LAG = 8  # of each worker, just before the first update
SMALL_LEASE_SECONDS = 0.3  # between small leases of updates, while the workers are busy bringing more
REVOKE_SECONDS = 10.0  # at least, before the budget's last steps are taken from a stuck worker


def largest_lease(envs: int) -> int:
    """The most steps that a lease gives a worker with that many envs."""
    return max(MAX_LEASE, MAX_LEASE_EACH * envs)


@dataclass
class _Worker:
    lease_seconds: float
    leases: deque[int] = field(default_factory=deque)  # their steps; it is using the first
    since: float = 0.0  # when it began the first
    expired: bool = False  # its leases are overdue, and no longer count against the rate limit
    speed: float = 0.0  # steps a second, in its last lease
    unsent: int = 0  # steps that it has taken and not pushed
    held: int = 0  # steps that it has pushed, and keeps for a shard that is away


class Scheduler:
    """On Ray each worker holds the lease that it is using and the next, so it never waits for the driver.

    Leased steps count against the budget until they are reported or their worker is gone, so the budget is exact.
    In one process (not `remote`) nothing depends on the time, so a run follows from its seed.
    """

    def __init__(self, config: Config, counters: Counters, remote: bool = True, team_size: int = 1) -> None:
        self._config = config
        self._counters = counters
        self._remote = remote
        workers = config.workers
        self._envs = workers.envs * team_size  # of each worker
        self._lag = lag(config, team_size)
        self.rate = RateLimit(config.learner.updates_per_step, config.replay.min_size, slack(config, team_size))
        if counters.rate:
            self.rate = self.rate.after(RateLimit(**counters.rate), counters.stored, counters.updates)
        counters.rate = asdict(self.rate)
        seconds = min(max(workers.count / 8, LEASE_SECONDS[0]), LEASE_SECONDS[1], workers.hang_seconds / 4)
        self.lease_seconds = seconds if remote else math.inf
        self._workers: dict[int, _Worker] = {}
        # The workers that can take a lease, by how many they hold, and the longest waiting first.
        self._open: list[dict[int, None]] = [{} for _ in range(2 if remote else 1)]
        self._slowest = 0.0  # seconds that any lease has taken
        self.leased = 0  # steps in all leases
        self.active = 0  # in those that have not expired
        self._unsent = 0  # steps that the workers have taken and not pushed
        self._updates_leased = -math.inf
        self.update_leases: deque[int] = deque()
        self.starved: Starved | None = None  # why the learner's last lease brought no update
        self.collecting = True
        self._updates_made = 0  # the most that a learner has reached; its replacement makes them again

    # Workers

    def add_worker(self, index: int) -> None:
        takes_turns = self._remote and index < self._config.workers_on_learners
        self._workers[index] = _Worker(TURN_SECONDS if takes_turns else self.lease_seconds)
        self._open[0][index] = None

    def remove_worker(self, index: int) -> None:
        """Take back a lost worker's leases, and count the steps that went with it."""
        if worker := self._workers.pop(index, None):
            self._close(index)
            self.leased -= sum(worker.leases)
            self.active -= 0 if worker.expired else sum(worker.leases)
            self._unsent -= worker.unsent
            self._counters.lose_unsent(worker.unsent)
            self._counters.lost_steps += worker.held

    def collected(self, index: int, result: RolloutResult, now: float) -> None:
        """Close a worker's oldest lease, and free any steps that it left unused."""
        worker = self._workers[index]
        if worker.expired:
            worker.expired = False
            self.active += sum(worker.leases)
        steps = worker.leases.popleft()
        self.leased -= steps
        self.active -= steps
        self._slowest = max(self._slowest, now - worker.since)
        worker.since = now
        if result.steps:
            worker.speed = result.steps / max(result.seconds, 1e-6)
        self._close(index)
        self._open[len(worker.leases)][index] = None
        self.count(index, result)

    def count(self, index: int | None, result: RolloutResult) -> None:
        """Count a worker's steps, or with None those of outside actors."""
        self._counters.env_steps += result.steps
        self._counters.stored += result.pushed
        self._counters.set_aside += result.set_aside
        self._counters.episodes += len(result.outcomes)
        if index is not None:
            self._unsent += result.steps - result.pushed
            self._workers[index].unsent += result.steps - result.pushed
            self._workers[index].held = result.held

    def lease_steps(self, now: float) -> list[tuple[int, Lease]]:
        """Give a lease to each worker that can take one, idle ones first, as far as the limits allow."""
        leases = []
        for held, waiting in enumerate(self._open):
            while waiting and self.collecting and self._unleased > 0 and self.may_collect:
                index = next(iter(waiting))
                worker = self._workers[index]
                del waiting[index]
                lease = Lease(self._size(worker), self._counters.env_steps + self.leased, 1.5 * worker.lease_seconds)
                worker.since = worker.since if held else now
                worker.leases.append(lease.steps)
                self.leased += lease.steps
                self.active += lease.steps
                if held + 1 < len(self._open):
                    self._open[held + 1][index] = None
                leases.append((index, lease))
        return leases

    def expire(self, now: float) -> list[tuple[int, float]]:
        """Let overdue leases expire, so that a stuck worker uses up none of the others' slack.

        Returns the stuck workers that are to be replaced, with how long each was waited for. That is when they hold
        the last of the budget while others are idle, as only ending them makes sure that they take no step more.
        One in a learner's process is not among them, as it may be waiting for the learner.
        """
        for index, worker in self._workers.items():
            if worker.leases and not worker.expired and now - worker.since > 3 * self.lease_seconds + 1:
                worker.expired = True
                self.active -= sum(worker.leases)
                self._close(index)
        if self._unleased > 0 or not self._open[0] or not self.collecting:
            return []
        limit = max(REVOKE_SECONDS, 3 * self._slowest)
        stuck = [index for index, one in self._workers.items() if one.expired and now - one.since > limit]
        return [(index, limit) for index in stuck if index >= self._config.workers_on_learners]

    def suspended(self, seconds: float) -> None:
        """Extend the leases by a time in which the driver was suspended."""
        for worker in self._workers.values():
            worker.since += seconds

    @property
    def may_collect(self) -> bool:
        """Whether the rate limit allows another lease. It yields to a learner that has nothing to draw.

        With or without a limit, the workers wait for the run's first update once that is due.
        """
        if self.starved in (Starved.EMPTY, Starved.NO_WINDOW):
            return True
        if not self._has_learned and self.updates_allowed() > 0:
            return False
        return self.rate.may_collect(self.counted_steps + self.active, self._counters.updates)

    @property
    def counted_steps(self) -> int:
        """The steps in the rate limit: those in the replay, and from `min_size` on those that workers have yet to push.

        No more of the latter count than of the former. Or the first few episodes to end would be trained on for all
        the steps of thousands that have not.
        """
        stored = self._counters.stored
        return stored + min(self._unsent, stored) if self.filled else stored

    # The learner

    @property
    def filled(self) -> bool:
        """Whether the replay holds enough steps to learn from."""
        return self._config.offline or self._counters.stored >= self.rate.min_size

    def updates_allowed(self, horizon: float = math.inf) -> float:
        """How many more updates may be made, those that are leased included. Offline, they go up to `horizon`."""
        if self._config.offline:
            return min(self._config.run.env_steps, horizon) - self._counters.updates
        to_make_again = max(self._updates_made - self._counters.updates, 0)
        if self.rate.ratio is None and not self.collecting:
            return to_make_again
        return max(self.rate.updates_allowed(self.counted_steps, self._counters.updates), to_make_again)

    def lease_updates(self, now: float, horizon: float = math.inf) -> int:
        """The updates in the learner's next lease, or 0. Half the slack at a time lets the workers overlap it."""
        allowed = self.updates_allowed(horizon) - sum(self.update_leases)
        if allowed <= 0 or len(self.update_leases) == len(self._open):
            return 0
        full = max(self.rate.slack // 2, 1) if self._remote else SERIAL_LEASE
        if self._remote and allowed < full / 2 and self.active and now - self._updates_leased < SMALL_LEASE_SECONDS:
            return 0
        self._updates_leased = now
        self.update_leases.append(int(min(allowed, full)))
        return self.update_leases[-1]

    def learned(self, result: LearnResult) -> None:
        self.update_leases.popleft()
        self.starved = None if result.updates > self._counters.updates else result.starved
        self._counters.updates = result.updates

    def reset_learner(self, updates: int) -> None:
        """Cancel a lost learner's leases, and set the count to the `updates` that its replacement starts from."""
        self.update_leases.clear()
        self.starved = None
        self._updates_made = max(self._updates_made, self._counters.updates)
        self._counters.updates = updates

    @property
    def _has_learned(self) -> bool:
        return self._counters.updates > 0 or self._updates_made > 0

    @property
    def _unleased(self) -> int:
        return self._config.run.env_steps - self._counters.env_steps - self.leased

    def _size(self, worker: _Worker) -> int:
        """The steps in a worker's next lease: `lease_seconds` of work, cut to its shares and the next evaluation."""
        config = self._config
        envs = self._envs
        workers = config.workers.count
        most = min(largest_lease(envs), config.replay.capacity / (LEASES_IN_REPLAY * workers))
        steps = min(worker.speed * worker.lease_seconds, most) if self._remote else most
        if self.rate.ratio is not None:
            steps = min(steps, self.rate.slack / self.rate.ratio / (2 * workers))
        elif not self._remote:
            steps = min(steps, SERIAL_LEASE)
        if not self._has_learned:  # a worker pushes at a lease's end, so a long one would put off the first update
            to_first_update = self.rate.first_update - (self._counters.stored + self._unsent + self.leased)
            steps = min(steps, max(to_first_update, self._lag / LEASES_IN_LAG) / workers)
        to_evaluation = config.eval.every_steps - (self._counters.env_steps + self.leased) % config.eval.every_steps
        return min(max(int(steps) // envs, 1) * envs, to_evaluation, self._unleased)

    def _close(self, index: int) -> None:
        for waiting in self._open:
            waiting.pop(index, None)
