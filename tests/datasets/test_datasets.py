import contextlib
import json
import os
import signal

import gymnasium
import minari
import numpy as np
import pytest

from distreplay import ReplayBuffer
from distreplay.cli import data
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset, write_dataset
from distreplay.runtime import launch
from tests.support.runs import gone, newest, settings, started, summary, train, wait_for
from tests.support.twin import Options, Story


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    data.collect("pendulum_sac", folder / "pendulum-v0", policy="pendulum", episodes=3, noise=0.2)
    data.collect("maze_sac", folder / "maze-v0", policy="maze", episodes=2)
    data.fit_prior(folder / "maze-v0", folder / "prior", history=2, updates=20)
    return folder


def test_a_replay_opens_in_minari_and_comes_back_equal(tmp_path, monkeypatch):
    options, rng = Options(capacity=500, shards=2, stack=2, masks=True), np.random.default_rng(0)
    replay, stories = options.build(ReplayBuffer, 0), [Story.random(i, 3 + i, rng) for i in range(6)]
    for story in stories:
        replay.add(story.episode(2))
    write_dataset(tmp_path / "mine-v0", replay.episodes(), replay.spec.obs, replay.spec.action)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    theirs = minari.load_dataset("mine-v0")
    assert theirs.total_steps == len(replay) and theirs.action_space == gymnasium.spaces.Discrete(5, start=1)
    for episode in theirs:
        story = stories[len(episode) - 3]
        np.testing.assert_equal(episode.observations, story.episode(2).obs)
        np.testing.assert_equal((episode.rewards, episode.infos["cost"][1:]), (story.reward, story.cost))
        assert (episode.terminations[-1], episode.truncations[-1]) == (story.terminated, not story.terminated)

    back = options.build(ReplayBuffer, 1)
    for episode in read_dataset(tmp_path / "mine-v0"):
        back.add(episode)
    np.testing.assert_equal(*({e.id: vars(e) for e in buffer.episodes()} for buffer in (back, replay)))


def test_images_are_lossless_and_nothing_is_overwritten(tmp_path):
    train(tmp_path / "run", "run.env_steps=60", "pixels_drq")
    data.export(tmp_path / "run", tmp_path / "set")
    np.testing.assert_equal(*([e.obs for e in read_dataset(tmp_path / name)] for name in ("run", "set")))
    with pytest.raises(InputError, match="exists"):
        data.collect(str(tmp_path / "run"), tmp_path / "set")
    data.collect(str(tmp_path / "run"), tmp_path / "played", episodes=2)
    assert [len(episode) for episode in read_dataset(tmp_path / "played")] == [20, 20]


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_a_dataset_that_minari_recorded_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gymnasium.make("distreplay/BitFlip-v0", bits=1)
    first, (last, reward, terminated, truncated, _) = env.reset(seed=0)[0], env.step(0)
    obs, infos = {key: np.array([first[key], last[key]]) for key in first}, {"is_success": np.array([False, True])}
    buffer = minari.data_collector.EpisodeBuffer(None, None, None, obs, [0], [reward], [terminated], [truncated], infos)
    minari.create_dataset_from_buffers("bits-v0", [buffer], env)
    (episode,) = read_dataset(tmp_path / "bits-v0")
    np.testing.assert_equal((episode.obs, episode.terminated, episode.info), (obs, True, {"is_success": [True]}))


def test_offline_training_from_a_dataset_and_from_a_saved_replay(recorded, tmp_path):
    for name, source in (("first", recorded / "pendulum-v0"), ("second", tmp_path / "first")):
        assert train(tmp_path / name, f"demos.path={source} run.env_steps=150", "pendulum_offline") == 0
        assert launch.resume(tmp_path / name, ["run.env_steps=220"]) == 0
        done = summary(tmp_path / name)
        assert (done["env_steps"], done["updates"], done["replay_size"], done["eval_at"]) == (0, 220, 600, 220)


def test_a_prior_combines_with_hindsight_and_priorities_and_the_run_keeps_its_copy(recorded, tmp_path):
    (tmp_path / "prior").write_bytes((recorded / "prior").read_bytes())
    options = f"agent.prior.path={tmp_path / 'prior'} replay.priority.alpha=0.6 agent.self_imitation.actor_weight=1"
    assert train(tmp_path / "run", f"{options} env.max_episode_steps=40", "maze_her") == 0
    (tmp_path / "prior").unlink()
    assert launch.resume(tmp_path / "run", ["run.env_steps=350"]) == 0
    actions = np.concatenate([episode.action for episode in read_dataset(tmp_path / "run")])
    assert len(actions) == 350 and summary(tmp_path / "run")["updates"] == 75


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("pendulum_sac", "demos.path={}/maze-v0", r"achieved_goal.*but the env's are box \(3,\)"),
        ("pendulum_sac", "agent.prior.path={}/prior", r"\(2,\).*\(1,\)"),
        ("pendulum_offline", "demos.path={}/pendulum-v0 replay.capacity=500", "603 observations"),
    ],
)
def test_data_that_does_not_fit_is_refused(recorded, preset, overrides, message):
    with pytest.raises(InputError, match=message):
        launch.check(load_config(preset, overrides.format(recorded).split()).resolved())


def test_everything_at_once_on_ray_is_killed_and_resumed(recorded, tmp_path):
    options = (
        f"agent.name=sunrise demos.path={recorded / 'maze-v0'} replay.priority.alpha=0.6 replay.n_step=3 "
        "replay.shards=3 replay.capacity=1e5 env.max_episode_steps=40 run.env_steps=1e6 checkpoint.every_seconds=1"
    )

    def has_saved_updates():
        with contextlib.suppress(FileNotFoundError):  # the run deletes its older checkpoints meanwhile
            return any(json.loads(p.read_text())["ledger"]["updates"] for p in tmp_path.glob("*/*/manifest.json"))

    with started("train", "maze_her", *settings(tmp_path, options)) as process:
        wait_for(has_saved_updates)
        family = process.children(recursive=True)
        os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: gone(family), 60)  # Ray's processes follow their driver
    saved = newest(tmp_path)
    # The journal is ahead of the checkpoint by any number of steps, and those count toward the budget.
    counted = (notes.get("env_steps", 0) for notes in (saved.manifest["ledger"], *saved.replay.notes))
    steps = max(saved.replay.added, *counted) + 400
    before = {(e.id, len(e), e.extra["mask"].tobytes()) for e in read_dataset(tmp_path)}
    with started("resume", tmp_path, f"run.env_steps={steps}") as process:
        output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    after = [(e.id, len(e), e.extra["mask"].tobytes()) for e in read_dataset(tmp_path)]
    assert before < set(after) and len({number for number, _, _ in after}) == len(after)
    stores = newest(tmp_path).replay.stores
    assert stores[3]["size"] == sum(map(len, read_dataset(recorded / "maze-v0")))
    assert all(store["counts"]["updates"] for store in stores) and summary(tmp_path)["env_steps"] == steps


def test_demonstrations_added_on_a_resume_may_not_push_saved_steps_out(recorded, tmp_path):
    train(tmp_path, "replay.capacity=800")
    added = [f"demos.path={recorded / 'pendulum-v0'}", "demos.share=0", "run.env_steps=310"]
    with pytest.raises(InputError, match="would drop some"):
        launch.resume(tmp_path, added)
    assert launch.resume(tmp_path, [*added, "replay.capacity=2000"]) == 0 and summary(tmp_path)["replay_size"] == 910
