"""The choice of the learner's threads, on a made-up clock."""

from types import SimpleNamespace

import pytest

from distreplay.learning import threads


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(now=0.0, threads=1)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: machine.now))
    torch = SimpleNamespace(
        get_num_threads=lambda: machine.threads, set_num_threads=lambda n: setattr(machine, "threads", n)
    )
    monkeypatch.setattr(threads, "torch", torch)
    return machine


def share_of_the_best(machine, choice, seconds_by_threads, seconds):
    end, updates = machine.now + seconds, 0
    while machine.now < end:
        machine.now += (took := seconds_by_threads[machine.threads])
        choice.timed(took)
        updates += 1
    return updates * min(seconds_by_threads.values()) / seconds


def test_the_faster_number_of_threads_is_found_again_whenever_the_load_changes(machine):
    choice, quiet, busy = threads.ThreadChoice(1, 4), {1: 0.01, 4: 0.004}, {1: 0.01, 4: 0.1}
    assert share_of_the_best(machine, choice, quiet, 100) > 0.97
    assert share_of_the_best(machine, choice, busy, 100) > 0.97
    assert share_of_the_best(machine, choice, quiet, 300) > 0.9
    choice.make_room()
    assert machine.threads == 1


@pytest.mark.parametrize(("with_draws", "faster"), [(True, 1), (False, 4)])
def test_draws_count_where_the_same_threads_gather_them(machine, with_draws, faster):
    choice = threads.ThreadChoice(1, 4, with_draws)
    updates = {1: 0, 4: 0}
    while machine.now < 100:
        update, draw = {1: (0.002, 0.001), 4: (0.001, 0.01)}[machine.threads]
        updates[machine.threads] += 1
        machine.now += update + draw
        choice.timed(update, draw)
    assert updates[faster] > 0.9 * sum(updates.values())
