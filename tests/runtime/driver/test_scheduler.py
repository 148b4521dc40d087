"""The scheduler alone, on a clock that the test moves."""

import pytest

from distreplay.collecting.messages import RolloutResult
from distreplay.config.schema import load_config
from distreplay.learning.messages import LearnResult
from distreplay.replay.routing.prefetch import Starved
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.scheduler import Scheduler

BASE = "workers.count=2 workers.envs=1 replay.min_size=10 run.env_steps=100_000 eval.every_steps=1e9"


def scheduler(overrides="", remote=True):
    config, counters = load_config("pendulum_sac", f"{BASE} {overrides}".split()), Counters()
    made = Scheduler(config, counters, remote)
    for index in range(config.workers.count):
        made.add_worker(index)
    return made, counters


def sizes(leases):
    return [(index, lease.steps) for index, lease in leases]


def took(steps, seconds=0.01, pushed=None):
    return RolloutResult(steps, seconds, pushed=steps if pushed is None else pushed)


def test_each_worker_holds_two_leases_and_idle_workers_come_first():
    made, _ = scheduler("workers.envs=4 replay.min_size=16 learner.slack=16")
    leases = made.lease_steps(0)
    assert sizes(leases) == [(0, 4), (1, 4), (0, 4), (1, 4)] and not made.lease_steps(0)
    assert [lease.first_step for _, lease in leases] == [0, 4, 8, 12]
    for index in (0, 1, 1):
        made.collected(index, took(4), 1)
    assert [index for index, _ in made.lease_steps(1)] == [1, 0, 1]


def test_a_lease_is_sized_by_its_own_workers_speed():
    made, counters = scheduler("learner.updates_per_step=null")
    counters.updates = 1
    made.lease_steps(0)
    made.collected(0, took(1, seconds=1 / 40), 0)
    made.collected(1, took(1, seconds=1 / 4000), 0)
    assert sizes(made.lease_steps(0)) == [(0, 40 * made.lease_seconds), (1, 4000 * made.lease_seconds)]


def test_in_one_process_no_lease_depends_on_the_time():
    found = []
    for seconds in (1e-5, 100):
        made, _ = scheduler(remote=False)
        made.collected(0, took(made.lease_steps(0)[0][1].steps, seconds), seconds)
        found.append(made.lease_steps(seconds))
    assert found[0] == found[1] != []


def test_leases_end_at_evaluations_and_at_the_budget_and_unused_steps_come_back():
    made, counters = scheduler("workers.count=1 workers.envs=8 eval.every_steps=10 run.env_steps=15 replay.min_size=15")
    assert sizes(made.lease_steps(0)) == [(0, 8), (0, 2)]
    made.collected(0, took(8), 0)
    made.collected(0, took(2), 0)
    assert sizes(made.lease_steps(0)) == [(0, 5)]
    made.collected(0, took(3), 0)
    assert sizes(made.lease_steps(0)) == [(0, 2)] and counters.env_steps == 13


def test_workers_wait_past_the_slack_unless_the_learner_has_nothing_to_draw():
    made, counters = scheduler("learner.slack=20 learner.updates_per_step=0.5")
    counters.env_steps = counters.stored = 52  # (52 - 10) × 0.5 = 21 updates are owed
    assert not made.lease_steps(0) and [made.lease_updates(0) for _ in range(3)] == [10, 10, 0]
    made.learned(LearnResult(0, {}, 0, Starved.NO_ANSWER))
    assert not made.lease_steps(0)
    made.learned(LearnResult(0, {}, 0, Starved.NO_WINDOW))
    assert made.lease_steps(0)


def test_a_stuck_workers_lease_stops_using_the_slack_but_keeps_its_part_of_the_budget():
    made, counters = scheduler("workers.envs=50 learner.slack=30 run.env_steps=150")
    assert sizes(made.lease_steps(0)) == [(0, 50)]
    assert not made.expire(1) and not made.lease_steps(1)
    assert not made.expire(5) and sizes(made.lease_steps(5)) == [(1, 50)]
    made.collected(1, took(50, pushed=0), 5.1)
    made.lease_steps(5.1)
    made.collected(1, took(50, pushed=0), 5.2)
    assert not made.lease_steps(6) and not made.expire(6)
    made.collected(0, took(50), 7)  # it was only slow
    assert (counters.env_steps, made.leased, made.active) == (150, 0, 0)


