"""Runs whose shard and envs are in the learner's process."""

import numpy as np
import pytest
import torch

import distreplay
from distreplay.acting.torch_actor import TorchActor
from distreplay.agents.algorithms.sac import SAC
from distreplay.core.errors import RunError
from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from tests.support.agents import changed
from tests.support.fake_cuda import fake_cuda
from tests.support.outside_runs import TOKEN, free_port, marked, running, stored, walk
from tests.support.runs import ODD, newest, on_ray, pids, scores, summary, train
from tests.support.soak import soak

BESIDE = "replay.on_learner=true workers.on_learner=true"
APART = "replay.on_learner=false workers.on_learner=false"
EAGER = "learner.compile=false"


def steps_of(run):
    return [(episode.id, episode.start + t) for episode in read_dataset(run) for t in range(len(episode))]


def assert_each_step_once(run, done):
    steps = steps_of(run)
    assert len(set(steps)) == len(steps) == done["replay_size"] == done["env_steps"] - done["lost_steps"]


@pytest.mark.slow
def test_a_serial_run_follows_from_its_seed(tmp_path):
    for name in "ab":
        train(tmp_path / name, f"{BESIDE} replay.priority.alpha=0.6 run.env_steps=150 learner.slack=4")
    first, second = (newest(tmp_path / name).learner() for name in "ab")
    assert first.updates == 25 and not changed(first.arrays, second.arrays)


@pytest.mark.parametrize("places", [BESIDE, "workers.device=cuda"])
def test_a_run_on_a_gpu_mixes_no_devices(tmp_path, places, monkeypatch):
    devices = set()
    step = TorchActor.step

    def noting(actor, obs, state, explore, override=None):
        devices.add((explore, next(actor.agent.parameters()).device.type))
        return step(actor, obs, state, explore, override)

    monkeypatch.setattr(TorchActor, "step", noting)
    small = "env.max_episode_steps=10 run.env_steps=80 learner.slack=2 learner.precision=float32"
    with fake_cuda():
        train(tmp_path, f"{places} {small} replay.priority.alpha=0.6")
    assert summary(tmp_path)["updates"] == 7
    assert devices == {(True, "cuda"), (False, "cpu" if places == BESIDE else "cuda")}


def test_envs_act_with_the_live_weights_and_evaluations_get_fresh_ones(tmp_path):
    clock = "agent.name=tests.support.own_parts:Clock env.kwargs.bound=1000 workers.envs=1 workers.random_steps=0"
    tight = "learner.updates_per_step=1 learner.slack=2 learner.publish_every=1000 workers.piece_steps=2"
    config = {"env": {"id": "Pendulum-v1"}, "agent": {"name": "sac"}}
    train(tmp_path, f"{BESIDE} {ODD} {clock} {tight} replay.min_size=10", preset=config)
    episodes = sorted(read_dataset(tmp_path), key=lambda episode: (episode.id, episode.start))
    updates = np.concatenate([episode.action[:, 0] for episode in episodes])
    owed = np.maximum(np.arange(300) - 10, 0) - updates
    assert owed.min() == 0 and owed.max() <= 3
    rows = [(int(row["env_steps"]), int(row["updates"]), float(row["eval_return"])) for row in scores(tmp_path)]
    assert [steps for steps, _, _ in rows] == [100, 200, 300]
    assert all(abs(steps - 10 - made) <= 3 and score == -10 * made for steps, made, score in rows)


def test_an_env_that_turns_gradients_off_leaves_the_learners_on(tmp_path):
    with torch.enable_grad():  # which puts them back for later tests
        train(tmp_path, f"{BESIDE} env.wrappers=[tests.support.envs.loose:NoGradients] run.env_steps=70")
    assert summary(tmp_path)["updates"] == 5


def test_a_learner_and_a_worker_in_one_process_each_keep_their_threads(tmp_path, monkeypatch):
    threads = {"update": set(), "step": set()}

    def note(owner, name):
        method = getattr(owner, name)

        def noting(*args, **kwargs):
            threads[name].add(torch.get_num_threads())
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, noting)

    note(SAC, "update")
    note(TorchActor, "step")
    train(tmp_path, "learner.threads=2 run.env_steps=70 learner.slack=2 env.max_episode_steps=5")
    assert threads == {"update": {2}, "step": {1}}


