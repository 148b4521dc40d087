"""The compiler's library for each agent, against the eager update. Each takes a real build."""

import numpy as np
import pytest
import torch

from distreplay.learning.compiled.library import Library
from distreplay.learning.compiled.update import CompiledUpdate
from tests.support.agents import SETTINGS
from tests.support.updates import CELLS, assert_same_update, batches, interpret, make_case, other_floats

# The case with the most kinds of operation stands for its agent, and KSL's update holds all of DrQ's.
RICHEST = {"sac": "guided", "xqc": "schedules", "btr": "residual_encoder"}
# test_compiled.py checks these agents' traces, with no build.
SLOW = ("td3", "tqc", "sunrise", "ksl", "gru")
LABELS = [RICHEST.get(name, name) for name in SETTINGS if name != "drq"] + list(CELLS)


@pytest.mark.parametrize("label", [pytest.param(one, marks=[pytest.mark.slow] * (one in SLOW)) for one in LABELS])
def test_the_compiled_update_equals_the_eager_one(label, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as in a learner's process
    small = {"hidden": (16,), "target_every": 1} | (
        {} if label in ("dqn", "residual_encoder", "lstm", "schedules") else {"actor_every": 1}
    )
    case, other = make_case(label, **small), make_case(label, **small)
    step = CompiledUpdate(other.agent, wait=True)
    for threads in (1, 1, 1, 1, 1, 3, 3, 2, 2, torch.get_num_threads()):
        torch.set_num_threads(threads)
        assert_same_update(case, other, step)
    if label == "ksl" and torch.__version__ < (2, 13) and "CppCompileError" in str(step.fallback_reason):
        pytest.xfail("torch 2.12 writes invalid C++ for it, so the update stays eager")
    assert step.fallback_reason is None and step.in_use

    monkeypatch.setattr(Library, "build", lambda _: pytest.fail("Other floats need no build."))
    changed = {name: value for name, value in vars(other_floats(case.settings)).items() if name != "name"}
    case, other = make_case(label, **changed), make_case(label, **changed)
    step = CompiledUpdate(other.agent, wait=True)
    for _ in range(7):
        assert_same_update(case, other, step)
    assert step.fallback_reason is None and step.in_use


@pytest.mark.parametrize("built", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_in_bfloat16_the_gradients_are_the_eager_ones_but_for_rounding(built, monkeypatch):
    if not built:
        interpret(monkeypatch)
    case, other = (make_case("sac", hidden=(40, 33, 64)) for _ in range(2))
    step = CompiledUpdate(other.agent, wait=True)
    for each in case, other:
        each.agent.use_precision(torch.bfloat16)
    for seed in range(7):
        other.agent.load_state(case.agent.state())
        batch, _ = batches(case)
        errors = []
        for update in case.agent.update, step:
            torch.manual_seed(seed)
            errors.append(update(batch).td_error)
        torch.testing.assert_close(*errors, rtol=0, atol=0.01)
        found = other.agent.state()
        for name, expected in case.agent.state().items():
            if ".first." in name:
                assert np.linalg.norm(found[name] - expected) <= 0.03 * np.linalg.norm(expected), name
    assert step.fallback_reason is None and step.in_use
