import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from distreplay.collecting.collect import Collector
from distreplay.core.errors import InputError
from distreplay.envs.build import EnvFactory
from distreplay.envs.registry import register_factory
from distreplay.envs.settings import EnvSettings
from distreplay.envs.tasks import scripted


def env(name, **options):
    return EnvFactory(EnvSettings(id=name, **options))()


@pytest.mark.parametrize("name", ["BitFlip", "Dot", "DotGoal"])
def test_built_in_tasks_pass_gymnasiums_checker(name):
    made = env(f"distreplay/{name}-v0").unwrapped
    check_env(made, skip_render_check=True)
    assert made.reset(seed=0)[1] == {"is_success": False}


def test_the_blank_dot_shows_nothing():
    assert env("distreplay/Dot-v0").reset(seed=0)[0].any()
    assert not env("distreplay/Dot-v0", kwargs={"blank": True}).reset(seed=0)[0].any()


def test_rendered_pixels_are_resized_repeated_and_stacked():
    pixels = env("Pendulum-v1", pixels=True, resize=(30, 40), grayscale=True, action_repeat=3, frame_stack=2)
    plain = env("Pendulum-v1")
    first, _ = pixels.reset(seed=0)
    plain.reset(seed=0)
    obs, reward, *_ = pixels.step(np.ones(1))
    assert obs.shape == (2, 30, 40) and obs.dtype == np.uint8
    assert (obs[0] == first[1]).all() and (obs[1] != first[1]).any()
    assert reward == pytest.approx(sum(plain.step(np.ones(1))[1] for _ in range(3)))


class Cameras(gymnasium.Env):
    camera = spaces.Box(0, 255, (12, 16, 3), np.uint8)
    observation_space = spaces.Dict(arm=spaces.Tuple([camera, spaces.Discrete(3)]), desired_goal=camera)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


def test_nested_images_are_resized_and_all_but_goals_are_stacked():
    nested = env(register_factory(Cameras), resize=(8, 10), frame_stack=2)
    obs, _ = nested.reset(seed=0)
    assert (obs["arm"][0].shape, obs["desired_goal"].shape) == ((2, 8, 10, 3), (8, 10, 3))
    assert obs in nested.observation_space


def test_atari_takes_four_frames_an_action():
    pong = env("ALE/Pong-v5", atari=True, frame_stack=4)
    before = pong.reset(seed=0)[1]["episode_frame_number"]
    obs, *_, info = pong.step(0)
    assert obs.shape == (4, 84, 84) and info["episode_frame_number"] - before == 4


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tests.support.envs.odd:Odd-v0", {"pixels": True}, "no rgb_array"),
        ("Pendulum-v1", {"kwargs": {"gg": 1}}, r"env\.kwargs\.gg"),
        ("Pendulum-v1", {"kwargs": {"frame_stack": 2}}, r"Did you mean env\.frame_stack\?"),
        ("FetchReach-v4", {"kwargs": {"reward_typ": "dense"}}, r"env\.kwargs\.reward_typ .*mean reward_type"),
        ("FetchReach-v4", {"kwargs": {"n_substeps": 3}}, "n_substeps"),
        ("Pendulum-v1", {"resize": (8, 8)}, "needs an image"),
        ("no_such_module:Thing-v0", {}, "no_such_module"),
    ],
)
def test_an_env_that_cannot_be_built_is_explained(name, options, message):
    with pytest.raises(InputError, match=message):
        env(name, **options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    with pytest.raises(InputError, match="robotics extra"):
        env("FetchReach-v4")


@pytest.mark.parametrize(
    ("name", "policy", "least"), [("Pendulum-v1", "pendulum", -250), ("distreplay/Maze-v0", "maze", 1)]
)
def test_scripted_policies_solve_their_tasks(name, policy, least):
    collector = Collector(EnvFactory(EnvSettings(id=name)))
    played = collector.play(collector.actor_of(getattr(scripted, policy)(collector.envs.env.first)), 8, 0, 0.0, 1000)
    assert np.mean([outcome.score for _, outcome in played]) >= least


class SucceedsOnce(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.infos = iter([{"is_success": False}, {"is_success": True}, {}])
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, next(self.infos)


@pytest.mark.parametrize(("when", "success"), [("last", False), ("any", True)])
def test_success_is_read_at_the_last_step_or_at_any(when, success):
    collector = Collector(EnvFactory(EnvSettings(id=f"{__name__}:SucceedsOnce", success=when)))
    ((_, outcome),) = collector.play(collector.actor_of(lambda obs: 0), 1, 0, 0.0, 3)
    assert outcome.success is success
