import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces

from distreplay import Episode, ReplayBuffer, load_policy
from distreplay.adapters import sb3
from distreplay.cli import data
from distreplay.core.actions import ActionParts
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.datasets import read_dataset, write_dataset
from tests.support.envs.loose import HIGH, LOW, Boxed, Dials, Told
from tests.support.runs import scores, train

LOOSE = "tests.support.envs.loose"
SHORT = "run.env_steps=60 replay.min_size=40"


def test_uniform_actions_give_every_whole_number_equally_often():
    rng = np.random.default_rng(0)
    for column, low, high in zip(
        ActionParts(Space.of(Dials().action_space)).random(6000, rng).T, LOW, HIGH, strict=True
    ):
        values, counts = np.unique(column, return_counts=True)
        assert values.tolist() == list(range(low, high + 1))
        assert counts == pytest.approx(6000 / len(values), rel=0.06)
    assert ActionParts(Space.of(Dials(True).action_space)).random(6000, rng).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("switches", "chosen", "rounded"), [(False, [0.9, -0.6, -1.9], [1, -1, -2]), (True, [0.2, 0.7, 0.0], [0, 1, 0])]
)
def test_an_agents_floats_are_rounded_wherever_it_acts(switches, chosen, rounded, tmp_path):
    run, agent = tmp_path / "run", f"agent.name={LOOSE}:Constant agent.args.value={chosen}"
    train(run, f"{SHORT} env.id={LOOSE}:Dials env.kwargs.switches={switches} {agent}")
    data.collect(str(run), tmp_path / "set", episodes=1)
    episodes = [*read_dataset(run), *read_dataset(tmp_path / "set")]
    assert all((episode.action == episode.obs[1:]).all() for episode in episodes)
    assert episodes[-2].action.tolist() == episodes[-1].action.tolist() == [rounded] * 5
    assert float(scores(run)[-1]["eval_return"]) == 5 * sum(rounded)
    assert load_policy(run)([0, 0, 0]).tolist() == rounded


def test_a_scripted_policys_floats_are_rounded(tmp_path):
    data.collect("pendulum_sac", tmp_path / "set", [f"env.id={LOOSE}:Dials"], f"{LOOSE}:nearly", episodes=1)
    (episode,) = read_dataset(tmp_path / "set")
    assert episode.action.tolist() == episode.obs[1:].tolist() == [[1, -1, -2]] * 5


def assert_is_boxed(episode):
    expected = {"count": np.arange(6), "odd": [[n % 2, 0] for n in range(6)], "twice": [[2 * n] for n in range(6)]}
    np.testing.assert_equal({key: value.tolist() for key, value in episode.obs.items()}, expected)
    assert episode.obs["odd"].dtype == bool and episode.reward.tolist() == [5] * 5 and episode.terminated


@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_scalars_in_arrays_and_tensors_are_taken_everywhere(kind, tmp_path):
    train(tmp_path / "run", f"{SHORT} env.id={LOOSE}:Boxed env.kwargs.kind={kind}")
    data.collect(str(tmp_path / "run"), tmp_path / "set", episodes=1)
    env, policy = Boxed(kind), load_policy(tmp_path / "run")
    replay = ReplayBuffer(env.observation_space, env.action_space, 99)
    writer, (obs, _) = replay.writer(), env.reset()
    writer.reset(obs)
    for _ in range(5):
        action = policy(obs)
        obs, *rest = env.step(action)
        writer.step(torch.tensor(action[0]), obs, *rest)
        assert action.shape == (1,)
    for episodes in (read_dataset(tmp_path / "run"), read_dataset(tmp_path / "set"), replay.episodes()):
        assert_is_boxed(next(iter(episodes)))


