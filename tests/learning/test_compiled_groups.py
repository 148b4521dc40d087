"""Several learners with a compiled update, each on a thread."""

import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import _python_dispatch

from distreplay.core.errors import ActorLost
from distreplay.learning.compiled.group_update import GroupUpdate
from distreplay.learning.compiled.library import CannotCompile, Library
from distreplay.learning.compiled.update import MOST_MISSES, WARM_UP, StillCompiling
from tests.support.agents import Case, changed
from tests.support.learner_groups import join, together
from tests.support.updates import interpret

LEARNER = threading.local()


@pytest.fixture(autouse=True)
def shared_by_threads(monkeypatch):
    """The threads share torch's generator, and its flags for dispatch modes."""
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.3))
    for flag in [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]:
        monkeypatch.setattr(_python_dispatch, flag, False)


class Pair:
    """Two learners that compile, beside two that stay eager. `compiled` counts the calls of each one's library."""

    def __init__(self, monkeypatch, name, wait=False, **options):
        self.cases, self.twins = ([Case(name, normalize=True, **options) for _ in range(2)] for _ in range(2))
        join(self.cases)
        join(self.twins)
        self.steps = [GroupUpdate(case.agent, wait, patience=0) for case in self.cases]
        self.compiled = [0, 0]
        load = Library.load

        def counted(function, inputs):
            self.compiled[LEARNER.rank] += 1
            return function(inputs)

        monkeypatch.setattr(Library, "load", lambda *given: partial(counted, load(*given)))

    def step(self, rank, batch):
        LEARNER.rank = rank
        try:
            return self.steps[rank](batch).td_error
        except StillCompiling:
            return None

    def update(self):
        """Returns whether an update was made. It must leave the two equal, and close to the eager ones."""
        batches = [self.cases[0].batch(16) for _ in range(2)]
        for twin in self.twins:
            twin.agent.load_state(self.cases[0].agent.state())
        found = together(self.step, range(2), batches)
        is_made = found[0] is not None
        if is_made:
            expected = together(lambda twin, batch: twin.agent.update(batch).td_error, self.twins, batches)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        first, second, eager = (case.agent.state() for case in (*self.cases, self.twins[0]))
        assert not changed(first, second)
        for name, value in eager.items():
            np.testing.assert_allclose(first[name], value, rtol=1e-3, atol=2e-5, err_msg=name)
        return is_made


def ready_for(ranks, monkeypatch):
    monkeypatch.setattr(Library, "ready", lambda _: LEARNER.rank in ranks)
    monkeypatch.setattr(Library, "build", lambda _: None)


@pytest.mark.parametrize(("name", "options"), [("dqn", {}), ("xqc", {"actor_every": 2})])
def test_learners_switch_together_when_one_has_its_library_first(name, options, monkeypatch):
    interpret(monkeypatch)
    pair = Pair(monkeypatch, name, **options)
    ready_for({1}, monkeypatch)
    for _ in range(WARM_UP + 5):
        pair.update()
    checks = pair.compiled[1]
    for _ in range(2):
        pair.update()
    assert checks and pair.compiled == [0, checks]
    ready_for({0, 1}, monkeypatch)
    for _ in range(6):
        pair.update()
    assert min(pair.compiled[0], pair.compiled[1] - checks) >= 4
    assert [step.fallback_reason for step in pair.steps] == [None, None]


def test_learners_wait_for_the_last_library(monkeypatch):
    interpret(monkeypatch)
    pair = Pair(monkeypatch, "dqn", wait=True)
    ready_for({0}, monkeypatch)
    assert [pair.update() for _ in range(WARM_UP + 3)] == [True] * (WARM_UP + 1) + [False] * 2
    ready_for({0, 1}, monkeypatch)
    assert all(pair.update() for _ in range(3)) and min(pair.compiled) >= 3


def fails(function, inputs):
    raise RuntimeError("it is broken")


def misreads_the_rewards(function, inputs):
    return function([-x if x.shape == (16,) and x.is_floating_point() else x for x in inputs])


@pytest.mark.parametrize("fault", [fails, misreads_the_rewards, None])
def test_all_stay_eager_if_one_cannot_compile(fault, monkeypatch):
    interpret(monkeypatch)
    load = Library.load

    def faulty(*given):
        if not LEARNER.rank:
            return load(*given)
        if fault is None:
            raise CannotCompile("it does not load")
        return partial(fault, load(*given))

    monkeypatch.setattr(Library, "load", faulty)
    pair = Pair(monkeypatch, "dqn")
    assert all(pair.update() for _ in range(WARM_UP + MOST_MISSES + 3))
    assert pair.steps[0].fallback_reason == "another learner cannot compile it"
    assert pair.steps[1].fallback_reason and not any(step.in_use for step in pair.steps)


@pytest.mark.slow
def test_real_libraries_exchange_in_order_and_tell_of_a_lost_learner(monkeypatch):
    pair = Pair(monkeypatch, "dqn", wait=True, hidden=(16,), target_every=1)
    while min(pair.compiled) < 6:
        pair.update()
        assert [step.fallback_reason for step in pair.steps] == [None, None]
        time.sleep(0.2 * any(step.building for step in pair.steps))

    def leave_after_the_vote():
        group = pair.cases[1].agent.team
        group.maxima([False] * 3)
        del group._hosts, group._devices

    def go_on():
        with pytest.raises(ActorLost, match="lost touch"):
            pair.step(0, pair.cases[0].batch(16))

    together(lambda work: work(), [go_on, leave_after_the_vote])
