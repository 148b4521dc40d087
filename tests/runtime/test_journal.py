"""Runs and `ShardedReplay` with their journal: killed, damaged, and on a store that fails."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

from distreplay import ReplayBuffer, ShardedReplay
from distreplay.checkpoint import mirrored, store
from distreplay.core.errors import InputError, RunError
from distreplay.replay.journal import log
from distreplay.replay.routing import shard_router
from distreplay.runtime import launch
from distreplay.runtime.driver import checkpointer
from tests.support.buffers import PLAIN, buffer, content, episode
from tests.support.cli import run_cli
from tests.support.journals import SHORT, harm, segments_in, steps_of, train_until_killed
from tests.support.runs import events, newest, on_ray, pids, summary, train, wait_for


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run that was killed twice before its first checkpoint, and the steps that it took and stored."""
    folder = tmp_path_factory.mktemp("killed")
    train_until_killed(folder, 105)
    return folder, *train_until_killed(folder, 205, resume=True)


@pytest.mark.parametrize("change", ["", "replay.shards=3", "replay.n_step=3 replay.journal=false"])
def test_a_killed_run_resumes_with_every_stored_step_and_bit_for_bit(killed, change, tmp_path):
    folder, taken, stored = killed
    assert [path.name for path in folder.glob("checkpoints/0*")] == ["000000"] and len(steps_of(folder)) == stored > 190
    runs = [shutil.copytree(folder, tmp_path / name) for name in "ab"]
    for run in runs:
        assert launch.resume(run, ["run.env_steps=300", *change.split()]) == 0
        done = summary(run)
        assert (done["env_steps"], done["lost_steps"]) == (300, taken - stored)
        assert done["replay_size"] == 300 - done["lost_steps"] and done["updates"] == (done["replay_size"] - 50) // 4
        assert steps_of(folder) < steps_of(run) and not (run / "checkpoints/000000").exists()
    np.testing.assert_equal(*(newest(run).learner().arrays for run in runs))
    assert steps_of(runs[0]) == steps_of(runs[1])


def test_a_resharding_whose_first_save_fails_keeps_the_journal(killed, tmp_path, monkeypatch):
    run = shutil.copytree(killed[0], tmp_path / "run")
    monkeypatch.setattr(store, "write_data", full_disk)
    with pytest.raises(RunError, match="first checkpoint"):
        launch.resume(run, ["replay.shards=3"])
    assert steps_of(run) == steps_of(killed[0])
    assert json.loads(run_cli("inspect", run, "--verify").stdout)["replay"]["steps"] == killed[2]


def test_the_journal_changes_nothing_of_a_serial_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "FLUSH_SECONDS", 0.001)
    for journal in ("true", "false"):
        train(tmp_path / journal, f"{SHORT} replay.capacity=100 replay.journal={journal}")
    first, second = newest(tmp_path / "true"), newest(tmp_path / "false")
    np.testing.assert_equal(first.learner().arrays, second.learner().arrays)
    assert content(ReplayBuffer.load(first.folder)) == content(ReplayBuffer.load(second.folder))
    assert first.replay.stores[0]["flush"] > second.replay.stores[0]["flush"] == 1


@pytest.mark.parametrize("which", [0, -1])
def test_a_resume_names_a_damaged_segment_counts_its_steps_and_goes_on(killed, which, tmp_path, caplog):
    run = shutil.copytree(killed[0], tmp_path / "run")
    harm(path := segments_in(run / "checkpoints")[which], "cut")
    steps = int(path.stem.split("-")[-1])
    assert launch.resume(run, ["run.env_steps=300"]) == 0
    assert f"{path} is cut short or corrupt. It held {steps} steps." in caplog.text
    done = summary(run)
    assert len(steps_of(killed[0]) - steps_of(run)) == steps
    assert done["replay_size"] + done["lost_steps"] == 300 and steps <= done["lost_steps"] <= steps + 20


