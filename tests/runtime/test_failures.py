"""Runs on one shared Ray, whose actors freeze, hang, die and raise."""

import contextlib
import os
import signal
import threading

import psutil
import pytest

from distreplay.checkpoint.store import Checkpoint
from distreplay.core.errors import RunError
from distreplay.datasets import read_dataset
from distreplay.metrics import progress
from distreplay.runtime import launch
from distreplay.runtime.driver import checkpointer, coordinator, learner_copies, scheduler, supervisor
from tests.support.cli import run_cli
from tests.support.runs import ODD, gone, newest, on_ray, pids, scores, settings, summary, train, wait_for

pytestmark = pytest.mark.usefixtures("ray_session")
TWO_OF_EACH = f"{ODD} workers.count=2 replay.shards=2 replay.priority.alpha=0.6 run.log_seconds=0.2"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for module, name in (
        (supervisor, "SILENT_SECONDS"),
        (checkpointer, "PATIENCE_SECONDS"),
        (coordinator, "DRAIN_SECONDS"),
        (scheduler, "REVOKE_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 2.5)


class Freezer:
    """A callback that sends SIGSTOP to an actor once all have started and the learner is at work."""

    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self.before = self.after = self.at = self.process = None

    def __call__(self, event):
        if event["event"] == "end":
            return
        self.after = pids(self.folder)
        if self.at is None and event["event"] == "eval" and event["updates"] > 20 and len(self.after) == 6:
            self.before, self.at, self.process = self.after, event, psutil.Process(self.after[self.name])
            self.process.suspend()

    def close(self):
        with contextlib.suppress(AttributeError, psutil.NoSuchProcess):
            self.process.kill()


@pytest.mark.parametrize("name", ["worker 1", "shard 1", "learner", "evaluator"])
def test_only_the_actor_that_is_frozen_is_replaced(name, tmp_path):
    options = f"{TWO_OF_EACH} workers.hang_seconds=6 run.env_steps=2500 eval.every_steps=250 env.kwargs.pause=0.002"
    with contextlib.closing(Freezer(tmp_path, name)) as freezer:
        done = on_ray(tmp_path, options, callbacks=[freezer])
        wait_for(lambda: gone([freezer.process]), 60)
    assert done["restarts_by_role"] == {name.split()[0]: 1}
    assert all(freezer.after[other] == pid for other, pid in freezer.before.items() if other != name)
    assert (done["status"], done["env_steps"]) == ("finished", 2500)
    assert [int(row["env_steps"]) for row in scores(tmp_path)] == list(range(250, 2501, 250))
    steps = [(episode.id, episode.start + t) for episode in read_dataset(tmp_path) for t in range(len(episode))]
    assert len(set(steps)) == len(steps) == done["replay_size"]
    assert done["replay_size"] == 2500 - done["lost_steps"] and (name == "worker 1" or not done["lost_steps"])


def test_training_goes_on_past_a_frozen_shard_and_sigterm_saves_the_other(tmp_path, caplog):
    def stop(event):
        if freezer.at and event["event"] == "metrics" and event["updates"] > freezer.at["updates"] + 1000:
            os.kill(os.getpid(), signal.SIGTERM)

    with contextlib.closing(Freezer(tmp_path, "shard 1")) as freezer:
        done = on_ray(tmp_path, f"{TWO_OF_EACH} run.env_steps=1e7 workers.hang_seconds=1e4", callbacks=[freezer, stop])
    assert (done["status"], done["restarts"]) == ("stopped", 0) and "Shard 1 does not answer" in caplog.text
    saved = newest(tmp_path)
    first, second = (store["size"] + store["evicted"] for store in saved.replay.stores)
    assert first > 2000 and done["lost_steps"] > 0 and "as it was last saved" in caplog.text
    assert first + second + done["lost_steps"] == done["env_steps"]
    assert saved.learner().updates == done["updates"] > freezer.at["updates"] + 1000


def test_sigterm_saves_the_replay_though_the_learner_is_frozen(tmp_path, monkeypatch):
    monkeypatch.setattr(learner_copies, "COPY_SECONDS", 1e4)  # so that the only copy is that of the start

    def stop(event):
        if freezer.at and event["event"] == "eval":
            os.kill(os.getpid(), signal.SIGTERM)

    with contextlib.closing(Freezer(tmp_path, "learner")) as freezer:
        done = on_ray(tmp_path, f"{TWO_OF_EACH} run.env_steps=1e7 workers.hang_seconds=1e4", callbacks=[freezer, stop])
    assert done["replay_size"] == done["env_steps"] > 100 and done["updates"] == newest(tmp_path).learner().updates == 0


def test_the_last_save_of_a_finished_run_waits_for_a_slow_shard(tmp_path):
    def pause(event):
        if event["event"] == "eval" and event["env_steps"] == 300:
            (shard := psutil.Process(pids(tmp_path)["shard 0"])).suspend()
            threading.Timer(4, shard.resume).start()

    assert on_ray(tmp_path, callbacks=[pause])["replay_size"] == 300


def test_the_save_after_resharding_waits_for_every_shard(tmp_path, monkeypatch):
    train(tmp_path, "replay.shards=2")
    request, paused = checkpointer.Checkpointer.request, []

    def pausing(self):
        if not paused:
            paused.append(psutil.Process(pids(tmp_path)["shard 0"]))
            paused[0].suspend()
            threading.Timer(4, paused[0].resume).start()
        request(self)

    monkeypatch.setattr(checkpointer.Checkpointer, "request", pausing)
    assert launch.resume(tmp_path, ["runtime.mode=ray", "replay.shards=3", "run.env_steps=310"]) == 0
    assert sum(store["size"] for store in Checkpoint(tmp_path / "checkpoints/000002").replay.stores) == 300


def test_a_stuck_worker_holds_up_neither_the_other_nor_the_end(tmp_path):
    with contextlib.closing(Freezer(tmp_path, "worker 0")) as freezer:
        options = f"{TWO_OF_EACH} run.env_steps=2500 eval.every_steps=250 workers.hang_seconds=1e4"
        done = on_ray(tmp_path, f"{options} run.max_restarts=0 env.kwargs.pause=0.002", callbacks=[freezer])
    assert (done["status"], done["env_steps"], done["restarts_by_role"]) == ("finished", 2500, {"worker": 1})


def test_a_hung_env_gets_a_new_worker(tmp_path):
    options = f"{ODD} env.kwargs.fault=hang env.kwargs.once={tmp_path / 'hung'} workers.hang_seconds=5"
    result = run_cli("train", "pendulum_sac", *settings(tmp_path, options))
    assert result.returncode == 0 and "Worker 0 was lost" in result.stderr and "hung" in result.stderr
    assert summary(tmp_path)["restarts_by_role"] == {"worker": 1} and summary(tmp_path)["env_steps"] == 300


SLOW_TO_START = "env.id=tests.support.envs.odd:SlowToStart-v0 eval.envs=1"


@pytest.mark.slow
@pytest.mark.parametrize("place", ["", "workers.on_learner=true replay.on_learner=true"])
def test_envs_that_start_slowly_are_waited_for_and_named(place, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PIPED_SECONDS", 0.5)
    done = on_ray(tmp_path, f"{SLOW_TO_START} env.kwargs.seconds=12 workers.hang_seconds=8 {place}")
    assert (done["status"], done["restarts_by_role"]) == ("finished", {})
    shown = capsys.readouterr().out
    assert "to build 1 env (" in shown and "to take the first step of 1 env (" in shown and "of 10m10s)" in shown


@pytest.mark.slow
def test_envs_that_hang_while_they_are_built_are_replaced(tmp_path, caplog):
    done = on_ray(tmp_path, f"{SLOW_TO_START} env.kwargs.stuck={tmp_path / 'stuck'} workers.start_seconds=15")
    assert (done["status"], done["restarts"]) == ("finished", 1)
    assert "did not start within 15 s. If they are only slow, raise workers.start_seconds." in caplog.text


@pytest.mark.parametrize(("fault", "message"), [("die", "Worker 0 died 2 times"), ("raise", "the gripper fell off")])
def test_a_worker_that_keeps_dying_or_raises_ends_the_run(fault, message, tmp_path):
    result = run_cli("train", "pendulum_sac", *settings(tmp_path, f"{ODD} env.kwargs.fault={fault} run.max_restarts=1"))
    assert result.returncode == 1 and message in result.stderr


def test_a_users_error_in_the_learner_is_shown_after_a_save(tmp_path):
    with pytest.raises(RunError, match=r"(?s)^The learner failed.*own_parts.py.*KeyError: 'late'\s*$") as caught:
        on_ray(tmp_path, "agent.augment=[{name: tests.support.own_parts:fails_late}]")
    assert len(str(caught.value).splitlines()) < 50
    assert summary(tmp_path)["replay_size"] == summary(tmp_path)["env_steps"] > 100
    assert newest(tmp_path).learner().updates >= 10


@pytest.mark.parametrize("obstacle", ["runtime env", "node"])
def test_a_replacement_that_ray_cannot_start_ends_the_run_after_a_save(obstacle, tmp_path, monkeypatch):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from distreplay.runtime.ray import actor_handles

    bad = {"runtime_env": {"working_dir": "gcs://_ray_pkg_missing.zip"}}
    if obstacle == "node":
        bad = {"scheduling_strategy": NodeAffinitySchedulingStrategy("ab" * 28, soft=False)}
    spawn = actor_handles.spawn

    def kill_the_worker(event):
        if event["event"] == "eval" and event["env_steps"] == 100:
            monkeypatch.setattr(actor_handles, "spawn", lambda role, *args, **options: spawn(role, **bad))
            os.kill(pids(tmp_path)["worker 0"], signal.SIGKILL)

    with pytest.raises(RunError, match="Worker 0 died 2 times"):
        on_ray(tmp_path, f"{ODD} run.env_steps=1e7 run.max_restarts=1", callbacks=[kill_the_worker])
    assert summary(tmp_path)["replay_size"] == newest(tmp_path).replay.stores[0]["size"] >= 100
