"""Tracing an update, and when the compiled one is used."""

import os
import re
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from distreplay import Agent, Update
from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.settings import OwnAgentSettings
from distreplay.learning.compiled import update as switching
from distreplay.learning.compiled.group_update import GroupUpdate
from distreplay.learning.compiled.library import Library
from distreplay.learning.compiled.update import CompiledUpdate
from distreplay.learning.fast_update import FastUpdate
from distreplay.learning.settings import LearnerSettings
from distreplay.learning.snapshot import Snapshot
from distreplay.runtime.learner_assembly import make_learner
from tests.support.agents import Case, changed
from tests.support.learners import learner, plans
from tests.support.runs import SMALL
from tests.support.updates import CELLS, OPTIONS, assert_same_update, batches, interpret, make_case


@pytest.fixture
def interpreted(monkeypatch):
    return interpret(monkeypatch)


class Regression(Agent):
    """A user's agent, with torch's own layers and optimiser. `habit` is called in each update."""

    traceable = True

    def __init__(self, habit=lambda agent, loss: loss, optimizer=torch.optim.AdamW):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.optimizer = optimizer(self.net.parameters(), weight_decay=0.5, fused=True)
        self.habit, self.calls, self.average = habit, 0, torch.zeros(())
        self.counts = {"calls": 0}
        self.rng = np.random.default_rng(0)

    def update(self, batch):
        error = self.net(batch.obs["obs"]).squeeze(1) - batch.reward
        loss = self.habit(self, error.square().mean())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.updates.add_(1)
        return Update(error.detach().abs(), {"loss": loss.detach()})


def own(*args, **options):
    case = Case("sac")
    case.agent = Regression(*args, **options)
    return case


def assert_same_weights_after(updates, case, other):
    """Update the agent of `case` eagerly, and that of `other` through a `CompiledUpdate`, which is returned."""
    step = CompiledUpdate(other.agent, wait=True)
    for seed in range(updates):
        given, _ = batches(case)
        for update in case.agent.update, step:
            torch.manual_seed(seed)
            update(given)
    torch.testing.assert_close(other.agent.state(), case.agent.state())
    return step


def counts_in_python(agent, loss):
    agent.calls += 1
    return loss * (agent.calls % 8 > 0)


def counts_in_a_dict(agent, loss):
    agent.counts["calls"] += 1
    return loss * (agent.counts["calls"] % 8 > 0)


def rebinds(agent, loss):
    agent.average = 0.9 * agent.average + loss.detach()
    return loss / agent.average


@pytest.mark.parametrize("label", OPTIONS | CELLS)
def test_a_trace_stands_for_every_later_update_of_its_phase(label, interpreted):
    case, other = make_case(label), make_case(label)
    step = CompiledUpdate(other.agent, wait=True)
    for _ in range(24):
        assert_same_update(case, other, step)
    assert step.fallback_reason is None and step.in_use


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_an_own_agent_with_torchs_optimiser_is_traced(optimizer, interpreted):
    case, other = own(optimizer=optimizer), own(optimizer=optimizer)
    step = assert_same_weights_after(10, case, other)
    assert step.fallback_reason is None and step.in_use


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (lambda agent, loss: loss / loss.item(), "it reads the values of a tensor at .*test_compiled.py"),
        (lambda agent, loss: loss * torch.normal(loss.detach(), 1.0), "parameters are tensors"),
        (lambda agent, loss: loss * agent.rng.random(), "different operations"),
        (lambda agent, loss: loss * (int(agent.updates) % 8 < 7), "no `phase` of its own, at .*test_compiled.py"),
        (counts_in_python, "changes the number `calls`"),
        (counts_in_a_dict, "changes the number `counts.calls`"),
        (rebinds, "different tensors"),
    ],
)
def test_an_update_that_a_trace_would_freeze_stays_eager_and_says_why(habit, reason, interpreted):
    case, other = own(habit), own(habit)
    step = assert_same_weights_after(8, case, other)
    assert not step.in_use and re.search(reason, step.fallback_reason)


