"""Exported policies give the torch policy's actions, and a loaded policy its samples and values."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

from distreplay import load_policy
from distreplay.acting.export.model import OnnxModel
from distreplay.acting.export.step import SlicedMaxPool
from distreplay.acting.policy import Policy
from distreplay.agents.build import make_agent
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.preflight import role_seed
from distreplay.config.schema import load_config
from distreplay.core.errors import RunError
from distreplay.core.snapshot import Weights
from distreplay.envs.build import EnvFactory
from distreplay.envs.randomness import env_seed
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.runs import train

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAY = """
import sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
np.save(sys.argv[3], session.run(["action"], {"obs": np.load(sys.argv[2])})[0])
assert not {"torch", "distreplay"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "run"
    assert train(folder, "agent.normalize=true env.max_episode_steps=20") == 0
    return folder


def untrained(config, overrides=""):
    """A policy whose weights, running statistics included, are all off their first values. And its env."""
    setup = launch.check(load_config(config, ["replay.capacity=1e4", *overrides.split()]).resolved()).setup
    rng, arrays = np.random.default_rng(0), make_agent(setup.agent, TorchStream(1)).weights()
    arrays = {name: np.array(x + 0.05 * rng.random(x.shape), x.dtype) for name, x in arrays.items()}
    return Policy(setup.agent, Weights(0, arrays), 0), EnvFactory(setup.config.env)()


def test_the_command_writes_a_file_that_needs_only_onnxruntime(run, tmp_path):
    result = run_cli("export-policy", run, "--out", tmp_path / "new/policy.onnx")
    assert result.returncode == 0 and "from obs to action" in result.stdout, result.stderr
    np.save(tmp_path / "obs.npy", obs := np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32))
    subprocess.run([sys.executable, "-c", PLAY, "new/policy.onnx", "obs.npy", "out.npy"], cwd=tmp_path, check=True)
    assert np.allclose(np.load(tmp_path / "out.npy"), load_policy(run)(obs), atol=1e-5)
    assert str(Path(__file__).parents[2]).encode() not in (tmp_path / "new/policy.onnx").read_bytes()
    for out, words in (("new/policy.onnx", "exists"), ("policy.pt", "must end in .onnx")):
        assert words in run_cli("export-policy", run, "--out", tmp_path / out).stderr


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("halfcheetah_xqc", "env.id=Pendulum-v1 agent.hidden=[16]"),
        ("pixels_her", ""),
        ("minatar_btr", "agent.hidden=[16,16]"),
        (EXAMPLES / "actions/taxi.yaml", ""),
        (EXAMPLES / "actions/grasp.yaml", ""),
        ("pendulum_recurrent", "agent.cell=gru agent.cell_width=8"),
    ],
)
def test_an_exported_policy_plays_an_episode_as_torch_does(config, overrides):
    policy, env = untrained(config, overrides)
    model, space = OnnxModel(policy.plan), policy.plan.action
    file = model.with_weights(policy.weights.arrays)
    assert model.check(file, policy.weights.arrays) < 1e-4
    session, memory = onnxruntime.InferenceSession(file), np.zeros((1, model.memory_size), np.float32)
    obs, info = env.reset(seed=0)
    for _ in range(15):
        given = {
            path: np.array([x], policy.plan.obs.leaves[path].dtype) for path, x in policy.plan.obs.flatten(obs).items()
        }
        found = dict(
            zip(model.outputs, session.run(None, given | ({"memory": memory} if memory.size else {})), strict=True)
        )
        action, memory = policy(obs, info), found.get("next_memory", memory)
        for path, expected in space.flatten(action).items():
            ours = found[f"action/{path}" if "items" in space.tree else "action"][0]
            assert ours.dtype == expected.dtype and np.allclose(ours, expected, atol=1e-4)
        obs, _, terminated, truncated, info = env.step(action)
        obs, info = env.reset() if terminated or truncated else (obs, info)
    if config == "halfcheetah_xqc":
        other = make_agent(policy.plan, TorchStream(2)).weights()
        with pytest.raises(RunError, match="differs from the torch policy"):
            model.check(file, other)


@pytest.mark.parametrize(("shape", "size"), [((11, 11), (6, 6)), ((7, 13), (6, 4)), ((3, 3), (3, 3))])
def test_sliced_pooling_is_adaptive_pooling(shape, size):
    x = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal(SlicedMaxPool(size)(x), torch.nn.AdaptiveMaxPool2d(size)(x))


