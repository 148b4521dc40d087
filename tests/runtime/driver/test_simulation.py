"""The scheduler and the supervisor drive 1,000 simulated workers of uneven speed, which die, stall and hang.

The simulation keeps books of its own, and judges the two by those.
"""

import heapq
import itertools
import math
import random
from collections import Counter, deque

import pytest

from distreplay.collecting.messages import RolloutResult
from distreplay.config.schema import load_config
from distreplay.learning.messages import LearnResult
from distreplay.runtime.driver.actor_state import Actor
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.scheduler import Scheduler
from distreplay.runtime.driver.supervisor import Action, Supervisor
from distreplay.runtime.roles import Role

WORKERS, BUDGET, MIN_SIZE, PIECE = 1000, 700_003, 5000, 100
EXPIRY_SECONDS = 8  # by when a stalled worker's lease must have stopped holding up the others


class Process:
    """One life of a worker."""

    def __init__(self, speed):
        self.speed, self.leases, self.unpushed = speed, deque(), 0
        self.hangs, self.ended = False, False


class Simulation:
    def __init__(self, seed, ratio, learner_speed):
        settings = f"workers.count={WORKERS} workers.envs=1 run.env_steps={BUDGET} replay.min_size={MIN_SIZE}"
        more = f"learner.updates_per_step={ratio or 'null'} workers.hang_seconds=30 run.max_restarts=100"
        config = load_config("pendulum_sac", f"{settings} {more} eval.every_steps=50_000".split())
        self.rng, self.ratio, self.learner_speed = random.Random(seed), ratio, learner_speed
        self.learner, self.shard = Actor(Role.LEARNER), Actor(Role.SHARD)
        self.workers = [Actor(Role.WORKER, index) for index in range(WORKERS)]
        self.counters = Counters()
        self.scheduler = Scheduler(config, self.counters)
        self.supervisor = Supervisor(config, [self.learner, self.shard, *self.workers])
        self.supervisor.recoverable = True
        self.now, self.events, self.order, self.learner_free = 0.0, [], itertools.count(), 0.0
        self.processes, self.idle, self.books = {}, set(), Counter()
        self.overdue = set()  # the processes whose leases should have expired

    def after(self, seconds, event, *args):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), event, args))

    def run(self):
        self.check()
        while self.counters.env_steps < BUDGET:
            self.step()
        self.scheduler.collecting = False
        for actor, process in self.processes.items():
            self.scheduler.count(actor.index, RolloutResult(pushed=process.unpushed))
            self.books["stored"] += process.unpushed
        while self.scheduler.update_leases or self.scheduler.updates_allowed() > 0:
            self.step()

    def step(self):
        self.now, _, event, args = heapq.heappop(self.events)
        assert self.now < 2000, "The run does not end."
        event(*args)
        for action, actor in self.supervisor.decide(self.now):
            self.carry_out(action, actor)
        while self.learner.running and (updates := self.scheduler.lease_updates(self.now)):
            self.learner_free = max(self.learner_free, self.now) + updates / self.learner_speed
            self.after(self.learner_free - self.now, self.learned, updates)
        for index, lease in self.scheduler.lease_steps(self.now):
            self.give(self.workers[index], lease)
        self.judge()

    def judge(self):
        books = self.books
        assert books["steps"] + books["leased"] <= BUDGET
        unpushed = books["steps"] - books["stored"] - books["lost"]
        counted = books["stored"] + (min(unpushed, books["stored"]) if books["stored"] >= MIN_SIZE else 0)
        owed = (counted - MIN_SIZE) * (self.ratio or 0) - books["updates"]
        if self.ratio:
            assert owed >= -1e-6 - books["lost"] * self.ratio or not books["updates"]
            assert owed < 1 or self.now - self.learner_free < 0.3 or not self.learner.running, (
                "The learner waits in vain."
            )
            books["most owed"] = max(books["most owed"], owed)
        awaits_first_update = books["stored"] >= MIN_SIZE and not books["updates"]
        if self.idle and not awaits_first_update and books["steps"] + books["leased"] < BUDGET:
            promised = books["leased"] - sum(lease.steps for one in self.overdue for lease in one.leases)
            assert self.ratio and owed + promised * self.ratio > self.scheduler.rate.slack, "A worker waits in vain."
            books["waits on the rate limit"] += 1

    def carry_out(self, action, actor):
        supervisor = self.supervisor
        if action is Action.SPAWN:
            self.after(self.rng.uniform(0.5, 2), supervisor.placed, actor, "node")
        elif action is Action.CREATE:
            self.after(self.rng.uniform(0.1, 1), lambda: supervisor.created(actor, self.now))
        elif action is Action.LOAD_SHARDS:
            self.after(1, lambda: supervisor.ready([actor], self.now))
        elif action is Action.START and actor.role is Role.WORKER:
            self.processes[actor] = Process(self.rng.lognormvariate(math.log(20), 1))
            self.idle.add(actor)
            actor.has_stepped = True
            self.scheduler.add_worker(actor.index)
        elif action is Action.DROP:
            process = self.processes.pop(actor)
            process.ended = True
            self.idle.discard(actor), self.overdue.discard(process)
            self.books.update(lost=process.unpushed, leased=-sum(lease.steps for lease in process.leases))
            self.scheduler.remove_worker(actor.index)

    def check(self):
        self.after(0.5, self.check)
        hung = {actor for actor, _ in self.supervisor.hung(self.now)}
        for actor in hung | {self.workers[index] for index, _ in self.scheduler.expire(self.now)}:
            assert self.processes[actor].hangs, f"{actor.name} was healthy."
            self.books["hangs"] += 1
            self.supervisor.lost(actor, self.now, "It hung.")

    def give(self, actor, lease):
        process = self.processes[actor]
        process.leases.append(lease)
        self.books["leased"] += lease.steps
        self.idle.discard(actor)
        self.supervisor.asked(actor, self.now)
        if len(process.leases) == 1:
            self.work(actor, process)

    def work(self, actor, process):
        lease, fate = process.leases[0], self.rng.random()
        speed = process.speed * self.rng.uniform(0.3, 1.3)
        steps = max(min(lease.steps, int(lease.seconds * speed)), 1)
        stall = self.rng.uniform(5, 9) if fate > 0.99 else 0
        if fate < 0.003:
            self.after(self.rng.random(), self.die, actor)
        elif fate < 0.006:
            process.hangs = True
        else:
            self.after(steps / speed + stall, self.report, actor, process, steps, steps / speed + stall)
        self.after(EXPIRY_SECONDS, self.expect_expiry, process, lease)

    def expect_expiry(self, process, lease):
        if not process.ended and process.leases and process.leases[0] is lease:
            self.overdue.add(process)

    def die(self, actor):
        self.books["deaths"] += 1
        self.supervisor.lost(actor, self.now, "It died.")

    def report(self, actor, process, steps, seconds):
        pushed, process.unpushed = divmod(process.unpushed + steps, PIECE)
        self.books.update(steps=steps, stored=pushed * PIECE, leased=-process.leases.popleft().steps)
        self.books["late reports"] += process in self.overdue
        self.overdue.discard(process)
        self.supervisor.answered(actor, self.now)
        self.scheduler.collected(actor.index, RolloutResult(steps, seconds, pushed * PIECE), self.now)
        if process.leases:
            self.work(actor, process)
        else:
            self.idle.add(actor)

    def learned(self, updates):
        self.books["updates"] += updates
        self.scheduler.learned(LearnResult(self.books["updates"], {}, 0, None))


@pytest.mark.parametrize(("seed", "ratio", "learner_speed"), [(0, None, 100), (1, 0.01, 10_000), (2, 0.25, 2000)])
def test_no_live_worker_waits_but_on_the_limits_and_the_books_balance(seed, ratio, learner_speed):
    simulation = Simulation(seed, ratio, learner_speed)
    simulation.run()
    books, counters = simulation.books, simulation.counters
    assert min(books["deaths"], books["hangs"], books["late reports"]) > 10, books
    assert counters.env_steps == books["steps"] == BUDGET == books["stored"] + books["lost"]
    assert (counters.stored, counters.lost_steps, simulation.scheduler.leased) == (books["stored"], books["lost"], 0)
    if ratio:
        earned = math.floor((books["stored"] - MIN_SIZE) * ratio + 1e-9)
        assert earned <= counters.updates == books["updates"] <= earned + books["lost"] * ratio
        assert books["most owed"] <= simulation.scheduler.rate.slack * 1.1
    if learner_speed == 2000:  # it is the bottleneck
        assert books["waits on the rate limit"] > 1000