def test_a_whole_episode_may_hold_columns_and_tensors(tmp_path):
    env, counts = Boxed(), torch.arange(6)[:, None]
    obs = {"count": counts, "odd": counts % torch.tensor([2, 1]), "twice": list(2.0 * counts[:, 0])}
    episode = Episode(obs=obs, action=np.zeros(5), reward=torch.full((5, 1), 5.0), terminated=np.array([True]))
    replay = ReplayBuffer(env.observation_space, env.action_space, 99)
    replay.add(episode)
    write_dataset(tmp_path / "set", [episode], env.observation_space, env.action_space)
    for episodes in (replay.episodes(), read_dataset(tmp_path / "set")):
        assert_is_boxed(next(iter(episodes)))
    obs["count"] = counts / 2
    with pytest.raises(InputError, match=r"obs\['count'\] is 0.5 at step 1"):
        write_dataset(tmp_path / "cut", [episode], env.observation_space, env.action_space)


def test_the_adapter_takes_them_too():
    env = Boxed()
    adapter = sb3.ReplayBuffer(99, env.observation_space, env.action_space, "cpu")
    obs, _ = env.reset()
    for _ in range(5):
        after, reward, done, _, info = env.step(0)
        pair = [{key: np.array([value]) for key, value in one.items()} for one in (obs, after)]
        pair[0]["count"] = pair[0]["count"].reshape(1, 1)
        adapter.add(*pair, np.zeros((1, 1)), reward[None], done[None], [info])
        obs = after
    assert_is_boxed(next(adapter.replay.episodes()))


@pytest.mark.parametrize(("space", "nest", "key"), [("Mission", "Dict", "mission"), ("Text", "Tuple", "1")])
def test_text_is_dropped_on_request_and_else_refused_with_that_advice(space, nest, key, tmp_path):
    told = f"{SHORT} env.id={LOOSE}:Told env.kwargs.space={space} env.kwargs.nest={nest} env.frame_stack=2"
    with pytest.raises(InputError, match=rf"obs\['{key}'\] is a {space}.*replay.storage: \{{{key}: drop\}}"):
        train(tmp_path / "run", told)
    told += f" replay.storage.{key}=drop"
    assert train(tmp_path / "run", told) == 0
    data.collect(str(tmp_path / "run"), tmp_path / "set", episodes=2)
    assert train(tmp_path / "again", f"{told} demos.path={tmp_path / 'set'}") == 0
    assert [len(episode) for episode in read_dataset(tmp_path / "again")] == [5] * 14


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None")
def test_text_is_dropped_from_a_minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, state = Told(), np.arange(12, dtype=np.float32).reshape(6, 2) / 2
    steps = np.zeros((5, 1), np.float32), [5] * 5, np.arange(5) == 4, [False] * 5
    buffer = minari.data_collector.EpisodeBuffer(None, None, None, {"state": state, "mission": ["g"] * 6}, *steps)
    minari.create_dataset_from_buffers(
        "told-v0", [buffer], observation_space=env.observation_space, action_space=env.action_space
    )
    options = f"run.env_steps=5 env.id={LOOSE}:Told replay.storage.mission=drop demos.path={tmp_path / 'told-v0'}"
    assert train(tmp_path / "run", f"{options} replay.min_size=1", "pendulum_offline") == 0
    data.export(tmp_path / "told-v0", tmp_path / "copy")
    for name in ("run", "copy"):
        np.testing.assert_equal([episode.obs for episode in read_dataset(tmp_path / name)], [{"state": state}])


def test_a_vector_envs_text_is_dropped_by_the_writer():
    envs = gymnasium.vector.SyncVectorEnv([Told] * 3)
    replay = ReplayBuffer(envs.single_observation_space, envs.single_action_space, 99, storage={"mission": "drop"})
    writer, actions = replay.writer(envs), np.zeros((3, 1))
    writer.reset(envs.reset()[0])
    for _ in range(5):
        writer.step(actions, *envs.step(actions))
    assert [episode.obs["state"][:, 0].tolist() for episode in replay.episodes()] == [[0, 1, 2, 3, 4, 5]] * 3
    with pytest.raises(ValueError, match="action/0 is a Text"):
        ReplayBuffer(envs.single_action_space, spaces.Tuple([spaces.Text(3)]), 99)
