"""What `distreplay collect` gives a function, and what it writes of teams and of absurd readings."""

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from distreplay.agents.base import Agent, Update
from distreplay.datasets import read_dataset
from tests.support.cli import run_cli

GIVEN = []  # to the function of `noting`


class Walk(gymnasium.Env):
    """It observes its step and a clock. The last of its `length` steps pays `last_reward`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Dict({"step": spaces.Box(0, 9, (1,)), "clock": spaces.Box(0, np.inf, (1,))})
    action_space = spaces.Discrete(2)

    def __init__(self, length=4, clock=0.0, last_reward=1.0, masks=False, render_mode=None):
        self.render_mode = render_mode
        self._length = length
        self._clock = clock
        self._last_reward = last_reward
        self._info = {"action_mask": np.int8([0, 1])} if masks else {}

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self._obs(), self._info

    def step(self, action):
        self._steps += 1
        is_last = self._steps == self._length
        return self._obs(), self._last_reward if is_last else 1.0, is_last, False, self._info

    def render(self):
        return np.full((16, 16, 3), 40 * self._steps, np.uint8)

    def _obs(self):
        return {"step": np.float32([self._steps]), "clock": np.float32([self._clock])}


def walks(num_envs, **options):
    return SyncVectorEnv([lambda: Walk(**options)] * num_envs, autoreset_mode=AutoresetMode.NEXT_STEP)


def team(render_mode=None):
    from pettingzoo import ParallelEnv

    members = {"brief": Walk(1), "lasting": Walk(4)}

    class Team(ParallelEnv):
        metadata = Walk.metadata
        possible_agents = tuple(members)

        def observation_space(self, agent):
            return Walk.observation_space

        def action_space(self, agent):
            return Walk.action_space

        def render(self):
            return members["lasting"].render()

        def reset(self, seed=None, options=None):
            self.agents = list(members)
            return {agent: members[agent].reset()[0] for agent in members}, {}

        def step(self, actions):
            results = {agent: members[agent].step(action) for agent, action in actions.items()}
            self.agents = [agent for agent in self.agents if not results[agent][2]]
            return tuple({agent: result[i] for agent, result in results.items()} for i in range(5))

    made = Team()
    made.render_mode = render_mode
    return made


def noting(env):
    GIVEN.clear()

    def act(obs):
        assert obs in env.observation_space
        GIVEN.append(obs["step"].flat[-1])
        return 0

    return act


class IgnoresMasks(Agent):
    def __init__(self, settings, obs, action):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def act(self, obs, explore):
        return torch.zeros(len(obs["step"]), dtype=torch.int64)

    def update(self, batch):
        return Update(torch.zeros_like(batch.reward), {})


@pytest.fixture
def collect(tmp_path):
    def run(name, *options, replay=None, **env):
        config = {"env": {"id": f"{__name__}:{name}", **env}, "agent": {"name": "dqn"}, "replay": replay or {}}
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump(config))
        result = run_cli("collect", path, f"--policy={__name__}:noting", "--out", tmp_path / "out", *options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize("vector", [False, True])
def test_a_function_gets_observations_of_the_space_of_its_env(collect, vector):
    collect("walks" if vector else "Walk", "--episodes=1", vector=vector, kwargs={"masks": True}, frame_stack=2)
    assert GIVEN == [0, 1, 2, 3]


def test_a_function_acts_only_for_the_agents_in_play(collect):
    assert "Wrote 2 episodes (5 steps)" in collect("team", "--episodes=1")
    assert GIVEN == [0, 0, 1, 2, 3]


def test_the_video_of_a_team_goes_on_after_an_agent_has_left(collect):
    assert "Wrote 1 episodes (4 steps)" in collect("team", "--episodes=1", "--videos=gif")


@pytest.mark.parametrize("vector", [False, True])
def test_an_episode_ends_before_an_absurd_reading(collect, vector, tmp_path):
    collect("walks" if vector else "Walk", "--episodes=2", vector=vector, kwargs={"last_reward": -1e30})
    assert [(len(one), one.terminated) for one in read_dataset(tmp_path / "out")] == [(3, False)] * 2


def test_a_dropped_leaf_may_hold_any_reading(collect):
    printed = collect("Walk", "--episodes=1", kwargs={"clock": 1.7e9}, replay={"storage": {"clock": "drop"}})
    assert "(4 steps)" in printed


def test_masks_that_a_run_ignored_cut_no_repeat_of_its_policy(tmp_path):
    config = {
        "env": {"id": f"{__name__}:Walk", "kwargs": {"masks": True}, "action_repeat": 2},
        "agent": {"name": f"{__name__}:IgnoresMasks"},
        "replay": {"capacity": 1000, "min_size": 4},
        "runtime": {"mode": "serial"},
        "run": {"env_steps": 8, "dir": str(tmp_path / "run")},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert run_cli("train", tmp_path / "config.yaml").returncode == 0
    assert "(2 steps)" in run_cli("collect", tmp_path / "run", "--episodes=1", "--out", tmp_path / "out").stdout
