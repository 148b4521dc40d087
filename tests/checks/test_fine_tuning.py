"""A run that starts from earlier weights acts as they did, or is refused. What its config sets holds."""

import math
import re

import numpy as np
import pytest
import torch

from distreplay import load_policy
from distreplay.acting.policy import Policy
from distreplay.agents.build import make_agent
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.preflight import prepare
from distreplay.config.reader import dump
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.core.snapshot import Weights
from distreplay.core.weights import pack_weights
from distreplay.datasets import read_dataset
from distreplay.runtime.jobs.submit import _first_values
from examples.own_agent.ddpg import DDPG
from tests.support.cli import run_cli
from tests.support.runs import train

SHAPED = {"env": {"id": "tests.support.envs.shaped:Shaped"}, "agent": {"name": "sac", "hidden": [4]}}
OWN = "agent.name=tests.checks.test_fine_tuning:Tuned"
CHOICES = "env.kwargs.action=three"
PRIOR = "agent.prior.path=tests/checkpoint/stored/0.1.0/priors/dot.safetensors"


class Tuned(DDPG):
    def __init__(self, settings, obs, action, alpha=1.0, sign=1):
        super().__init__(settings, obs, action)
        self.alpha = torch.nn.Buffer(torch.tensor(alpha))
        self.sign = sign

    def act(self, obs, explore):
        return self.sign * super().act(obs, explore)


def setup_of(overrides, source=SHAPED):
    return prepare(load_config(source, re.split(r" +(?=[\w.]+=)", overrides.strip()) if overrides else []).resolved())


def earlier(file, overrides, source=SHAPED):
    """Write a policy whose every weight has moved from where it began, and return it."""
    setup = setup_of(overrides, source)
    arrays = make_agent(setup.agent, TorchStream(7)).weights()
    arrays = {name: np.asarray(x + 0.125, x.dtype) for name, x in arrays.items()}
    file.write_bytes(pack_weights(arrays, {**setup.about_agent, "updates": 1, "env_steps": 1}))
    return Policy(setup.agent, Weights(1, arrays), 1)


def started(file, overrides, source=SHAPED):
    setup = setup_of(f"{overrides} run.init_from={file}", source)
    agent = make_agent(setup.agent, TorchStream(3))
    agent.start_from(setup.first_weights.arrays)
    return Policy(setup.agent, Weights(0, agent.weights()), 0)