def test_a_resume_moves_between_the_learner_and_shards_of_their_own(tmp_path):
    train(tmp_path, "replay.shards=3 replay.priority.alpha=0.6 run.env_steps=100")
    for steps, places, shards in ((200, BESIDE, 1), (300, APART, 3)):
        before = set(steps_of(tmp_path))
        assert launch.resume(tmp_path, [*places.split(), f"run.env_steps={steps}"]) == 0
        done = summary(tmp_path)
        assert (done["env_steps"], done["updates"], done["lost_steps"]) == (steps, (steps - 50) // 4, 0)
        assert len(newest(tmp_path).replay.stores) == shards and before < set(steps_of(tmp_path))
        assert_each_step_once(tmp_path, done)


def test_demonstrations_are_drawn_beside_the_learner(tmp_path):
    train(tmp_path / "teacher", "run.env_steps=60")
    train(tmp_path / "run", f"{BESIDE} demos.path={tmp_path}/teacher demos.share=0.25 run.env_steps=130")
    own, demos = (store["counts"]["drawn"] for store in newest(tmp_path / "run").replay.stores)
    assert (own, demos) == (20 * 6, 20 * 2)


def test_an_envs_death_takes_the_learner_and_its_shard_and_all_come_back(ray_session, tmp_path):
    run, seen = tmp_path / "run", []
    dies = f"{ODD} env.kwargs={{fault: die, after: 600, once: {tmp_path}/died, pause: 0.003}}"

    def note(event):
        if event["event"] == "eval":
            seen.append(pids(run))

    options = f"{BESIDE} {EAGER} {dies} workers.envs=1 run.env_steps=900 learner.slack=20 eval.every_steps=200"
    done = on_ray(run, options, callbacks=[note])
    assert done["restarts_by_role"] == {"learner": 1}
    assert (done["status"], done["env_steps"]) == ("finished", 900) and done["lost_steps"] < 600
    assert_each_step_once(run, done)
    for roster in (seen[0], seen[-1]):
        assert roster["learner"] == roster["shard 0"] == roster["worker 0"] != roster["evaluator"]
    assert seen[0]["learner"] != seen[-1]["learner"] and seen[0]["evaluator"] == seen[-1]["evaluator"]


@pytest.mark.slow
def test_an_envs_error_ends_the_run_with_its_steps_saved(ray_session, tmp_path):
    with pytest.raises(RunError, match="the gripper fell off"):
        on_ray(tmp_path, f"{BESIDE} {EAGER} {ODD} env.kwargs={{fault: raise, after: 150}} workers.envs=1")
    assert len(steps_of(tmp_path)) == 149 and newest(tmp_path).learner().updates > 0


@pytest.mark.slow
@pytest.mark.parametrize("places", ["replay.on_learner=true", "workers.on_learner=true replay.shards=2", BESIDE])
def test_workers_with_their_own_processes_push_too(ray_session, tmp_path, places):
    options = "env.kwargs.pause=0.002 workers.count=2 run.env_steps=2000 eval.every_steps=1000"
    done = on_ray(tmp_path, f"{places} {EAGER} {ODD} {options}")
    assert (done["updates"], done["lost_steps"], done["restarts"]) == (1950 // 4, 0, 0)
    assert len({episode >> 40 for episode, _ in steps_of(tmp_path)}) == 2
    assert_each_step_once(tmp_path, done)


@pytest.mark.slow
def test_each_of_several_learners_has_its_own_shard_and_envs(ray_session, tmp_path):
    train(tmp_path / "teacher", "run.env_steps=60")
    run = tmp_path / "run"
    done = on_ray(run, f"{BESIDE} {EAGER} learner.count=2 replay.priority.alpha=0.6 demos.path={tmp_path}/teacher")
    assert (done["env_steps"], done["updates"], done["lost_steps"]) == (300, 250 // 4, 0)
    replay = newest(run).replay
    makers = [
        {int(id) >> 40 for block in replay.blocks(store) for id in block.rows["episode"]} for store in replay.stores
    ]
    assert sorted(map(sorted, makers[:2])) == [[1], [2]]
    assert all(store["counts"]["drawn"] >= 62 * 4 for store in replay.stores)
    assert launch.resume(run, [*APART.split(), "learner.count=1", "run.env_steps=400"]) == 0
    assert summary(run)["lost_steps"] == 0


@pytest.mark.slow
def test_outside_actors_push_to_a_shard_beside_the_learner(ray_session, tmp_path):
    run, port = tmp_path / "run", free_port()
    with running(run, port, "replay.on_learner=true replay.priority={}"):
        client = distreplay.connect(f"http://127.0.0.1:{port}", TOKEN, tmp_path / "spool", timeout=240)
        taken = walk(client, 0, 210, helped=lambda number: number % 21 == 3)
        assert client.flush(120)
        client.close()
    assert stored(run) == sorted(taken.items()) and marked(run) == list(range(3, 210, 21))


@pytest.mark.slow
@pytest.mark.parametrize("learners", [1, 2])
def test_a_short_soak_balances_its_books(tmp_path, learners):
    counts, done = soak(tmp_path, kills=5, seed=1, capacity=20_000, every=2, on_learner=learners)
    assert counts["steps acknowledged"] > 500 and done["restarts_by_role"]["learner"] >= 1
