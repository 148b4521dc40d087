"""A person's steps in whole runs: stored once, marked, and taken back. And what a run does with absurd steps."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from gymnasium import spaces

import distreplay
from distreplay import Episode, Hindsight, ReplayBuffer
from distreplay.checkpoint.describe import describe
from distreplay.cli import data
from distreplay.config.schema import load_config
from distreplay.config.sections import DemoSettings
from distreplay.datasets import read_dataset
from distreplay.replay.io.absurd import set_aside_absurd
from distreplay.runtime import launch
from distreplay.runtime.demos import add_demos
from tests.support.buffers import LINE, at_goal, buffer, goal_episode
from tests.support.outside_runs import free_port, marked, running, stored, walk
from tests.support.runs import newest, settings, summary

HELPED_RUN = Path(__file__).parents[1] / "checkpoint/stored/0.3.0/helped"
PENDULUM = spaces.Box(np.float32([-1, -1, -8]), np.float32([1, 1, 8])), spaces.Box(-2, 2, (1,))


def helped(number):
    return number % 7 in (1, 2, 5)


def rerecord(client, first, length):
    client.reset([first, 0])
    for number in range(first, first + length):
        ends = number == first + length - 1
        client.step([1.5], [number + 1, 1], number, False, ends, {"is_intervention": True, "rerecord_episode": ends})


def swings(folder, episodes=1, steps=5, absurd_step=None):
    replay = ReplayBuffer(*PENDULUM, episodes * (steps + 1))
    for number in range(episodes):
        obs = np.zeros((steps + 1, 3))
        if absurd_step and number == episodes - 1:
            obs[absurd_step, 1] = 3.4e38
        replay.add(Episode(obs=obs, action=np.zeros((steps, 1)), reward=np.zeros(steps), terminated=False))
    replay.save(folder)
    return folder


def test_a_run_has_each_of_a_persons_steps_once_and_none_that_was_taken_back(tmp_path):
    minari = pytest.importorskip("minari")
    run, port = tmp_path / "run", free_port()
    shown = ReplayBuffer(spaces.Box(-np.inf, np.inf, (2,)), PENDULUM[1], 10)
    shown.add(Episode(obs=[[1000, 0], [1001, 0]], action=[[0]], reward=[1000], terminated=True))
    shown.save(tmp_path / "shown")
    options = f"runtime.mode=serial workers.piece_steps=4 replay.shards=2 demos.path={tmp_path}/shown demos.share=0"
    with (
        running(run, port, f"{options} replay.min_size=5 learner.updates_per_step=0.2"),
        distreplay.connect(f"http://127.0.0.1:{port}", spool=tmp_path / "spool", timeout=240) as client,
    ):
        rerecord(client, 500, 11)  # which earns updates while there is nothing to draw
        assert client.flush(120)
        taken = walk(client, 0, 59 * 7, helped=helped)
        walk(client, 600, 7, helped=helped)
        assert client.flush(120)
        client.take_back()
        assert client.flush(120)

    data.export(run, tmp_path / "data")
    assert stored(tmp_path / "data") == sorted([*taken.items(), (1000, 0.0)])
    exported = minari.MinariDataset(tmp_path / "data/data")
    marks = np.concatenate([episode.rewards[episode.infos["is_intervention"][1:]] for episode in exported])
    assert len(exported) == 59 + 1 and sorted(marks) == marked(run) == list(filter(helped, taken))
    counts = [summary(run)[name] for name in ("env_steps", "replay_size", "set_aside_steps", "lost_steps")]
    assert counts == [413 + 18, 413 + 1, 18, 0]
    inspected = describe(run)["replay"]
    assert (inspected["steps"], inspected["demonstrations"], inspected["set_aside"]) == (414, len(marks), 18)

    replay = ReplayBuffer.load(newest(run).folder, shards=3)
    drawn = replay.sample(200).reward
    assert all(map(helped, drawn[100:])) and not any(map(helped, drawn[:100])) and set(drawn) <= {*taken, 1000}
    again = ReplayBuffer(replay.spec.obs, replay.spec.action, 1000)
    add_demos(DemoSettings(path=tmp_path / "data", share=0), again)
    assert again.stats()["interventions"] == len(marks)


def test_a_run_of_format_2_resumes_without_its_copies_and_its_absurd_episode(tmp_path):
    """Its last episode, of steps 84 and 85, read 3.4e38."""
    run, port = shutil.copytree(HELPED_RUN, tmp_path / "run"), free_port()
    dataset = yaml.safe_load((run / "config.yaml").read_text())["demos"]["path"]  # which is gone
    before = [step for step in stored(run) if step[0] not in (84, 85)]
    (found,) = set_aside_absurd(newest(run).replay)
    assert found.steps == 2 and "obs[1] is 3.4e+38 at step 1" in found.cause
    options = (
        "runtime.mode=serial replay.shards=3 replay.capacity=200 replay.min_size=10 replay.n_step=2 replay.priority={} "
        f"agent.hidden=[4] learner.updates_per_step=1 learner.batch_size=256 demos.path={dataset}"
    )
    with running(run, port, f"{options} run.env_steps=93", resume=True) as ended:
        with distreplay.connect(f"http://127.0.0.1:{port}", spool=tmp_path / "spool", timeout=240) as client:
            taken = walk(client, 100, 7, helped=helped)
        assert ended.result(120)["updates"] >= 7
    assert stored(run) == sorted([*before, *taken.items()])
    assert marked(run) == [*marked(HELPED_RUN), *filter(helped, taken)]
    assert [summary(run)[name] for name in ("replay_size", "set_aside_steps", "lost_steps")] == [54 + 7, 2, 0]
    assert json.loads((newest(run).folder / "replay.json").read_text())["version"] == 3


def test_demonstrations_with_an_absurd_reading_are_refused_before_the_run(tmp_path):
    config = load_config("pendulum_sac", settings(tmp_path, f"demos.path={swings(tmp_path, 3, absurd_step=4)}"))
    with pytest.raises(ValueError, match=r"episode 2 of .*: obs\[1\] is 3.4e\+38 at step 4"):
        launch.check(config)


def test_the_memory_that_check_gives_holds_the_demonstrations(tmp_path):
    config = load_config("pendulum_sac", settings(tmp_path, f"demos.path={swings(tmp_path, 20, 2000)}"))
    plan = launch.check(config).setup.replay
    replay = ReplayBuffer(*PENDULUM, plan.capacity, demo_share=0.5)
    add_demos(config.demos, replay)
    assert 5 * plan.capacity * plan.step_bytes < replay.stats()["bytes"] <= plan.demo_bytes < plan.bytes


def test_a_demonstration_whose_start_was_evicted_serves_hindsight_with_stacks(tmp_path, caplog):
    obs = spaces.Dict(achieved_goal=LINE, desired_goal=LINE, eye=spaces.Box(0, 99, (2, 1)))
    options = {"obs": obs, "frame_stack": {"eye": 2}, "hindsight": Hindsight(at_goal)}
    source = buffer(12, **options)
    for first in (0, 10):
        played = goal_episode(range(first, first + 8), 99)
        played.obs["eye"] = played.obs["achieved_goal"]
        source.add(played)
    source.save(tmp_path)
    assert [(episode.start, len(episode)) for episode in read_dataset(tmp_path)] == [(5, 2), (0, 7)]
    replay = buffer(demo_share=0.5, **options)
    add_demos(DemoSettings(path=tmp_path), replay)
    assert replay.get(replay.keys()).obs["eye"][:2, :, 0].tolist() == [[5, 6], [10, 10]] and len(replay) == 8
    assert "1 steps of" in caplog.text and replay.sample_episodes(1).step == 0
