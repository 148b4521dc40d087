import warnings

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import distreplay.envs  # noqa: F401
from distreplay import Episode, Hindsight, Prioritized, ReplayBuffer, RewardClip, to_torch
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
        "MultiInputPolicy",
        env,
        buffer_size=500,
        gamma=0.5,
        replay_buffer_class=sb3.ReplayBuffer,
        replay_buffer_kwargs=options,
    )
    model.learn(200).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    batch = model.replay_buffer.sample(500)
    assert model._n_updates and set(np.unique(batch.discounts)) == {0, 0.25, 0.5} and (batch.rewards == 0).any()


def test_learning_may_start_before_any_env_has_filled_a_piece():
    envs = make_vec_env("CartPole-v1", 8, seed=0)
    model = stable_baselines3.DQN("MlpPolicy", envs, learning_starts=8, replay_buffer_class=sb3.ReplayBuffer, seed=0)
    assert model.learn(32)._n_updates == 1 and model.replay_buffer.size() == 32


def numbered_steps(buffer):
    """Give two envs' episodes, which end both ways and outlast a piece. An observation is its step's number."""
    rng = np.random.default_rng(0)
    for t in range(60):
        obs = np.float32([[t], [100 + t]])
        done = np.array([t in (1, 8, 39, 59), t in (0, 24, 30, 59)])
        infos = [{"TimeLimit.truncated": bool(ended and t in (0, 8, 24))} for ended in done]
        next_obs = obs + np.where(done, 0.5, 1)[:, None].astype(np.float32)
        buffer.add(obs, next_obs, rng.uniform(-1, 1, (2, 1)), rng.normal(1, 8, 2), done, infos)
    return buffer


def by_step(buffer, env, gamma):
    """One row for each step that the buffer draws: all that a model's target and loss are made of."""
    found = buffer.sample(5000, env)
    bootstrap = (1 - found.dones) * (gamma if found.discounts is None else found.discounts)
    parts = [found.observations, found.actions, found.next_observations, found.dones, found.rewards, bootstrap]
    assert {part.dtype for part in parts} == {torch.float32}
    return torch.cat(parts, 1).numpy()[np.unique(found.observations, return_index=True)[1]]


def normalizer(**options):
    env = VecNormalize(make_vec_env("MountainCarContinuous-v0"), clip_obs=1000, clip_reward=1.5)
    env.obs_rms.mean, env.obs_rms.var, env.ret_rms.var = np.array([50.0]), np.array([4.0]), 9.0
    vars(env).update(options)
    return env


