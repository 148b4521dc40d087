"""The scheduler keeps a learner's process busy with its own envs and updates, on a simulated clock."""

import math
from collections import deque

import pytest

from distreplay.collecting.messages import RolloutResult
from distreplay.config.schema import load_config
from distreplay.learning.messages import LearnResult
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.scheduler import TURN_SECONDS, Scheduler

ROUND_TRIP = 0.003  # from the end of a call, until one that the driver makes in reply can begin
SECONDS = 20


def simulate(envs, ratio, step_seconds, update_seconds, piece_steps):
    """Returns the share of the time in which the process had nothing to do, and its longest queue in seconds."""
    settings = f"workers.envs={envs} learner.updates_per_step={ratio or 'null'} replay.min_size={2 * envs}"
    unending = "replay.capacity=1e6 run.env_steps=1e12 eval.every_steps=1e12"
    config = load_config(
        "pendulum_sac", f"replay.on_learner=true workers.on_learner=true {settings} {unending}".split()
    )
    scheduler = Scheduler(config, Counters())
    scheduler.add_worker(0)
    answers = deque()  # when each call ends, and its result
    now = free_at = busy = longest = 0.0
    updates = steps = pushed = 0

    def queue(seconds, result):
        nonlocal free_at, busy, longest
        free_at = max(free_at, now) + seconds
        busy += seconds
        longest = max(longest, free_at - now)
        answers.append((free_at, result))

    while now < SECONDS:
        while leased := scheduler.lease_updates(now):
            made = min(leased, math.ceil(TURN_SECONDS / update_seconds) + 1)
            updates += made
            queue(made * update_seconds, LearnResult(updates, {}, 0, None))
        for _, lease in scheduler.lease_steps(now):
            rounds = min(lease.steps // envs, math.ceil(lease.seconds / step_seconds))
            steps += rounds * envs
            complete = steps - steps % (piece_steps * envs)
            queue(rounds * step_seconds, RolloutResult(rounds * envs, rounds * step_seconds, complete - pushed))
            pushed = complete
        ended, result = answers.popleft()
        now = max(now, ended + ROUND_TRIP)
        if isinstance(result, LearnResult):
            scheduler.learned(result)
        else:
            scheduler.collected(0, result, now)
    return 1 - busy / free_at, longest


@pytest.mark.parametrize(
    ("envs", "ratio", "step_seconds", "update_seconds", "piece_steps"),
    [
        (4096, 8 / 4096, 0.003, 0.0012, 8),
        (4096, 8 / 4096, 0.0005, 0.0002, 8),
        (4096, 2 / 4096, 0.02, 0.003, 8),
        (4096, 8 / 4096, 0.002, 0.02, 8),
        (1024, None, 0.005, 0.003, 4),
        (16, 0.25, 0.004, 0.003, 25),
        (1, 1, 0.0001, 0.002, 100),
    ],
)
def test_the_process_does_not_wait_for_the_driver_and_no_call_waits_long(
    envs, ratio, step_seconds, update_seconds, piece_steps
):
    idle, longest_queue = simulate(envs, ratio, step_seconds, update_seconds, piece_steps)
    assert idle < 0.01 and longest_queue < 0.5
