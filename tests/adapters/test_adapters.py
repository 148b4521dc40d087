import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env

from distreplay import Episode, Hindsight, Prioritized, ReplayBuffer, to_torch
from distreplay.adapters import sb3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_go_out_and_priorities_come_back_as_tensors(dtype):
    space = gymnasium.spaces.Box(-9, 9, (1,))
    replay = ReplayBuffer(gymnasium.spaces.Dict(x=space), space, 10, priority=Prioritized(eps=0))
    replay.add(
        Episode(obs={"x": torch.arange(4.0)[:, None]}, action=torch.zeros(3, 1), reward=[1, 2, 3], terminated=True)
    )
    batch = to_torch(replay.sample(50))
    assert torch.equal(batch.next_obs["x"][:, 0], batch.reward) and len(batch) == 50
    replay.update_priorities(batch.key, batch.reward.to(dtype).requires_grad_() * 2)
    assert replay.get_priorities(replay.keys()).tolist() == [2, 4, 6]
    assert to_torch(replay.sample(2), "meta").obs["x"].is_meta


def rows(buffer):
    found = buffer.sample(20_000)
    parts = [found.observations, found.actions, found.next_observations, found.dones, found.rewards]
    return {tuple(row) for row in torch.cat([part.float() for part in parts], 1).tolist()}


@pytest.mark.parametrize(("kind", "env"), [("SAC", "Pendulum-v1"), ("DQN", "CartPole-v1")])
def test_it_holds_the_transitions_that_stable_baselines_own_buffer_holds(kind, env):
    found = []
    for buffer in (None, sb3.ReplayBuffer):
        envs = make_vec_env(env, 2, seed=0, env_kwargs={"max_episode_steps": 20})
        model = getattr(stable_baselines3, kind)(
            "MlpPolicy", envs, buffer_size=1000, learning_starts=999, replay_buffer_class=buffer, seed=0
        )
        model.learn(72).learn(200)  # the second resets the envs in mid-episode
        found.append(rows(model.replay_buffer))
    assert found[1] <= found[0] and len(found[0]) - 2 * sb3.PIECE_STEPS <= len(found[1])


def test_it_trains_with_hindsight_and_n_step_returns_and_is_saved(tmp_path):
    env = gymnasium.make("distreplay/BitFlip-v0", bits=4)
    options = {"hindsight": Hindsight(env.unwrapped.compute_reward), "n_step": 2, "gamma": 0.5}
    model = stable_baselines3.DQN(
        "MultiInputPolicy", env, buffer_size=500, replay_buffer_class=sb3.ReplayBuffer, replay_buffer_kwargs=options
    )
    model.learn(200).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    batch = model.replay_buffer.sample(500)
    assert model._n_updates and set(np.unique(batch.discounts)) == {0, 0.25, 0.5} and (batch.rewards == 0).any()


def test_learning_may_start_before_any_env_has_filled_a_piece():
    envs = make_vec_env("CartPole-v1", 8, seed=0)
    model = stable_baselines3.DQN("MlpPolicy", envs, learning_starts=8, replay_buffer_class=sb3.ReplayBuffer, seed=0)
    assert model.learn(32)._n_updates == 1 and model.replay_buffer.size() == 32
