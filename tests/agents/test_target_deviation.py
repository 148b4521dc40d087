"""XQC's `target_deviation`: where the actor starts, and the entropy that the temperature aims for."""

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

from distreplay.core.errors import InputError
from distreplay.core.schedule import Schedule
from distreplay.learning.rates import ScheduledRates
from tests.support.agents import Case
from tests.support.runs import train


def policy_of(case):
    agent = case.agent
    return agent.policy(agent.actor(case.batch().obs["obs"], "running"))


@pytest.mark.parametrize("options", [{}, {"log_std": "tanh", "torso": "residual"}, {"torso": "mlp"}])
def test_the_actor_starts_at_the_middle_with_that_deviation_and_leaves_it_slowly(options):
    case = Case("xqc", target_deviation=0.15, lr=1e-4, **options)
    mean, log_std = policy_of(case)
    assert not mean.any()
    assert_close(log_std.exp(), torch.full_like(log_std, 0.15))
    for _ in range(4):
        case.update()
    assert 0 < policy_of(case)[0].abs().max() < 0.05


def test_the_wanted_entropy_is_that_of_normal_noise_along_the_schedule():
    agent = Case("xqc", target_deviation=Schedule(start=0.3, end=0.1, steps=100)).agent
    rates = ScheduledRates(agent, agent.settings, torch.device("cpu"))
    for updates, deviation in [(0, 0.3), (50, 0.2), (500, 0.1)]:
        rates.seek(updates)
        assert_close(agent.wanted_entropy(), Normal(0.0, deviation).entropy() * agent.actions.width)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_deviation": 0.0}, "target_deviation"),
        ({"target_deviation": 0.5}, "0.4"),
        ({"target_deviation": Schedule(start=0.2, end=0.0, steps=10)}, "target_deviation"),
        ({"target_deviation": 0.2, "target_entropy": -1.0}, "only one"),
    ],
)
def test_a_deviation_that_cannot_be_reached_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Case("xqc", **options)


def test_fine_tuning_refuses_to_scale_a_free_last_layer(tmp_path):
    quick = "agent.name=xqc agent.hidden=[8] run.env_steps=60"
    train(tmp_path / "first", f"{quick} agent.target_deviation=0.2")
    with pytest.raises(InputError, match=r"Set agent\.target_deviation"):
        train(tmp_path / "second", f"{quick} run.init_from={tmp_path}/first")