@pytest.mark.parametrize("normalize", [None, {}, {"norm_reward": False}])
@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_its_targets_are_those_of_stable_baselines_own_buffers(n_steps, timeouts, normalize):
    np.random.seed(0)
    env = None if normalize is None else normalizer(**normalize)
    args = 400, gymnasium.spaces.Box(0, 200, (1,)), gymnasium.spaces.Box(-1, 1, (1,)), "cpu", 2
    options = {"handle_timeout_termination": timeouts, **({"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {})}
    theirs = (buffers.NStepReplayBuffer if n_steps > 1 else buffers.ReplayBuffer)(*args, **options)
    ours = sb3.ReplayBuffer(*args, seed=0, shards=2, **options)
    expected, found = (by_step(numbered_steps(buffer), env, 0.9) for buffer in (theirs, ours))
    assert len(expected) == 120 and np.allclose(found, expected, atol=1e-5)


def test_relabelled_and_clipped_rewards_are_normalised_one_by_one_too():
    line = gymnasium.spaces.Box(0, 9, (1,))
    space = gymnasium.spaces.Dict(achieved_goal=line, desired_goal=line)
    hindsight = Hindsight(lambda achieved, desired, info: np.where(achieved == desired, 30, -30)[..., 0], "final", 1)
    options = {"hindsight": hindsight, "reward_clip": RewardClip(-3, 20), "n_steps": 2, "gamma": 0.5, "seed": 0}
    buffer = sb3.ReplayBuffer(10, space, line, "cpu", **options)
    seen = [{"achieved_goal": np.float32([[t]]), "desired_goal": np.float32([[9]])} for t in range(3)]
    for t in range(2):
        buffer.add(seen[t], seen[t + 1], [[0.0]], [-30.0], [t == 1], [{}])
    # −30 is clipped to −3 and divided by 3; 30 is clipped to 20, divided by 3, and clipped to 1.5.
    assert np.unique(buffer.sample(50, normalizer(norm_obs=False)).rewards) == pytest.approx([-1 + 0.5 * 1.5, 1.5])


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_model_gets_the_n_step_returns_that_it_or_its_buffer_asks_for():
    found = []
    own = {"replay_buffer_class": sb3.ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.9, "seed": 0}}
    by_the_model = {"replay_buffer_class": sb3.ReplayBuffer, "n_steps": 3, "optimize_memory_usage": True}
    for options in ({"n_steps": 3}, own, by_the_model):
        env = VecNormalize(
            make_vec_env("Pendulum-v1", 2, seed=0, env_kwargs={"max_episode_steps": 20}), clip_reward=0.3
        )
        model = stable_baselines3.SAC(
            "MlpPolicy", env, buffer_size=200, learning_starts=99, gamma=0.9, seed=0, **options
        )
        batch = model.learn(80).replay_buffer.sample(3000, env)
        targets = torch.cat([batch.rewards, batch.discounts], 1)
        found.append(targets[np.unique(batch.actions, return_index=True)[1]])
    assert len(found[0]) == 80 and all(torch.allclose(found[0], ours, atol=1e-5) for ours in found[1:])


def test_a_model_warns_of_ignored_n_steps_only_with_a_buffer_that_ignores_them():
    def warned(kind):
        with warnings.catch_warnings(record=True) as caught:
            sb3.hide_false_warning()  # as the import did, before pytest set filters of its own
            stable_baselines3.DQN("MlpPolicy", "CartPole-v1", buffer_size=9, n_steps=3, replay_buffer_class=kind)
        return any("is ignored" in str(one.message) for one in caught)

    assert warned(stable_baselines3.common.buffers.ReplayBuffer) and not warned(sb3.ReplayBuffer)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_buffer_that_disagrees_with_its_model_is_refused(tmp_path):
    def model(options, **own):
        own |= {"replay_buffer_class": sb3.ReplayBuffer, "replay_buffer_kwargs": options}
        return stable_baselines3.DQN("MlpPolicy", "CartPole-v1", buffer_size=99, learning_starts=0, **own)

    with pytest.raises(ValueError, match="n_steps=3, and its buffer 2"):
        model({"n_steps": 2}, n_steps=3)
    with pytest.raises(ValueError, match=r"gamma=0\.99, and its buffer would discount n-step returns by 0\.5"):
        model({"n_steps": 2, "gamma": 0.5})
    model({}).save_replay_buffer(tmp_path / "one-step")
    three_steps = model({}, n_steps=3)
    three_steps.load_replay_buffer(tmp_path / "one-step")
    with pytest.raises(ValueError, match="n_steps=3, and its buffer 1"):
        three_steps.learn(8)


def test_a_reward_function_of_actions_gets_them_in_the_envs_units():
    line = gymnasium.spaces.Box(0, 9, (1,))
    hindsight = Hindsight(compute_rewards=lambda actions, next_obs: actions[..., 0], fraction=1)
    buffer = sb3.ReplayBuffer(
        10, gymnasium.spaces.Dict(achieved_goal=line, desired_goal=line), line, hindsight=hindsight
    )
    seen = {"achieved_goal": np.float32([[1]]), "desired_goal": np.float32([[9]])}
    buffer.add(seen, seen, [[0.5]], [6.75], [True], [{}])
    batch = buffer.sample(4)
    assert batch.rewards.unique().tolist() == [6.75] and batch.actions.unique().tolist() == [0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_steps": 3}, "Give the model's gamma"),
        ({"n_steps": 3, "n_step": 2, "gamma": 0.9}, "two names for one option"),
        ({"n_steps": 10**30, "gamma": 0.9}, "n_step must be at most"),
        ({"n_sampled_goal": 4}, "an option of HerReplayBuffer. Give this buffer hindsight="),
    ],
)
def test_n_steps_that_cannot_be_followed_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sb3.ReplayBuffer(10, gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2), **options)


def test_it_takes_the_loose_spaces_and_values_that_a_run_takes():
    spaces = gymnasium.spaces
    arm = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (1,), np.int64)])
    space = spaces.Dict(arm=arm, lit=spaces.Box(0, 1, (2,), bool), mission=spaces.Text(9))
    options = {"storage": {"mission": "drop"}, "info": {"cost": float}, "seed": 0}
    buffer = sb3.ReplayBuffer(20, space, spaces.Box(0, 5, (1,), np.int64), "cpu", 2, **options)

    def seen(t):  # each number in the shape or dtype that its space does not have
        return {"arm": ([[t], [t + 4]], [float(t), t + 4.0]), "lit": [[1, 0], [0, 1]], "mission": ("left", "up")}

    for t in range(3):
        infos = [{"cost": np.array([t])}, {"cost": t + 4, "note": "text"}]
        buffer.add(seen(t), seen(t + 1), [0.5, -0.5], np.array([[t], [t + 4]]), np.full((2, 1), t // 2), infos)
    batch = buffer.sample(200)
    step = batch.rewards
    assert set(step.ravel().tolist()) == {0, 1, 2, 4, 5, 6} and set(batch.observations) == {"arm", "lit"}
    for part, next_part in zip(batch.observations["arm"], batch.next_observations["arm"], strict=True):
        assert torch.equal(part, step.long()) and torch.equal(next_part, step.long() + 1)
    assert torch.equal(batch.observations["lit"], torch.cat([step < 4, step >= 4], 1))
    assert torch.equal(batch.actions, 0.5 - (step >= 4).float()) and torch.equal(batch.dones.bool(), step % 4 == 2)
    stored = buffer.replay.sample(50)
    assert np.array_equal(stored.info["cost"], stored.reward)