def test_demonstrations_are_not_counted_as_steps_of_a_killed_run(killed, tmp_path):
    demos = len(steps_of(killed[0]))
    taken, stored = train_until_killed(tmp_path, 105, f"demos.path={killed[0]} demos.share=0")
    assert launch.resume(tmp_path, ["run.env_steps=200"]) == 0
    done = summary(tmp_path)
    assert (done["lost_steps"], done["replay_size"]) == (
        taken - stored,
        demos + 200 - taken + stored,
    )


def test_a_live_run_writes_a_damaged_segment_again(tmp_path, caplog):
    def damage(event):
        if event["event"] == "eval" and event["env_steps"] == 200:
            wait_for(lambda: segments_in(tmp_path / "checkpoints"))
            harm(segments_in(tmp_path / "checkpoints")[0], "flip")

    train(tmp_path, SHORT, callbacks=[damage])
    assert "written again from the shard" in caplog.text
    assert len(ReplayBuffer.load(newest(tmp_path).folder)) == 300 and not summary(tmp_path)["lost_steps"]


class FullDisk:
    """Fails every segment from step 100 on, until the run has taken no step in ten turns of its loop."""

    def __init__(self, monkeypatch):
        self.full, self.steps, write = False, [], log.write_segment

        def failing(*args):
            return (full_disk if self.full else write)(*args)

        def noting(inner, now):
            reason = stall(inner, now)
            self.steps += [inner._counters.env_steps] if reason else []
            self.full = inner._counters.env_steps >= 100 and not (self.steps and self.steps.count(self.steps[-1]) >= 10)
            return reason

        stall = checkpointer.Checkpointer.stall
        monkeypatch.setattr(log, "write_segment", failing)
        monkeypatch.setattr(checkpointer.Checkpointer, "stall", noting)
        monkeypatch.setattr(checkpointer, "STALL_SECONDS", 0.2)
        monkeypatch.setattr(checkpointer, "FLUSH_SECONDS", 0.05)
        monkeypatch.setattr("distreplay.metrics.progress.Progress.due", True)


@pytest.mark.parametrize("mode", ["serial", "ray"])
def test_on_a_full_disk_the_workers_wait_say_why_and_go_on(mode, tmp_path, monkeypatch, capsys, request):
    if mode == "ray":
        request.getfixturevalue("ray_session")
    disk = FullDisk(monkeypatch)
    done = on_ray(tmp_path, f"{SHORT} runtime.mode={mode} run.env_steps=800 env.kwargs.pause=0.002")
    assert disk.steps.count(disk.steps[-1]) >= 10 and disk.steps[-1] < 800
    assert "waiting for the journal ([Errno 28] No space left" in "".join(capsys.readouterr())
    assert any(point.value for point in events(tmp_path).Scalars("wait/workers_for_journal"))
    assert (done["replay_size"], done["lost_steps"]) == (800, 0) and len(steps_of(tmp_path)) == 800


@pytest.mark.parametrize("journal", [True, False])
def test_killed_shards_lose_no_step_with_the_journal(journal, tmp_path, ray_session):
    def kill(event):
        if event["event"] == "eval" and event["env_steps"] in (500, 1000):
            os.kill(pids(tmp_path)[f"shard {event['env_steps'] // 1000}"], signal.SIGKILL)

    options = f"{SHORT} workers.count=2 run.env_steps=2000 eval.every_steps=500 env.kwargs.pause=0.002"
    done = on_ray(tmp_path, f"{options} replay.journal={journal}", callbacks=[kill])
    assert done["restarts_by_role"] == {"shard": 2} and (done["lost_steps"] == 0) == journal
    assert len(steps_of(tmp_path)) == done["replay_size"] == 2000 - done["lost_steps"]


