"""Weight decay, and rates that follow a schedule."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from distreplay.agents.optimizers import Adam
from distreplay.collecting.random_actions import epsilons
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.core.schedule import Schedule
from distreplay.learning.rates import ScheduledRates
from distreplay.runtime import launch
from tests.support.agents import Case, changed
from tests.support.runs import events, newest, train

CPU, ROOT = torch.device("cpu"), Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("shape", "quarter"), [("linear", 12.25), ("cosine", 1 + 7.5 * (1 + math.sqrt(0.5))), ("exponential", 8)]
)
def test_a_schedule_goes_from_its_start_to_its_end_and_stays_there(shape, quarter):
    schedule = Schedule(start=16, end=1, steps=100, shape=shape)
    assert [schedule.at(step) for step in (0, 25, 100, 10**20)] == pytest.approx([16, quarter, 1, 1])


def test_adam_with_weight_decay_and_a_schedule_is_torchs_adamw():
    ours, theirs = (torch.nn.Parameter(torch.linspace(-2, 3, 6)) for _ in range(2))
    mine = Adam([ours], Schedule(start=0.1, end=0.01, steps=30, shape="cosine"), weight_decay=0.3, eps=0.1)
    reference = torch.optim.AdamW([theirs], 0.1, weight_decay=0.3, eps=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 30, 0.01)
    for update in range(30):
        mine.lr.seek(update, CPU)
        mine.minimize((ours**4).sum())
        reference.zero_grad()
        (theirs**4).sum().backward()
        reference.step()
        scheduler.step()
    assert_close(ours, theirs)


def test_weight_decay_shrinks_the_networks_and_not_the_temperature():
    case = Case("sac", lr=0.1, weight_decay=0.5, temperature=3.0)
    batch, before = case.batch(), case.agent.weights()
    batch.weight.zero_()
    case.agent.update(batch)
    for name, factor in (("actor.weight0", 0.95), ("critic.bias1", 0.95), ("log_temperature", 1)):
        np.testing.assert_allclose(case.agent.weights()[name], before[name] * factor, rtol=1e-6)


@pytest.mark.parametrize(
    ("rate", "weight"),
    [
        ("lr", "critic.weight0"),
        ("actor_lr", "actor.weight0"),
        ("temperature_lr", "log_temperature"),
        ("tau", "target_critic.weight0"),
        ("model_lr", "learner.projection.weight0"),
        ("momentum", "learner.momentum_projection.weight0"),
    ],
)
def test_each_rate_follows_the_count_of_all_updates_even_where_its_steps_are_delayed(rate, weight):
    case = Case("ksl", actor_every=2, target_every=1, **{rate: Schedule(start=0.1, end=0, steps=3)})
    rates, moved = ScheduledRates(case.agent, case.settings, CPU), []
    for update in range(5):
        before = case.agent.state()
        rates.seek(update)
        case.update()
        moved.append(weight in changed(before, case.agent.state()))
    assert moved[::2] == [True, True, False]


@pytest.mark.parametrize(
    ("config", "tag"), [("pendulum_sac", "critic_lr"), (ROOT / "examples/own_agent/config.yaml", "actor_optimizer_lr")]
)
def test_a_schedule_keeps_its_length_and_its_place_over_a_resume(config, tag, tmp_path):
    train(tmp_path, "agent.lr={start: 0.01, end: 0} run.log_seconds=1e-6", config)
    assert launch.resume(tmp_path, ["run.env_steps=330"]) == 0
    after_resume = events(tmp_path).Scalars(f"schedule/{tag}")[-1].value  # a mean over some of updates 62 to 69
    assert 62 <= round(75 * (1 - after_resume / 0.01)) <= 69
    train(tmp_path, "agent.lr={start: 0.01, end: 0} run.env_steps=360", config, resume=True)
    assert load_config(tmp_path / "config.yaml").agent.lr.steps == 75

    before = newest(tmp_path).learner().arrays
    assert launch.resume(tmp_path, ["run.env_steps=400"]) == 0
    moved = changed(before, newest(tmp_path).learner().arrays)
    assert moved and not any(name.startswith(("actor.", "critic.")) for name in moved)

    before = newest(tmp_path).learner().arrays
    assert launch.resume(tmp_path, ["run.env_steps=440", "agent.lr=0.001"]) == 0
    after = newest(tmp_path).learner().arrays
    assert not any(np.array_equal(x, after[name]) for name, x in before.items() if name.startswith("actor."))


def test_every_env_shares_a_schedule_of_random_actions():
    overrides = ["workers.epsilon={start: 1, end: 0.2}", "workers.count=2", "run.env_steps=1000"]
    assert epsilons(load_config("cartpole_dqn", overrides).resolved().workers, 1, 250) == pytest.approx([0.8] * 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.lr.start=1 agent.lr.end=0 learner.updates_per_step=null", "agent.lr.steps is missing"),
        ("agent.lr.start=1 agent.lr.end=0 agent.lr.shape=exponential", "agent.lr.end must be above 0"),
        ("agent.lr.start=1", "agent.lr.end is missing"),
        ("agent.lr.start=0 agent.lr.end=0", "agent.lr must be above 0"),
        ("agent.tau.start=0.1 agent.tau.end=2", "agent.tau must be at most 1"),
        ("agent.name=my:Agent agent.tau.start=1 agent.tau.end=0", "agent.tau must be a number"),
    ],
)
def test_a_bad_schedule_is_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config({"env": {"id": "Pendulum-v1"}, "agent": {"name": "sac"}}, overrides.split()).resolved()


def test_an_earlier_releases_run_takes_a_schedule_but_no_other_activation(tmp_path):
    run = shutil.copytree(ROOT / "tests/checkpoint/stored/0.1.0/runs/dqn", tmp_path / "run")
    with pytest.raises(InputError, match=r"cannot change agent\.activation"):
        launch.resume(run, ["agent.activation=elu", "run.env_steps=40"])
    assert launch.resume(run, ["agent.lr={start: 0.01, end: 0}", "agent.weight_decay=0.1", "run.env_steps=40"]) == 0
