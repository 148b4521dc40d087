import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorObservationWrapper
from pettingzoo.utils import BaseParallelWrapper

from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from tests.support.cli import run_cli
from tests.support.envs.loose import Centred
from tests.support.runs import settings

LOOSE, GYM = "tests.support.envs.loose", "gymnasium.wrappers"
OBS, REWARDS = "changes observations .*agent.normalize", "changes rewards .*replay.reward_clip"
VECTOR = {"id": "CartPole-v1", "vector": True}


class AllCentred(VectorObservationWrapper):
    mean = 0

    def observations(self, obs):
        self.mean = 0.99 * self.mean + 0.01 * obs.mean(0)
        return obs - self.mean


class TeamCentred(BaseParallelWrapper):
    mean = 0

    def step(self, actions):
        obs, *rest = self.env.step(actions)
        self.mean = 0.99 * self.mean + 0.01 * obs["left"]
        return {agent: value - self.mean for agent, value in obs.items()}, *rest


class ScaledByMost(gymnasium.RewardWrapper):
    most = 0

    def reward(self, reward):
        self.most = max(self.most, reward)
        return reward / self.most


class Curriculum(gymnasium.RewardWrapper):
    """Steps cost more once so much has been earned."""

    earned = 0

    def reward(self, reward):
        self.earned += reward
        return reward - (self.earned > 200)


class ShotNoise(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return np.float32(np.random.poisson(10 * abs(obs)))


class Mirrored(gymnasium.ObservationWrapper):
    """Each episode has a side, from a generator that no trial seeds."""

    generator = np.random.default_rng(0)

    def reset(self, **options):
        self.side = int(self.generator.choice([-1, 1]))
        return super().reset(**options)

    def observation(self, obs):
        return self.side * obs


def centred_copies(num_envs, processes=False):
    return (AsyncVectorEnv if processes else SyncVectorEnv)([lambda: Centred(gymnasium.make("CartPole-v1"))] * num_envs)


def frozen():
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    env.obs_rms.mean = np.ones(4)
    env.update_running_mean = False
    return env


def check(env, wrappers):
    config = {"env": {"id": "CartPole-v1", **env, "wrappers": wrappers}, "agent": {"name": "dqn", "hidden": [4]}}
    return prepare(load_config(config).resolved())


@pytest.mark.parametrize(
    ("env", "wrappers", "message"),
    [
        ({}, [f"{GYM}:NormalizeObservation"], f"NormalizeObservation {OBS}"),
        ({}, [f"{GYM}:NormalizeReward"], f"NormalizeReward {REWARDS}"),
        ({}, [f"{LOOSE}:Noisy", f"{LOOSE}:Centred", f"{GYM}:FlattenObservation"], f"Centred {OBS}"),
        ({}, [f"{LOOSE}:ScaledByMean"], f"ScaledByMean {REWARDS}"),
        ({}, [f"{__name__}:ScaledByMost"], f"ScaledByMost {REWARDS}"),
        (VECTOR, [f"{GYM}.vector:NormalizeObservation"], f"NormalizeObservation {OBS}"),
        (VECTOR, [f"{GYM}.vector:NormalizeReward"], f"NormalizeReward {REWARDS}"),
        (VECTOR, [f"{__name__}:AllCentred"], f"AllCentred {OBS}"),
        ({**VECTOR, "id": f"{__name__}:centred_copies"}, [], f"Centred {OBS}"),
        ({**VECTOR, "id": f"{__name__}:centred_copies", "kwargs": {"processes": True}}, [], f"Centred {OBS}"),
        ({"id": "tests.support.envs.arcade:Duo"}, [f"{__name__}:TeamCentred"], f"TeamCentred {OBS}"),
    ],
)
def test_a_wrapper_that_keeps_statistics_is_refused(env, wrappers, message):
    with pytest.raises(InputError, match=f"The wrapper {message}"):
        check(env, wrappers)


@pytest.mark.parametrize(
    ("env", "wrappers"),
    [
        ({}, [f"{LOOSE}:Noisy", f"{GYM}:RecordEpisodeStatistics", f"{GYM}:TimeAwareObservation"]),
        ({}, [f"{LOOSE}:SeededNoise"]),
        ({}, [f"{__name__}:ShotNoise"]),
        ({}, [f"{__name__}:Curriculum"]),
        ({}, [{"name": f"{GYM}:FrameStackObservation", "args": {"stack_size": 3}}]),
        ({}, [{"name": f"{GYM}:DelayObservation", "args": {"delay": 2}}]),
        ({"id": f"{__name__}:frozen"}, []),
    ],
)
def test_noise_short_memories_and_fixed_statistics_are_taken(env, wrappers):
    assert check(env, wrappers).env.has_wrappers


def test_a_wrappers_coin_tosses_are_not_taken_for_statistics():
    for _ in range(12):
        assert check({}, [f"{__name__}:Mirrored"]).env.has_wrappers


def test_the_refusal_comes_before_any_work(tmp_path):
    result = run_cli("train", "pendulum_sac", *settings(tmp_path / "run", f"env.wrappers=[{GYM}:NormalizeObservation]"))
    assert result.returncode == 2 and "agent.normalize=true" in result.stderr
    assert not (tmp_path / "run").exists()