def test_a_buffers_own_journal_outlives_its_process(tmp_path, ray_session):
    script = f"""
        import os, signal
        from distreplay import ShardedReplay
        from tests.support.buffers import PLAIN, buffer, episode

        replay = buffer(1000, ShardedReplay, priority=PLAIN, demo_share=0.5, journal={str(tmp_path)!r})
        for number in range(9):
            replay.add(episode(5, 10 * number), [number] * 5, demo=number == 4)
        replay.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)], timeout=200).returncode == -signal.SIGKILL
    twin = buffer(1000, priority=PLAIN, demo_share=0.5)
    for number in range(9):
        twin.add(episode(5, 10 * number), [number] * 5, demo=number == 4)
    assert content(ReplayBuffer.load(tmp_path)) == content(twin)

    options = {"priority": PLAIN, "demo_share": 0.5, "journal": tmp_path}
    with buffer(1000, ShardedReplay, shards=3, **options) as replay:
        assert content(replay) == content(twin) and replay.stats()["demonstrations"] == 5
        with pytest.raises(InputError, match="in use by process"):
            buffer(1000, ShardedReplay, **options)
        with pytest.raises(InputError, match="is a journal"):
            twin.save(tmp_path)
        replay.add(episode(2, 500))
        replay.update_priorities(replay.keys(), np.arange(47))
        held = content(replay)
    assert content(ReplayBuffer.load(tmp_path)) == held
    with pytest.raises(InputError, match="would drop some"):
        buffer(20, ShardedReplay, **options)
    with buffer(1000, ShardedReplay, shards=3, **options) as replay:
        os.kill(replay.router.handles[0].locate().result()["pid"], signal.SIGKILL)
        with pytest.raises(RunError):
            replay.sample(1)
    assert content(ReplayBuffer.load(tmp_path)) == held


def test_a_buffers_adds_wait_for_a_full_disk_and_say_so(tmp_path, ray_session, monkeypatch, caplog):
    monkeypatch.setattr(shard_router, "MAX_KEPT_BYTES", 10_000)
    monkeypatch.setattr(shard_router, "COMPLAIN_SECONDS", 1.5)
    with buffer(1000, ShardedReplay, shards=1, journal=tmp_path) as replay, monkeypatch.context() as patch:
        patch.setattr(log, "write_segment", full_disk)
        adding = threading.Thread(target=lambda: [replay.add(episode(3)) for _ in range(40)])
        adding.start()
        wait_for(lambda: "Waiting for the journal: [Errno 28]" in caplog.text, 30)
        assert adding.is_alive() and not len(ReplayBuffer.load(tmp_path))
        patch.undo()
        monkeypatch.undo()
        adding.join()
        replay.flush()
        assert len(ReplayBuffer.load(tmp_path)) == 120


def test_a_journal_that_another_process_has_taken_over_raises_and_does_not_wait(tmp_path, ray_session, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(mirrored, "BEAT_SECONDS", 1000)
    replay = buffer(1000, ShardedReplay, shards=1, journal=f"file://{tmp_path}/bucket")
    replay.add(episode(3))
    replay.flush()
    (tmp_path / "bucket/.lease").write_text('{"holder": "process 7 on other"}')
    replay.add(episode(3))
    for call in (replay.flush, replay.close):
        with pytest.raises(RunError, match="taken over by process 7 on other"):
            call()
    assert len(ReplayBuffer.load(tmp_path / "bucket")) == 3


def test_a_journal_refuses_a_folder_whose_steps_it_would_delete(killed, tmp_path):
    run = shutil.copytree(killed[0], tmp_path / "run")
    for place, message in (
        (run, "holds a run"),
        (run / "checkpoints", "but no replay.json"),
        (run / "checkpoints/000000", "is a run's checkpoint"),
        ("", "must be a folder"),
    ):
        with pytest.raises(InputError, match=message):
            buffer(1000, ShardedReplay, journal=place)
    assert steps_of(run) == steps_of(killed[0])


def test_a_capacity_that_would_drop_the_journals_steps_is_refused(tmp_path):
    train_until_killed(tmp_path, 60, "replay.capacity=100")
    train_until_killed(tmp_path, 400, "replay.capacity=1000", resume=True)
    with pytest.raises(InputError, match="would drop some"):
        launch.resume(tmp_path, ["replay.capacity=200"])
