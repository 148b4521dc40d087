import numpy as np
import pytest
from gymnasium import spaces

from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset
from distreplay.envs.build import EnvFactory
from distreplay.envs.registry import register_factory
from distreplay.envs.settings import EnvSettings
from tests.support.cli import run_cli
from tests.support.envs.loose import Boxed, Counter
from tests.support.runs import settings, train

GYM = "gymnasium.wrappers"


class Plain(Counter):
    observation_space = spaces.Discrete(6, start=1)

    def observe(self):
        return self.count + 1


class Parts(Counter):
    observation_space = spaces.Tuple([spaces.MultiDiscrete([6, 2]), spaces.MultiBinary(2)])

    def observe(self):
        return [self.count, 1], [self.count % 2, 0]


@pytest.mark.parametrize(
    ("make", "key", "space", "stack"),
    [
        (Plain, None, spaces.MultiDiscrete([6] * 3, start=[1] * 3), [1, 1, 2]),
        (Parts, 0, spaces.MultiDiscrete([[6, 2]] * 3), [[0, 1], [0, 1], [1, 1]]),
        (Parts, 1, spaces.MultiBinary((3, 2)), [[0, 0], [0, 0], [1, 0]]),
        (Boxed, "twice", spaces.Box(0, 10, (3, 1), np.int32), [[0], [0], [2]]),
    ],
)
def test_observations_with_no_image_are_stacked_and_stored(make, key, space, stack, tmp_path):
    env = EnvFactory(EnvSettings(id=register_factory(make), frame_stack=3))()
    env.reset()
    train(tmp_path, f"run.env_steps=55 env.id={register_factory(make)} env.frame_stack=3")
    found = env.observation_space, env.step(0)[0], next(iter(read_dataset(tmp_path))).obs
    declared, seen, stored = (value if key is None else value[key] for value in found)
    assert declared == space and seen.tolist() == stored[1].tolist() == stack


def test_a_stack_leaves_goals_alone():
    env = EnvFactory(EnvSettings(id="distreplay/BitFlip-v0", kwargs={"bits": 4}, frame_stack=3))()
    shapes = {key: value.shape for key, value in env.reset()[0].items()}
    assert shapes == {"observation": (3, 4), "achieved_goal": (4,), "desired_goal": (4,)}


@pytest.mark.parametrize("name", ["frame_stack", "action_repeat", "max_episode_steps", "resize"])
def test_sizes_have_limits(name):
    with pytest.raises(InputError, match=f"{name} must be at most"):
        EnvSettings(id="Pendulum-v1", **{name: (8, 10**30) if name == "resize" else 10**30})


@pytest.mark.parametrize("command", ["resume", "train"])
def test_a_resume_names_each_change_to_the_env(command, tmp_path):
    def go_on(steps, *changes):
        start = [tmp_path] if command == "resume" else ["pendulum_sac", "--resume", *settings(tmp_path)]
        return run_cli(command, *start, "runtime.mode=serial", "eval.max_steps=5", f"run.env_steps={steps}", *changes)

    train(tmp_path, "run.env_steps=10 eval.max_steps=5")
    changes = "env.kwargs.g=3.0", "env.max_episode_steps=7", "env.success=any", f"env.wrappers=[{GYM}:OrderEnforcing]"
    refused = go_on(20, *changes)
    assert refused.returncode == 2 and "env.kwargs.g: not set → 3.0" in refused.stderr
    assert all(f"  {change.partition('=')[0]}: " in refused.stderr for change in changes)
    assert go_on(20, *changes, "--same-task").returncode == 0
    assert go_on(30, *changes).returncode == 0