@pytest.mark.parametrize(("slowest", "limit"), [(0.1, 10), (30, 90)])
def test_the_budgets_last_steps_are_taken_from_a_worker_that_is_slower_than_any_has_been(slowest, limit):
    made, counters = scheduler("run.env_steps=2")
    made.lease_steps(0)
    made.collected(1, took(1), slowest)
    assert not made.expire(limit - 1) and made.expire(limit + 1) == [(0, limit)]
    made.remove_worker(0)
    assert sizes(made.lease_steps(limit + 1)) == [(1, 1)] and counters.env_steps == 1


def test_a_lone_worker_is_never_taken_for_stuck():
    made, _ = scheduler("workers.count=1 run.env_steps=2")
    made.lease_steps(0)
    assert not made.expire(1000)


def test_a_lost_workers_unpushed_steps_are_counted():
    made, counters = scheduler("workers.envs=8")
    made.lease_steps(0)
    made.collected(0, took(8, pushed=3), 0)
    made.remove_worker(0)
    assert (counters.env_steps, counters.stored, counters.lost_steps, made.leased) == (8, 3, 5, 16)


def test_unpushed_steps_earn_updates_and_hold_the_workers_back_but_no_more_than_are_stored():
    made, counters = scheduler("workers.count=1 learner.slack=20")
    made.count(0, took(30, pushed=9))
    assert made.may_collect and made.updates_allowed() == 0
    made.count(0, took(0, pushed=3))
    assert made.updates_allowed() == 12 + 12 - 10
    counters.updates = 1
    made.count(0, took(10, pushed=8))
    assert made.updates_allowed() == 40 - 10 - 1 and not made.may_collect
    counters.updates = 10
    assert made.may_collect


def test_the_updates_for_a_lost_workers_steps_are_made_up_for_by_later_steps():
    made, counters = scheduler()
    made.count(0, took(50))
    made.count(1, took(20, pushed=0))
    counters.updates = made.updates_allowed()
    made.remove_worker(1)
    made.count(0, took(20))
    assert (counters.updates, made.updates_allowed(), made.may_collect) == (60, 0, True)
    made.count(0, took(5))
    assert made.updates_allowed() == 5


def test_a_new_learner_catches_up_though_the_steps_that_earned_its_updates_were_lost():
    made, counters = scheduler()
    made.count(0, took(70, pushed=50))
    counters.updates = made.updates_allowed()
    made.remove_worker(0)
    made.reset_learner(15)
    assert made.updates_allowed() == 60 - 15


def test_a_resume_owes_no_update_for_the_steps_that_were_under_way():
    made, counters = scheduler()
    made.count(0, took(70, pushed=50))
    counters.updates = made.updates_allowed()
    counters.balance(added=50)
    resumed = Scheduler(load_config("pendulum_sac", BASE.split()), counters)
    resumed.add_worker(0)
    resumed.count(0, took(21))
    assert (counters.lost_steps, resumed.updates_allowed()) == (20, 1)


@pytest.mark.parametrize("limit", ["null", "0.0005 learner.slack=10_000"])
def test_fast_workers_stop_near_min_size_until_the_first_update_and_no_lease_floods_the_replay(limit):
    options = "workers.count=1 workers.envs=4096 replay.min_size=100_000 replay.capacity=400_000 run.env_steps=1e9"
    made, counters = scheduler(f"{options} learner.updates_per_step={limit}")
    leases = made.lease_steps(0)
    while leases:
        made.collected(0, took(leases.pop(0)[1].steps, seconds=1e-6), 0)
        leases += made.lease_steps(0)
    assert 100_000 <= counters.env_steps <= 100_000 + 3 * 4096
    counters.updates = 1
    assert sizes(made.lease_steps(0)) == [(0, 24 * 4096)] * 2


def test_each_agent_of_a_team_counts_as_an_env():
    made = Scheduler(load_config("pendulum_sac", f"{BASE} workers.envs=20".split()), Counters(), team_size=3)
    made.add_worker(0)
    assert made.rate.slack == 2 * 2 * 20 * 3 and sizes(made.lease_steps(0))[0] == (0, 60)


def test_a_new_learner_makes_the_lost_updates_again():
    made, counters = scheduler()
    counters.stored, counters.updates = 110, 90
    assert made.lease_updates(0) == 10
    made.reset_learner(60)
    assert made.lease_updates(0) == 40


def test_a_few_updates_wait_a_moment_for_more_while_the_workers_are_busy():
    made, counters = scheduler()
    made.lease_steps(0)
    for now, stored, expected in ((0, 13, 3), (0.1, 16, 0), (0.4, 16, 3)):
        counters.stored = stored
        assert made.lease_updates(now) == expected