def assert_same_actions(old, new):
    space = old.plan.obs.to_gymnasium()
    space.seed(0)
    for obs in [space.sample() for _ in range(8)]:
        np.testing.assert_allclose(new(obs), old(obs), atol=1e-5)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "env.kwargs.obs=open env.kwargs.action=double"),
        ("", "env.kwargs.obs=wide"),
        ("", "agent.name=tqc"),
        ("", "agent.hidden=[6] agent.actor_hidden=[4] agent.critics=3"),
        ("", PRIOR),
        (PRIOR, ""),
        ("env.kwargs.obs=bytes", "env.kwargs.obs=floats_255"),
        ("agent.normalize=true", "agent.normalize=true"),
        ("agent.name=recurrent_sac", "agent.name=recurrent_sac"),
        (f"{CHOICES} agent.name=btr", f"{CHOICES} agent.name=btr agent.noise=0.1"),
        (OWN, f"{OWN} agent.args.alpha=0.5"),
    ],
)
def test_the_first_actions_are_the_old_policys(tmp_path, before, after):
    assert_same_actions(earlier(tmp_path / "old", before), started(tmp_path / "old", after))


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("", "env.kwargs.action=wide", r"\[-1, 1\].*\[-2, 2\].*RescaleAction"),
        ("", "env.kwargs.action=wide run.init_except=[actor]", r"\[-1, 1\].*\[-2, 2\]"),
        (CHOICES, "env.kwargs.action=three_from_one", r"\[0, 2\].*\[1, 3\]"),
        ("env.kwargs.obs=three", "env.kwargs.obs=three_from_one", r"\[0, 2\].*\[1, 3\]"),
        ("env.kwargs.obs=ab", "env.kwargs.obs=ba", r"reads \{a: .* this run \{b: "),
        ("env.kwargs.obs=ab", "env.kwargs.obs=ac", "this run .* c: "),
        ("env.kwargs.obs=bytes", "env.kwargs.obs=floats", r"\[0, 255\].*\[0, 1\]"),
        ("env.kwargs.obs=codes", "env.kwargs.obs=more_codes", "scaled otherwise"),
        ("", "env.frame_stack=2", r"\(2,\).*\(2, 2\)"),
        ("", "agent.name=td3", r"Set agent.name=sac.*run.init_except=\[actor\]"),
        (OWN, f"{OWN} agent.args.sign=-1", "other actions"),
        (OWN, "agent.name=examples.own_agent.ddpg:DDPG", "a module that this config does not name"),
    ],
)
def test_weights_that_would_act_otherwise_are_refused(tmp_path, before, after, cause):
    earlier(tmp_path / "old", before)
    with pytest.raises(InputError, match=cause):
        started(tmp_path / "old", after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "agent.activation=tanh"),
        ("agent.torso=layer_norm", "agent.torso=batch_norm"),
        ("agent.torso=layer_norm", ""),
        ("", "agent.normalize=true"),
        ("agent.normalize=true", ""),
        ("agent.hidden=[4,4]", ""),
        ("agent.torso=batch_norm", "agent.name=xqc"),
        ("env.kwargs.obs=codes agent.images=[]", "env.kwargs.obs=codes"),
        ("env.kwargs.obs=bytes agent.encoder.layer_norm=false", "env.kwargs.obs=bytes"),
        (f"{CHOICES} agent.name=dqn agent.dueling=false", f"{CHOICES} agent.name=dqn"),
    ],
)
def test_the_settings_that_a_refusal_advises_give_the_old_policy(tmp_path, before, after):
    old = earlier(tmp_path / "old", before)
    with pytest.raises(InputError) as refusal:
        started(tmp_path / "old", after)
    advised = re.search(r"Set (agent\..*?)\.( To start|$)", str(refusal.value))[1]
    assert_same_actions(old, started(tmp_path / "old", f"{after} {advised}"))


def test_the_ways_out_for_other_actions_work(tmp_path):
    old = earlier(tmp_path / "old", "env.kwargs.obs=bytes")
    wide = "env.kwargs.obs=bytes env.kwargs.action=wide"
    rescaled = "env.wrappers=[{name: gymnasium.wrappers:RescaleAction, args: {min_action: -1, max_action: 1}}]"
    assert_same_actions(old, started(tmp_path / "old", f"{wide} {rescaled}"))
    with pytest.raises(InputError, match=r"only its encoder, set run.init_except=\[actor,critic\]"):
        started(tmp_path / "old", wide)
    new = started(tmp_path / "old", f"{wide} run.init_except=[actor,critic]").weights.arrays
    kept = {name.partition(".")[0] for name, x in old.weights.arrays.items() if np.array_equal(x, new[name])}
    assert kept == {"encoder", "target_encoder", "log_temperature"}