def test_a_period_that_a_subclass_adds_gets_a_phase(interpreted):
    def shrinking():
        case = make_case("dqn")
        agent = case.agent
        update = agent.update

        def update_and_shrink(batch):
            if agent.due(7):
                next(agent.critic.parameters()).detach().mul_(0.5)
            return update(batch)

        agent.update = update_and_shrink
        return case

    step = assert_same_weights_after(16, shrinking(), shrinking())
    assert step.in_use and step.fallback_reason is None


def test_a_library_that_computes_something_else_is_never_used(interpreted, monkeypatch):
    case, other = make_case("sac"), make_case("sac")
    load = Library.load
    monkeypatch.setattr(Library, "load", lambda *given: lambda x: load(*given)([-x[0], *x[1:]]))
    step = CompiledUpdate(other.agent, wait=True)
    for _ in range(switching.WARM_UP + switching.MOST_MISSES):
        assert_same_update(case, other, step)
    assert "unlike the eager update's" in step.fallback_reason


def test_a_few_failed_comparisons_change_no_update_and_keep_the_library(interpreted, monkeypatch):
    case, other = make_case("sac"), make_case("sac")
    load = Library.load
    signs = iter([-1] * (switching.MOST_MISSES - 1))
    monkeypatch.setattr(Library, "load", lambda *given: lambda x: load(*given)([next(signs, 1) * x[0], *x[1:]]))
    step = CompiledUpdate(other.agent, wait=True)
    for _ in range(switching.WARM_UP + switching.MOST_MISSES + 2):
        assert_same_update(case, other, step)
    assert step.fallback_reason is None and step.in_use


@pytest.mark.parametrize("stale", ["critic.bias2", "critic.weight1", "actor.bias2"])
def test_the_compilers_tests_would_find_one_weight_that_is_read_a_step_late(stale, interpreted, monkeypatch):
    case, other = make_case("sac"), make_case("sac")
    weight = other.agent.get_parameter(stale)
    load = Library.load

    def faulty(function, inputs):
        """It computes with the weight from after the step, and still takes that step from the right one."""
        start = Snapshot(inputs)
        old = weight.detach().clone()
        function(inputs)
        new = weight.detach().clone()
        start.restore()
        weight.detach().copy_(new)
        outputs = function(inputs)
        weight.detach().sub_(new - old)
        return outputs

    monkeypatch.setattr(Library, "load", lambda *given: partial(faulty, load(*given)))
    step = CompiledUpdate(other.agent, wait=True)
    for _ in range(switching.WARM_UP):
        assert_same_update(case, other, step)
    with pytest.raises(AssertionError, match=r"Not equal to tolerance|not close"):
        assert_same_update(case, other, step)


@pytest.mark.parametrize("load", ["SAC with self-imitation", "R2D2 on 1 × 84 × 84"])
def test_a_stop_during_the_wait_for_a_build_changes_no_later_update(load, interpreted, monkeypatch):
    monkeypatch.setattr("distreplay.runtime.learner_assembly.stop_requested", lambda: True)
    monkeypatch.setattr(Library, "build", lambda _: None)
    whole, stopped = (learner(load, "cpu", small=True, batch_size=8, compile=True)[0] for _ in range(2))
    whole.learn(6, 0.4, np.inf)
    with monkeypatch.context() as building:
        building.setattr(Library, "ready", lambda _: False)
        for _ in range(2):
            assert stopped.learn(6, 0.4, np.inf).updates == switching.WARM_UP
    stopped.learn(6 - switching.WARM_UP, 0.4, np.inf)
    assert not changed(whole.state().arrays, stopped.state().arrays)


