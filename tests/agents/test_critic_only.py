"""Leaves that only critics see: they change values, and never an action."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from distreplay.acting.carry import carry_of
from distreplay.agents.build import for_acting
from distreplay.agents.plan import AgentPlan
from distreplay.agents.summary import summarize
from tests.support.agents import changed, image, vector
from tests.support.updates import batches, make_case

ROWS = 6
PRIVILEGED = spaces.Dict(cell=spaces.Discrete(3), speed=vector(2))
OBSERVATIONS = {
    "vectors": spaces.Dict(hidden=PRIVILEGED, state=vector(3)),
    "shared_camera": spaces.Dict(camera=image(16, 16, 3), hidden=PRIVILEGED),
    "hidden_camera": spaces.Dict(hidden=image(16, 16, 3), state=vector(3)),
    "two_cameras": spaces.Dict(camera=image(16, 16, 3), hidden=image(16, 16, 3), state=vector(3)),
}
MIXED_ACTION = spaces.Dict(gear=spaces.Discrete(3), push=vector(2))
ON_VECTORS = ("sac", "td3", "tqc", "xqc", "flash_sac", "sunrise", "guided", "cloning", "gru", "mixed")
ON_IMAGES = ("drq", "ksl", "xqc", "gru")
CASES = [
    *((label, "vectors") for label in ON_VECTORS),
    *((label, obs) for label in ON_IMAGES for obs in OBSERVATIONS if obs != "vectors"),
]


def make(label, obs):
    options = {"obs": OBSERVATIONS[obs], "critic_only": ("hidden",), "normalize": True}
    return make_case("sac", action=MIXED_ACTION, **options) if label == "mixed" else make_case(label, **options)


def trained(label, obs):
    case = make(label, obs)
    for _ in range(2):
        batch, further = batches(case)
        case.agent.update(batch, **further)
    for_acting(case.agent)
    return case


def is_hidden(path):
    return path.startswith("hidden")


@torch.no_grad()
def play(case, steps, explore):
    """The actions, and the memory after each."""
    prior = getattr(case.settings, "prior", None)
    carry = carry_of(case.agent, AgentPlan(case.settings, case.obs, case.action), explores=True)
    state = torch.zeros(ROWS, carry.size)
    torch.manual_seed(0)
    played = []
    for obs in steps:
        if prior:
            action = case.agent.act(obs, explore, torch.zeros(ROWS, 1, 2))
        else:
            action, state = carry.choose(obs, state, explore)
            state = carry.after(state, action)
        played.append((action, state))
    return played


@pytest.mark.parametrize(("label", "obs"), CASES)
def test_privileged_leaves_change_the_values_and_neither_an_action_nor_a_memory(label, obs):
    case = trained(label, obs)
    steps = [case.draw(case.obs, ROWS) for _ in range(3)]
    others = [one | {path: x for path, x in case.draw(case.obs, ROWS).items() if is_hidden(path)} for one in steps]
    without = [{path: x for path, x in one.items() if not is_hidden(path)} for one in steps]
    played = {explore: play(case, steps, explore) for explore in (False, True)}
    action, memory = played[False][0]
    with torch.no_grad():
        values = [case.agent.action_value(one[1], action, memory) for one in (steps, others)]
    assert (values[0] != values[1]).all()

    weights = case.agent.weights()
    case.agent.load_weights(
        {name: np.full_like(x, np.nan) if _of_critics(case, name, x) else x for name, x in weights.items()}
    )
    assert changed(weights, case.agent.weights()) >= {name for name in weights if "critic_only" in name}
    for explore, expected in played.items():
        for given in (others, without):
            torch.testing.assert_close(play(case, given, explore), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("label", "obs"), CASES)
def test_the_summary_counts_the_parameters_that_are_trained(label, obs):
    case = make(label, obs)
    summary = summarize(case.settings, case.obs, case.action, 1)
    assert summary.parameters == sum(x.numel() for x in case.agent.parameters() if x.requires_grad)
    assert [", only for critics:" in line for line in summary.parts[:-1]] == list(map(is_hidden, case.obs.leaves))


def _of_critics(case, name, array):
    """Acting runs the core of a recurrent agent's critics, but not their torso."""
    return array.dtype.kind == "f" and (case.agent.is_critic(name) or name.startswith("critic.torso."))