def test_eval_takes_another_gravity_and_gives_each_return(run):
    result = json.loads(run_cli("eval", run, "env.kwargs.g=3", "--episodes", 3, "--repeat").stdout)
    policy, env, returns = load_policy(run), gymnasium.make("Pendulum-v1", g=3, max_episode_steps=20), []
    for seed in role_seed(0, "evaluator").generate_state(3):
        obs, returns = env.reset(seed=env_seed(int(seed)))[0], [*returns, 0.0]
        for _ in range(20):
            obs, reward, *_ = env.step(policy(obs))
            returns[-1] += reward
    assert result["returns"] == pytest.approx(returns, rel=1e-4) and result["lengths"] == [20] * 3
    words = "eval", run, "env.kwargs.g=3", "--episodes", 3, "--repeat", "--sample"
    sampled = [json.loads(run_cli(*words).stdout) for _ in "ab"]
    assert sampled[0] == sampled[1] and sampled[0]["returns"] != result["returns"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("agent.hidden=[4]", "only env and eval"),
        ("env.frame_stack=2", "The policy takes the observation"),
        (
            "env.wrappers=[{name: 'gymnasium.wrappers:RescaleAction', args: {min_action: 0, max_action: 1}}]",
            "the action",
        ),
    ],
)
def test_eval_refuses_overrides_that_the_policy_cannot_follow(run, override, words):
    result = run_cli("eval", run, override)
    assert result.returncode == 2 and words in result.stderr, result.stderr


def test_samples_follow_the_policy_and_values_are_the_critics_mean(run):
    policy, obs = load_policy(run), np.array([1, 0, 0.5], np.float32)
    agent = policy.module
    with torch.no_grad():
        features = agent.inputs.clean({"obs": torch.tensor(obs[None])})[0]
        mean, log_std = agent.actor(features)[0].numpy()
        q = agent.critic(torch.cat([features, torch.tensor([[0.25]])], 1)).mean().item()
    policy.seed(0)
    drawn = np.arctanh(policy.sample(np.tile(obs, (4000, 1))) / 2)
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, np.exp(log_std)), abs=0.06)
    assert policy.value(obs, [0.5]) == pytest.approx(q, rel=1e-5)
    assert policy.value(obs[None]) == pytest.approx([policy.value(obs, policy(obs))])


@pytest.mark.parametrize("config", ["cartpole_dqn", "minatar_btr", "memory_r2d2"])
def test_a_greedy_policy_takes_the_action_of_the_highest_value(config):
    policy, env = untrained(config)
    obs = env.reset(seed=0)[0]
    for _ in range(3):
        values = [policy.value(obs, action) for action in range(env.action_space.n)]
        assert policy.value(obs) == max(values) and policy(obs) == np.argmax(values)
        obs = env.step(np.argmax(values))[0]
    if config != "minatar_btr":
        with pytest.raises(ValueError, match="no distribution to sample from"):
            policy.sample(obs)


@pytest.mark.parametrize(
    "config", ["pendulum_td3", "pendulum_sunrise", "pendulum_recurrent", "fetch_pick_tqc", "hopper_xqc"]
)
def test_values_depend_on_the_action_and_not_on_the_batch(config):
    policy, env = untrained(config, "env.id=Pendulum-v1 replay.hindsight=null run.stop_metric=return")
    obs = env.reset(seed=0)[0]
    alone = [policy.value(obs, [action]) for action in (-1, 2)]
    policy.reset()
    assert alone[0] != alone[1] and policy.value([obs, obs], [[-1], [2]]) == pytest.approx(alone, rel=1e-3)


@pytest.mark.parametrize("module", ["distreplay.acting.export.model", "distreplay.client.acting"])
def test_onnxruntimes_telemetry_is_off_before_it_starts(module):
    """The process ends at the import, so that a fault here sends nothing."""
    hook = "lambda event, args: event == 'import' and args[0] == 'onnxruntime' and os._exit(int(os.getenv(KEY, 0)) + 7)"
    code = f"import os, sys; os.environ.pop(KEY := 'ORT_DISABLE_TELEMETRY'); sys.addaudithook({hook}); import {module}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 8
