"""Envs from other projects train, resume, evaluate and load as a policy, from a YAML file alone."""

import json
from pathlib import Path

import numpy as np
import pytest

from distreplay import load_policy
from distreplay.config.schema import load_config
from distreplay.envs.build import EnvFactory
from tests.support.cli import run_cli
from tests.support.runs import scores, summary

EXAMPLES = Path(__file__).parents[2] / "examples/other_envs"
PACKAGES = {
    "lunar_lander": "Box2D",
    "parking": "highway_env",
    "minatar": "minatar",
    "minigrid": "minigrid",
    "dm_control": "shimmy",
}
SHORT = "runtime.mode=serial run.stop_at=null replay.min_size=40 learner.batch_size=8 eval.episodes=1 eval.max_steps=10"
SHORT += " eval.confirm_episodes=1"


@pytest.mark.parametrize("name", PACKAGES)
def test_an_env_from_another_project_works_from_start_to_policy(name, tmp_path):
    pytest.importorskip(PACKAGES[name])
    config = EXAMPLES / f"{name}.yaml"
    for words in (
        ("train", config, *SHORT.split(), "run.env_steps=60", f"run.dir={tmp_path}"),
        ("resume", tmp_path, "run.env_steps=80"),
        ("eval", tmp_path, "--which", "last", "--repeat"),
    ):
        result = run_cli(*words)
        assert result.returncode == 0 and "warning:" not in result.stderr, result.stderr
    assert summary(tmp_path)["replay_size"] == 80 and summary(tmp_path)["updates"] >= 10
    assert json.loads(result.stdout)["eval_return"] == pytest.approx(float(scores(tmp_path)[-1]["eval_return"]))
    with EnvFactory(load_config(config).env)() as env:
        assert env.action_space.contains(load_policy(tmp_path)(env.reset(seed=0)[0]))


@pytest.mark.parametrize("name", ["parking", "minatar"])
def test_frames_are_bytes_and_not_blank(name):
    pytest.importorskip(PACKAGES[name])
    with EnvFactory(load_config(EXAMPLES / f"{name}.yaml").env)(render=True) as env:
        env.reset(seed=0)
        assert env.render().dtype == np.uint8 and env.render().std() > 10


def test_a_grid_gets_minatars_own_network():
    pytest.importorskip("minatar")
    convolution, dense = (4 * 3 * 3 + 1) * 16, (16 * 8 * 8 + 1) * 128
    heads = (128 + 1) * 128 + (128 + 1) * (3 + 1)
    assert f"{convolution + dense + heads:,} parameters" in run_cli("check", EXAMPLES / "minatar.yaml").stdout