def test_a_library_is_checked_again_on_another_number_of_threads(interpreted, monkeypatch):
    case, other, threads = make_case("sac"), make_case("sac"), torch.get_num_threads()
    load = Library.load
    monkeypatch.setattr(
        Library, "load", lambda *given: lambda x: load(*given)([x[0] * torch.get_num_threads(), *x[1:]])
    )
    step = CompiledUpdate(other.agent, wait=True)
    for count in (1,) * 8 + (2,) * switching.MOST_MISSES + (threads,):
        torch.set_num_threads(count)
        assert_same_update(case, other, step)
    assert "unlike the eager update's" in step.fallback_reason


def test_only_own_code_that_opts_in_is_traced():
    settings, cpu = OwnAgentSettings(name="mine:Regression"), torch.device("cpu")
    make = partial(FastUpdate, settings=settings, learner=LearnerSettings(), device=cpu, remote=True)
    agent = Regression()
    assert isinstance(make(agent).update, CompiledUpdate)
    assert make(agent, remote=False).update == agent.update and make(agent, remote=False).note is None
    assert isinstance(make(agent, learner=LearnerSettings(count=2)).update, GroupUpdate)
    agent.traceable = False
    assert make(agent).note == "The update stays eager, as Regression does not set `traceable = True`."


def test_a_scheduler_whose_first_step_comes_late_is_followed(interpreted):
    case = own(lambda agent, loss: agent.schedule.step() or loss)
    agent = case.agent
    agent.schedule = torch.optim.lr_scheduler.StepLR(agent.optimizer, 10, 0.5)
    agent.optimizer.step()
    fast = FastUpdate(agent, OwnAgentSettings(name="mine:Regression"), LearnerSettings(), torch.device("cpu"), True)
    for _ in range(20):
        fast.update(batches(case)[0])
    assert agent.optimizer.param_groups[0]["lr"] == 1e-3 / 4 and "the scheduler schedule" in fast.note


def test_without_a_compiler_the_learner_says_so_and_goes_on(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    plan, buffer = plans(DQNSettings(hidden=(4,)), (3,), 100)
    settings = LearnerSettings(batch_size=8, device="cpu", compile=True)
    trainer = make_learner(
        agent=plan, settings=settings, replay=buffer.plan, shards=buffer.router.handles, seed=np.random.SeedSequence(0)
    )
    report = trainer.learn(10, 0.4, np.inf)
    assert report.updates == 10 and report.note.startswith("The update stays eager") and "C++ compiler" in report.note


@pytest.mark.slow
def test_a_run_whose_library_was_cut_to_64_kb_compiles_it_again(tmp_path):
    line = [sys.executable, "-m", "distreplay", "train", "pendulum_sac", *SMALL.split(), "runtime.mode=serial"]
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    for run in "first", "second":
        subprocess.run([*line, "learner.compile=true", f"run.dir={tmp_path / run}"], env=variables, check=True)
        (library,) = tmp_path.glob("distreplay/updates/*.so")
        assert library.stat().st_size > 64_000
        os.truncate(library, 64_000)


def test_updates_go_on_during_the_build_and_a_resume_from_the_cache_is_bit_for_bit(monkeypatch):
    monkeypatch.setattr(switching, "WORTH_SECONDS_ALONE", 0.0)
    case, other = own(), own()
    step = CompiledUpdate(other.agent, wait=False)
    eager = 0
    while not step.in_use:
        assert step.fallback_reason is None
        given, _ = batches(case)
        for update in case.agent.update, step:
            torch.manual_seed(eager)
            update(given)
        eager += 1
        time.sleep(0.1)
    assert eager > 10
    torch.testing.assert_close(other.agent.state(), case.agent.state())

    monkeypatch.setattr(Library, "build", lambda _: pytest.fail("It is in the cache."))
    whole, resumed = own().agent, own().agent
    steps = [CompiledUpdate(whole, wait=True)]
    for seed in range(30):
        if seed == 13:
            resumed.load_state(whole.state())
            steps.append(CompiledUpdate(resumed, wait=True))
        given, _ = batches(case)
        for update in steps:
            torch.manual_seed(seed)
            update(given)
    assert all(update.in_use for update in steps) and not changed(whole.state(), resumed.state())
