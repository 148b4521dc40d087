import json
import random

import numpy as np
import pytest
import torch

import distreplay
from distreplay.cli import data
from distreplay.datasets import read_dataset
from tests.support.cli import run_cli
from tests.support.runs import scores, settings

GLOBAL = "env.id=tests.support.envs.loose:Global"


def train(folder, more=""):
    options = f"{GLOBAL} runtime.mode=serial run.env_steps=80 workers.count=2 workers.envs=2 eval.every_steps=20 {more}"
    distreplay.train("pendulum_sac", *settings(folder, options))
    return [row["eval_return"] for row in scores(folder)], steps(folder)


def steps(folder):
    return [(episode.obs.tolist(), episode.reward.tolist()) for episode in read_dataset(folder)]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, *train(folder)


def test_one_seed_repeats_whatever_the_callers_generators_hold_and_leaves_them_alone(first, tmp_path):
    random.seed(7)
    np.random.seed(7)
    before = np.random.randn()
    assert train(tmp_path) == first[1:]
    assert random.random() == random.Random(7).random()
    assert [before, *np.random.randn(3)] == np.random.RandomState(7).randn(4).tolist()


def test_no_draw_comes_twice_in_training_or_under_another_seed(first, tmp_path):
    drawn = np.concatenate([obs for obs, _ in first[2] + train(tmp_path, "run.seed=1")[1]])
    assert len(np.unique(drawn)) == drawn.size > 300


def test_evaluations_repeat_and_do_not_disturb_training(first, tmp_path):
    folder, returns, episodes = first
    assert len(returns) > 2 and len(set(returns)) == 1  # the rewards do not depend on the actions
    result = json.loads(run_cli("eval", folder, "--repeat").stdout)
    assert result["eval_return"] == float(returns[0]) and result["eval_return_std"] > 0
    assert train(tmp_path, "eval.episodes=7")[1] == episodes


def test_collect_follows_its_seed(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        with torch.random.fork_rng():
            data.collect("pendulum_sac", tmp_path / name, [GLOBAL], "Random", episodes=2, seed=seed)
    assert steps(tmp_path / "a") == steps(tmp_path / "b") != steps(tmp_path / "c")


def test_workers_differ_though_the_env_seeds_the_global_generators_as_it_is_built(tmp_path):
    drawn = np.concatenate([obs for obs, _ in train(tmp_path, "env.id=tests.support.envs.loose:SeedsItself")[1]])
    assert len(np.unique(drawn)) == drawn.size
