"""Images in runs and on Ray: with the journal, through a resume, on a disk that fills up, and in `check`."""

import contextlib
import os
import re
import resource
import signal
import sys
import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest

from distreplay import ReplayBuffer, ShardedReplay
from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset
from distreplay.replay import plan
from distreplay.replay.frames import pages
from distreplay.runtime import launch, needs
from distreplay.runtime.driver.training import Training
from tests.support.buffers import buffer
from tests.support.cli import run_cli
from tests.support.envs.camera import frame, number_of
from tests.support.exercise import NAMED, Exercise
from tests.support.frames import SCREEN, add, assert_holds, noise
from tests.support.journals import train_until_killed
from tests.support.runs import events, on_ray, pids, summary, train, wait_for

CAMERA = "env.id=tests.support.envs.camera:Camera-v0"
QUICK = (
    f"{CAMERA} env.frame_stack=2 agent.encoder.channels=[2] agent.encoder.kernels=[8] agent.encoder.strides=[8] "
    "learner.updates_per_step=0.05 learner.compile=false eval.video=false run.log_seconds=0.05"
)
linux = pytest.mark.skipif(sys.platform != "linux", reason="It limits the file size of another process.")


def checked_steps(run, is_noise=False):
    """The numbers of a run's stored steps, once every frame has been compared with the env's."""
    numbers = []
    for episode in read_dataset(run):
        first = number_of(episode.obs[0, -1])
        assert np.array_equal(episode.obs[:, -1], [frame(first + t, is_noise) for t in range(len(episode) + 1)])
        numbers += range(first, first + len(episode))
    assert len(set(numbers)) == len(numbers)
    return set(numbers)


