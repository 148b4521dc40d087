"""The compiler's library for each agent, against the eager update. Each takes a real build."""

import pytest
import torch

from distreplay.learning.compiled.update import CompiledUpdate
from tests.support.agents import SETTINGS
from tests.support.updates import assert_same_update, make_case

# The case with the most kinds of operation stands for its agent, and KSL's update holds all of DrQ's.
RICHEST = {"sac": "guided", "xqc": "schedules", "btr": "residual_encoder"}
# test_compiled.py checks these agents' traces, with no build.
SLOW = ("td3", "tqc", "sunrise", "ksl")
LABELS = [RICHEST.get(name, name) for name in SETTINGS if name != "drq"]


@pytest.mark.parametrize("label", [pytest.param(one, marks=[pytest.mark.slow] * (one in SLOW)) for one in LABELS])
def test_the_compiled_update_equals_the_eager_one(label, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as in a learner's process
    small = {"hidden": (16,), "target_every": 1} | ({} if label in ("dqn", "residual_encoder") else {"actor_every": 1})
    case, other = make_case(label, **small), make_case(label, **small)
    step = CompiledUpdate(other.agent, wait=True)
    for threads in (1, 1, 1, 1, 1, 3, 3, 2, 2, torch.get_num_threads()):
        torch.set_num_threads(threads)
        assert_same_update(case, other, step)
    if label == "ksl" and torch.__version__ < (2, 13) and "CppCompileError" in str(step.fallback_reason):
        pytest.xfail("torch 2.12 writes invalid C++ for it, so the update stays eager")
    assert step.fallback_reason is None and step.in_use