@pytest.mark.parametrize(
    ("before", "after", "name", "value"),
    [
        ("", "", "log_temperature", 0.125),
        ("", "agent.temperature=0.02 agent.temperature_lr=0", "log_temperature", math.log(0.02)),
        ("", "agent.temperature_lr=0", "log_temperature", 0),
        ("", "agent.temperature=1", "log_temperature", 0),
        ("agent.temperature=0.02", "agent.temperature=0.02", "log_temperature", math.log(0.02)),
        (CHOICES, f"{CHOICES} agent.temperature=0.02", "log_temperature", math.log(0.02)),
        ("agent.name=sunrise", "agent.name=sunrise agent.temperature=0.02", "log_temperature", math.log(0.02)),
        (f"{PRIOR} agent.prior.mixing=0.5", f"{PRIOR} agent.prior.mixing=0.5", "mixture.logit.bias2", 0),
        (f"{CHOICES} agent.name=btr", f"{CHOICES} agent.name=btr agent.noise=0", ".weight_std", 0),
        ("agent.name=xqc", "agent.name=xqc", "returns.largest", 0),
        (OWN, OWN, "alpha", 1.125),
        (OWN, f"{OWN} agent.args.alpha=0.5", "alpha", 0.5),
    ],
)
def test_what_the_config_sets_wins(tmp_path, before, after, name, value):
    earlier(tmp_path / "old", before)
    arrays = started(tmp_path / "old", after).weights.arrays
    found = np.concatenate([x.ravel() for key, x in arrays.items() if key.endswith(name)])
    assert found == pytest.approx(value, abs=1e-6)


def test_a_preset_and_a_stored_config_leave_the_learned_temperature(tmp_path):
    earlier(tmp_path / "old", "", "pendulum_recurrent")
    (tmp_path / "stored.yaml").write_text(dump(load_config("pendulum_recurrent")))
    (tmp_path / "own.yaml").write_text("extends: pendulum_recurrent\nagent.temperature: 0.2")
    for source, overrides, moved in [
        ("pendulum_recurrent", "", 0.125),
        (tmp_path / "stored.yaml", "", 0.125),
        (tmp_path / "stored.yaml", "agent.temperature=0.2", 0),
        (tmp_path / "own.yaml", "", 0),
    ]:
        found = started(tmp_path / "old", overrides, source).weights.arrays["log_temperature"]
        assert found == pytest.approx(math.log(0.2) + moved)


def test_a_config_that_an_earlier_release_stored_leaves_the_learned_temperature():
    run = "tests/checkpoint/stored/0.1.0/runs/stopped"
    assert "log_temperature" in setup_of(f"run.init_from={run}", f"{run}/config.yaml").first_weights.arrays


def test_a_submitted_job_knows_what_the_user_wrote(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: pendulum_recurrent\nagent.temperature: 1e-5\nrun.init_from: old")
    config = load_config(tmp_path / "own.yaml")
    (tmp_path / "sent.yaml").write_text(dump(config))
    in_job = load_config(tmp_path / "sent.yaml", _first_values(config))
    assert in_job == config and "agent.temperature" in in_job.named_keys
    assert _first_values(load_config("pendulum_recurrent", ["run.init_from=old"])) == []


def test_the_workers_first_steps_are_the_old_policys(tmp_path):
    old = earlier(tmp_path / "old", "agent.name=td3 agent.hidden=[8]")
    options = "agent.name=td3 agent.explore_noise=0 workers.epsilon=0 run.env_steps=10 eval.episodes=1"
    train(tmp_path / "run", f"{options} run.init_from={tmp_path}/old", SHAPED)
    episode = next(iter(read_dataset(tmp_path / "run")))
    np.testing.assert_allclose(episode.action, old(episode.obs[:-1]), atol=1e-5)


@pytest.mark.slow
def test_gymnasiums_cheetah_serves_envpools(tmp_path):
    pytest.importorskip("envpool")
    short = "env.max_episode_steps=10 run.env_steps=20 eval.episodes=1"
    train(tmp_path / "first", f"{short} env.id=HalfCheetah-v5")
    assert run_cli("collect", tmp_path / "first", "--episodes=1", "--out", tmp_path / "data").returncode == 0
    pool = "env.id=envpool:HalfCheetah-v5"
    train(tmp_path / "second", f"{short} {pool} run.init_from={tmp_path}/first demos.path={tmp_path}/data")
    assert_same_actions(load_policy(tmp_path / "first"), load_policy(tmp_path / "second"))
    assert run_cli("eval", tmp_path / "first", pool).returncode == 0
    assert run_cli("eval", tmp_path / "second", "env.id=HalfCheetah-v5").returncode == 0
