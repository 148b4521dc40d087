"""Runs on PettingZoo's parallel envs."""

import json
from pathlib import Path

import numpy as np
import pytest

from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.runs import events, on_ray, scores, settings, train

PRESET, RELAY = "cartpole_dqn", "env.id=tests.support.envs.strict:Relay"


def assert_relay(run):
    episodes = list(read_dataset(run))
    for episode in episodes:
        runner, steps = episode.obs["obs"][0, 0], len(episode)
        assert episode.obs["obs"].tolist() == [[runner, t] for t in range(steps + 1)]
        assert steps <= 2 * runner + 2 and (episode.reward == runner + 1).all()
        assert episode.terminated == (steps == 2 * runner + 2 and runner != 1)
    assert sum(map(len, episodes)) == 300 and {len(episode) for episode in episodes} >= {2, 4, 6}
    for row in scores(run):
        assert [float(row[f"eval_{name}"]) for name in ("return", "agent_return", "length")] == [28, 28 / 3, 7]


@pytest.mark.parametrize("agent", ["dqn", "r2d2 agent.cell_width=4"])
def test_agents_that_join_and_end_at_different_times_each_give_their_own_episode(agent, tmp_path):
    assert train(tmp_path, f"{RELAY} agent.name={agent} eval.episodes=5 eval.envs=3", PRESET) == 0
    assert_relay(tmp_path)
    curves = events(tmp_path)
    for tag, value in (("train/return", 28), ("train/agent_return", 28 / 3), ("eval/agent_return", 28 / 3)):
        assert np.allclose([point.value for point in curves.Scalars(tag)], value)
    assert launch.resume(tmp_path, ["run.env_steps=350"]) == 0
    assert json.loads(run_cli("eval", tmp_path).stdout)["eval_agent_return"] == 28 / 3


def test_a_team_trains_on_ray(ray_session, tmp_path):
    assert on_ray(tmp_path, f"{RELAY} workers.count=2 workers.envs=2", PRESET)["eval_return"] == 28
    assert_relay(tmp_path)


def test_a_step_limit_ends_the_whole_game_and_frames_stack_for_each_agent(tmp_path):
    assert train(tmp_path, f"{RELAY} env.max_episode_steps=3 env.frame_stack=2", PRESET) == 0
    assert float(scores(tmp_path)[-1]["eval_return"]) == 2 * 1 + 3 * 2 + 2 * 3
    for episode in read_dataset(tmp_path):
        assert len(np.unique(episode.obs["obs"][..., 0])) == 1


def test_the_example_trains_and_films(tmp_path):
    pytest.importorskip("mpe2")
    assert train(tmp_path, preset=Path(__file__).parents[2] / "examples/actions/spread.yaml") == 0
    result = run_cli("eval", tmp_path, "--video", tmp_path / "team.gif")
    assert json.loads(result.stdout)["eval_length"] == 25 and (tmp_path / "team.gif").stat().st_size > 1000


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("env.kwargs.odd=true", "the action_space of 0 is Discrete(3), and that of 1 is Discrete(4). Pad them"),
        ("env.id=tests.support.envs.strict:relay_in_turns", "turn-based (AEC) PettingZoo env"),
    ],
)
def test_a_team_that_cannot_share_a_policy_is_refused(overrides, words, tmp_path):
    result = run_cli("check", PRESET, *settings(tmp_path, f"{RELAY} {overrides}"))
    assert result.returncode == 2 and words in result.stderr, result.stderr
