"""The compiler's library for each agent, against the eager update. Each takes a real build."""

import pytest

from distreplay.loops.compiled.update import CompiledUpdate
from tests.agents.helpers import SETTINGS
from tests.loops.updates import assert_same_update, make_case


@pytest.mark.parametrize("label", ["guided" if name == "sac" else name for name in SETTINGS])
def test_the_compiled_update_equals_the_eager_one(label):
    small = {"hidden": (16,), "target_every": 1} | ({} if label == "dqn" else {"actor_every": 1})
    case, other = make_case(label, **small), make_case(label, **small)
    step = CompiledUpdate(other.agent, wait=True)
    for _ in range(10):
        assert_same_update(case, other, step)
    assert step.fallback_reason is None and step.in_use