def limit_files(pid, size):
    """Make a process's writes past `size` fail, as on a full disk."""
    psutil.Process(pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_killed_run_resumes_with_its_frames_under_any_options(tmp_path):
    run = tmp_path / "run"
    _, stored = train_until_killed(run, 105, f"{QUICK} replay.disk={tmp_path / 'disk'}")
    steps = checked_steps(run)
    assert len(steps) == stored >= 100
    for end, change in ((160, "replay.compress=zstd"), (200, "replay.compress=none replay.shards=3")):
        train(run, f"{QUICK} env.max_episode_steps=10 run.env_steps={end} {change}", resume=True)
        before, steps = steps, checked_steps(run)
        assert before < steps and len(steps) == summary(run)["replay_size"]


def test_a_killed_shard_gets_its_frames_back_from_the_journal(tmp_path, ray_session):
    def kill(event):
        if event["event"] == "eval" and event["env_steps"] == 300:
            os.kill(pids(tmp_path / "run")["shard 1"], signal.SIGKILL)

    options = f"{QUICK} replay.shards=2 replay.disk={tmp_path} run.env_steps=900 eval.every_steps=300 learner.slack=4"
    done = on_ray(tmp_path / "run", options, callbacks=[kill])
    assert (done["restarts_by_role"], done["lost_steps"]) == ({"shard": 1}, 0)
    assert len(checked_steps(tmp_path / "run")) == 900


@pytest.mark.parametrize("mode", ["serial", pytest.param("ray", marks=linux)])
def test_a_run_waits_for_room_on_its_disk_says_why_and_loses_nothing(mode, tmp_path, monkeypatch, caplog, request):
    run, step, waiting = tmp_path / "run", Training.step, []

    def set_full(full):
        if mode == "ray":
            limit_files(pids(run)["shard 0"], 2 * pages.PAGE if full else resource.RLIM_INFINITY)
        else:
            monkeypatch.setattr(pages, "_room", lambda _: 0 if full else 10**12)

    def noting(self, now):
        """The disk is full from the first steps on, until the workers have been waiting for half a second."""
        if self.refusals:
            waiting.append((now, self._counters.env_steps))
        if self._counters.stored:
            set_full(len(waiting) < 2 or now - waiting[0][0] < 0.5)
        step(self, now)

    if mode == "ray":
        request.getfixturevalue("ray_session")
    monkeypatch.setattr(Training, "step", noting)
    options = f"{QUICK} env.kwargs.noise=true replay.disk={tmp_path} run.env_steps=1200 learner.slack=4"
    done = on_ray(run, f"{options} runtime.mode={mode}")
    assert len(waiting) >= 2 and waiting[-1][1] < 1000
    assert re.search(rf"{tmp_path}, takes no more frames.*The workers wait for room", caplog.text)
    assert any(point.value for point in events(run).Scalars("wait/workers_for_replay"))
    assert 200 * 64 * 64 < events(run).Scalars("replay/bytes")[-1].value < 1400 * 64 * 64
    assert done["lost_steps"] == 0 and len(checked_steps(run, is_noise=True)) == 1200


@linux
def test_adds_wait_for_room_on_a_shards_disk_and_are_stored_once(tmp_path, ray_session, caplog):
    films = [noise(length, seed) for seed, length in enumerate([100, 400, 3, 100, 200, 3] * 5)]
    with buffer(10_000, ShardedReplay, SCREEN, shards=1, disk=tmp_path) as replay:
        pid = replay.router.handles[0].locate().result()["pid"]
        limit_files(pid, 2 * pages.PAGE)
        adding = threading.Thread(target=lambda: [*(add(replay, frames) for frames in films), replay.flush()])
        adding.start()
        try:
            wait_for(lambda: "Waiting for room" in caplog.text, 30)
            assert adding.is_alive()
        finally:
            limit_files(pid, resource.RLIM_INFINITY)
            adding.join()
        assert sorted(assert_holds(replay, films)) == [(i, t) for i, f in enumerate(films) for t in range(len(f) - 1)]


def test_frames_from_several_shards_agree_with_the_twin(tmp_path, ray_session):
    class Prefetching(Exercise):
        def reload(self):  # which would start more actors
            with contextlib.closing(self.replay.batches(8, max_staleness=24)) as batches:
                for _ in range(6):
                    self.check_steps(next(batches))

    options = replace(NAMED["stacks with hindsight"], demo_share=0.25, to_go=True, compress="auto", disk=True)
    exercise = Prefetching(options, ShardedReplay, 1, tmp_path)
    exercise.add()
    exercise.add()
    exercise.reload()
    assert exercise.run(60).relabelled > 50


def test_check_reckons_with_the_size_that_frames_really_have(tmp_path, monkeypatch):
    def check(overrides):
        done = run_cli("check", "pendulum_sac", *f"{QUICK} replay.capacity=1000000 {overrides}".split())
        return done.stdout + done.stderr

    monkeypatch.setattr(needs, "free_memory", lambda: 4 * 10**9)
    monkeypatch.setattr(plan, "disk_room", lambda _: 6 * 10**9)
    long = "env.max_episode_steps=100"
    foreseen = int(re.search(r"of replay when full, at (\d+) B a step", check(long))[1])
    train(tmp_path, f"{QUICK} {long}")
    stats = ReplayBuffer.load(next(tmp_path.glob("checkpoints/*1"))).stats()
    assert foreseen == pytest.approx(stats["bytes"] / stats["rows"], rel=0.25)

    limit = (need := needs.Needs(prepare(load_config("pendulum_sac", QUICK.split()).resolved()))).memory_limit
    frames = need.setup.replay.capacity * need.setup.replay.frame_bytes
    assert limit - pages.memory_reserve(limit) >= need.process_bytes + 2 * frames > need.process_bytes

    assert re.search(r"needs 4\.1 GB at 4\.1 kB a step.*\(replay.disk\)", check("env.kwargs.noise=true"))
    on_disk = f"env.kwargs.noise=true replay.disk={tmp_path}"
    assert f"Disk: 4.1 GB of frames when full, in {tmp_path}" in check(on_disk)
    assert "needs 8.2 GB of disk" in check(f"{on_disk} replay.capacity=2000000")
    for switch in ("true", "false", "none"):
        assert f"replay.disk must be a folder, such as ./frames, or null for memory, not {switch}" in check(
            f"replay.disk={switch}"
        )
    assert "replay.disk has no effect" in run_cli("check", "pendulum_sac", f"replay.disk={tmp_path}").stderr


def test_saved_frames_that_do_not_fit_are_refused_by_a_resume_and_by_a_journal(tmp_path, monkeypatch):
    """They would be evicted as they are loaded, and then deleted from the folder."""
    train_until_killed(tmp_path / "run", 105, f"{QUICK} replay.capacity=200 env.kwargs.noise=true")
    monkeypatch.setattr(plan, "disk_room", lambda _: 300_000)
    with pytest.raises(InputError, match=r"The saved frames take \d+ kB.*Set replay.disk"):
        launch.resume(tmp_path / "run", ["env.kwargs.noise=false", f"replay.disk={tmp_path}"], same_task=True)

    add(replay := buffer(obs=SCREEN), noise(100))
    replay.save(tmp_path / "journal")
    with pytest.raises(InputError, match=r"The saved frames take 7\d\d kB"):
        buffer(100, ShardedReplay, SCREEN, journal=tmp_path / "journal", disk=tmp_path)
