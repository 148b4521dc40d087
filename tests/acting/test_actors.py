"""What an actor carries between steps, and uniform actions in the place of its own."""

import numpy as np
import pytest
from gymnasium import spaces

from distreplay.acting.exploration import UniformActor, random_override
from distreplay.acting.torch_actor import TorchActor
from distreplay.agents.algorithms.xqc_settings import XQCSettings
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.core.actions import ActionParts
from distreplay.core.actor import blank_state
from distreplay.core.spaces import Space

BOX = Space.of(spaces.Box(-1, 1, (1,)), "action")


def run_lengths(actor, rows, steps):
    """For how many steps in a row each env's action stays the same, under one observation."""
    obs = {"obs": np.zeros((rows, 2), np.float32)}
    state = blank_state(actor, rows)
    actions = []
    with TorchStream(0):
        for _ in range(steps):
            action, state, _ = actor.step(obs, state, True)
            actions.append(action[:, 0])
    changes = np.diff(actions, axis=0) != 0
    return [np.diff(np.flatnonzero(column)) for column in changes.T]


def test_each_env_holds_its_noise_for_k_steps_with_a_chance_of_1_over_k_squared():
    plan = AgentPlan(XQCSettings(hidden=(4,), noise_repeat=16), Space.of(spaces.Box(-1, 1, (2,))), BOX)
    actor = TorchActor(plan, TorchStream(0), explores=True)
    actor.passes.use_graphs(20, np.random.default_rng(0))
    each = run_lengths(actor, 20, 600)
    lengths = np.concatenate(each)
    chances = np.arange(1.0, 17) ** -2
    assert lengths.max() <= 16 and each[0].tolist() != each[1].tolist()
    assert np.bincount(lengths, minlength=17)[1:] / len(lengths) == pytest.approx(chances / chances.sum(), abs=0.025)
    assert TorchActor(plan, TorchStream(0)).state_size == 0


def test_a_uniform_actor_holds_each_action_as_long_as_it_is_told():
    actor = UniformActor(ActionParts(BOX), np.random.default_rng(0), holds=(1, 5))
    assert set(np.concatenate(run_lengths(actor, 3, 100))) == {1, 5}


def test_uniform_actions_of_an_unbounded_box_are_finite_and_within_it():
    space = spaces.Box(np.array([-np.inf, 5, -np.inf], "f"), np.array([np.inf, np.inf, -7], "f"))
    actions = ActionParts(Space.of(space, "action")).random(1000, np.random.default_rng(0))
    assert actions.min(0) == pytest.approx([-1, 5, -9], abs=0.02)
    assert actions.max(0) == pytest.approx([1, 7, -7], abs=0.02)


@pytest.mark.parametrize(("space", "both"), [(spaces.MultiDiscrete([3, 3]), 0.09), (spaces.Box(-1, 1, (2,)), 0.3)])
def test_branches_explore_apart_and_continuous_values_together(space, both):
    rates = np.repeat([0, 0.3], 10_000)
    override = random_override(ActionParts(Space.of(space, "action")), {}, rates, np.random.default_rng(0))
    where = np.broadcast_to(override.where, (len(rates), 2))
    assert not where[:10_000].any()
    assert where[10_000:].mean() == pytest.approx(0.3, abs=0.02)
    assert where[10_000:].all(1).mean() == pytest.approx(both, abs=0.02)
