"""A run's life: NaNs, dead learners, failed reads, torn files, and folders that are moved or removed."""

import errno
import itertools
import math
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from distreplay import ReplayBuffer, load_policy
from distreplay.checkpoint.names import CheckpointName
from distreplay.config.reader import read_config
from distreplay.config.schema import Config
from distreplay.core.errors import ActorLost, Diverged, InputError, RunError, Unreadable
from distreplay.core.weights import read_weights
from distreplay.learning.learner import Learner
from distreplay.runtime import launch
from distreplay.runtime.driver import checkpointer, learner_copies
from distreplay.runtime.driver.training import Training
from tests.support.cli import run_cli
from tests.support.failing_reads import fail_reads
from tests.support.journals import segments_in, steps_of, train_until_killed
from tests.support.life_parts import remove_tree, tear, turn_nan_when
from tests.support.runs import files, newest, on_ray, pids, scores, summary, train

NUMBERED = "env.id=tests.support.life_parts:Numbered workers.envs=1 learner.slack=4 replay.shards=2"


@pytest.fixture
def quick_saves(monkeypatch):
    monkeypatch.setattr(checkpointer, "FLUSH_SECONDS", 0.02)
    monkeypatch.setattr(learner_copies, "COPY_SECONDS", 0.02)
    monkeypatch.setattr(learner_copies, "MOST_SHARE", 1)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, f"{NUMBERED} checkpoint.keep=1 replay.priority.alpha=0.6")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def printed_command(text):
    return shlex.split(re.findall(r"Go on with: distreplay (.*)", text)[-1])


def best_return(run):
    return read_weights(run / "best.safetensors")[1]["score"]["eval_return"]


def test_checkpoints_sort_by_age():
    names = ["recent-000000-000000", "000000", "recent-000000-000009", "recent-000000-000010", "000001", "1000000"]
    assert [str(name) for name in sorted(map(CheckpointName.parse, reversed(names)))] == names


@pytest.mark.parametrize("journal", [True, False])
def test_a_nan_before_the_first_checkpoint_costs_no_policy_step_or_score(journal, tmp_path, quick_saves, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Diverged):
        turn_nan_when(patch, lambda updates: updates >= 70)
        train(tmp_path, f"{NUMBERED} run.env_steps=400 env.kwargs.pause=0.001 replay.journal={journal}")
    rows, best, steps = scores(tmp_path), best_return(tmp_path), steps_of(tmp_path)
    assert len(rows) == 3 and (len(steps) > 250 if journal else not steps) and newest(tmp_path).learner().updates > 0
    assert run_cli(*printed_command(capsys.readouterr().out), "agent.lr=1e-4").returncode == 0
    assert steps < steps_of(tmp_path) and best_return(tmp_path) >= best
    assert rows == (scores(tmp_path)[:3] if journal else scores(tmp_path / "aside"))
    assert summary(tmp_path)["replay_size"] + summary(tmp_path)["lost_steps"] == 400


def test_going_back_to_a_runs_beginning_after_a_nan_sets_its_steps_aside(tmp_path, quick_saves, caplog):
    """Release 0.3.0 left this marker itself."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Diverged):
        turn_nan_when(patch, lambda updates: updates >= 30)
        train(tmp_path, f"{NUMBERED} env.kwargs.pause=0.001")
    steps, rows = steps_of(tmp_path), scores(tmp_path)
    Path(re.search(r"create the file (.*)\.", caplog.text)[1]).touch()
    assert launch.resume(tmp_path) == 0
    (buffer,) = tmp_path.glob("aside/steps-*")
    assert steps == steps_of(buffer) and len(steps) == summary(tmp_path)["set_aside_steps"] > 100
    assert scores(tmp_path)[: len(rows)] == rows and summary(tmp_path)["lost_steps"] >= len(steps)


def test_the_only_segments_of_a_run_are_kept_and_counted_when_they_are_torn(tmp_path):
    _, stored = train_until_killed(tmp_path, 20)
    paths = segments_in(tmp_path / "checkpoints")
    for path in paths:
        tear(path, "flip")
    assert launch.resume(tmp_path, ["run.env_steps=60"]) == 0
    assert {path.name for path in tmp_path.glob("aside/chunks/*")} == {path.name for path in paths}
    assert summary(tmp_path)["lost_steps"] >= stored > 0


def test_after_a_nan_a_bucket_has_the_marker_where_the_run_says(run, caplog, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(run.parent / "cache"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Diverged):
        turn_nan_when(patch, lambda updates: updates >= 70)
        launch.resume(f"file://{run}", ["run.env_steps=400"])
    assert Path(re.search(r"delete file://(.*)\.", caplog.text)[1]).exists()


def diverge(run, budget=900):
    """Resume until a NaN, and return the steps that the journal has by then."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Diverged):
        turn_nan_when(patch, lambda updates: updates >= 130)
        launch.resume(run, [f"run.env_steps={budget}"])
    kept = shutil.copytree(run, run.with_name("kept"))
    (kept / "checkpoints/000001/diverged").unlink()
    return steps_of(kept)


def test_the_steps_in_doubt_after_a_nan_are_set_aside_counted_and_named(run, quick_saves, caplog):
    saved = steps_of(run)
    later = diverge(run) - saved
    rows = scores(run)
    assert len(later) > 100 and steps_of(run) == saved and newest(run).learner().updates == 62
    assert launch.resume(run, ["checkpoint.every_seconds=0.1"]) == 0
    (buffer,) = run.glob("aside/steps-*")
    assert f"the {len(later)} steps since checkpoint 000001 are set aside, as a saved buffer in {buffer}" in caplog.text
    assert steps_of(buffer) == later and len(ReplayBuffer.load(buffer)) == len(later)
    assert not later & steps_of(run) and saved < steps_of(run)
    done = summary(run)
    assert done["set_aside_steps"] == len(later) <= done["lost_steps"] == 900 - done["replay_size"]
    assert done["updates"] == (done["replay_size"] - 50) // 4
    assert scores(run)[: len(rows)] == rows and list(run.glob("aside/recent-000001-*/learner.safetensors"))


def test_deleting_the_marker_keeps_all_that_came_before_a_nan(run, quick_saves):
    taken = diverge(run)
    kept = run.with_name("kept")
    assert newest(kept).learner().updates > 62
    assert launch.resume(kept, ["run.env_steps=700"]) == 0
    assert taken < steps_of(kept) and not summary(kept)["set_aside_steps"]


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("name", ["segment", "manifest.json", "replay.json", "learner.safetensors", "../../id"])
def test_a_read_that_fails_is_tried_again_and_deletes_nothing(run, name, code, monkeypatch, caplog):
    monkeypatch.setattr("distreplay.core.files.RETRY_SECONDS", (0, 0))
    path = segments_in(run / "checkpoints")[0] if name == "segment" else run / "checkpoints/000001" / name
    path = path.resolve()
    before, steps = files(run), steps_of(run)
    with monkeypatch.context() as patch, pytest.raises(Unreadable, match=re.escape(str(path))):
        fail_reads(patch, path, code, 1000)
        launch.resume(run, ["run.env_steps=310"])
    assert files(run) == before
    with monkeypatch.context() as patch:
        fail_reads(patch, path, code, 1)
        assert launch.resume(run, ["run.env_steps=310"]) == 0
    assert steps < steps_of(run) and not caplog.text and not (run / "aside").exists()


@pytest.mark.parametrize("name", ["manifest.json", "replay.json", "learner.safetensors"])
def test_a_torn_file_in_the_only_checkpoint_costs_nothing(run, name, caplog):
    steps, path = steps_of(run), run / "checkpoints/000001" / name
    tear(path, "cut")
    torn = path.read_bytes()
    assert launch.resume(run, ["run.env_steps=320"]) == 0
    assert steps < steps_of(run) and summary(run)["updates"] == 67
    assert (run / "aside/000001" / name).read_bytes() == torn and str(run / "aside/000001") in caplog.text


def test_a_torn_segment_is_kept(run, caplog):
    tear(path := segments_in(run / "checkpoints")[0], "flip")
    torn = path.read_bytes()
    for budget in (320, 340):
        assert launch.resume(run, [f"run.env_steps={budget}"]) == 0
    assert (run / "aside/chunks" / path.name).read_bytes() == torn and not path.exists()
    assert summary(run)["lost_steps"] >= int(path.stem.split("-")[-1])


def test_steps_that_no_checkpoint_leads_to_are_set_aside(run, caplog):
    launch.resume(run, ["run.env_steps=320", "replay.shards=3", "checkpoint.keep=5"])
    for folder in run.glob("checkpoints/*00000[23]*"):
        tear(folder / "replay.json", "cut")
    segments = {path.name for path in segments_in(run / "checkpoints")}
    assert launch.resume(run, ["run.env_steps=400"]) == 0
    assert "No checkpoint leads to the 320 steps" in caplog.text and summary(run)["set_aside_steps"] == 320
    assert segments <= {path.name for path in run.rglob("rows-*")}


@pytest.mark.parametrize("fault", ["cut", "flip", "removed"])
def test_nothing_stands_in_for_a_torn_best_policy_and_a_resume_restores_it(run, fault):
    path = run / "best.safetensors"
    best = best_return(run)
    path.unlink() if fault == "removed" else tear(path, fault)
    with pytest.raises(InputError, match=r"best policy of .* cannot be used.*spare-best.*--which last"):
        load_policy(run)
    assert load_policy(run, "last").weights.updates == 62
    launch.resume(run, [] if fault == "cut" else ["run.env_steps=305", "agent.lr=0.5"])
    assert best_return(run) >= best and (run / "aside/best.safetensors").exists() == (fault != "removed")


@pytest.mark.parametrize("name", ["best.safetensors", "checkpoints/spare-best.safetensors"])
def test_a_live_run_writes_a_removed_copy_of_its_best_policy_again(run, name):
    def remove(event):
        if event["event"] == "eval":
            removed.append((run / name).read_bytes())
            (run / name).unlink()

    removed = []
    train(run, f"{NUMBERED} replay.priority.alpha=0.6 run.env_steps=301", resume=True, callbacks=[remove])
    assert removed and best_return(run) == max(float(row["eval_return"]) for row in scores(run))
    assert (run / "best.safetensors").read_bytes() == (run / "checkpoints/spare-best.safetensors").read_bytes()


def test_a_torn_row_of_the_scores_costs_only_itself(run):
    rows, path = scores(run), run / "eval.csv"
    path.write_bytes(path.read_bytes().replace(b"\n200,", b"\n2\x000,") + b"40")
    torn = path.read_bytes()
    launch.resume(run, ["run.env_steps=400"])
    assert scores(run)[:-1] == [rows[0], rows[2]] and (run / "aside/eval.csv").read_bytes() == torn


@pytest.mark.parametrize("failures", [3, math.inf])
@pytest.mark.parametrize("name", ["eval.csv", "best.safetensors"])
def test_a_disk_that_is_full_for_a_while_costs_no_score_and_no_best_policy(name, failures, tmp_path, monkeypatch):
    sync, tries = os.fsync, itertools.count()

    def failing(handle):
        paths = tmp_path.glob(f"*{name}*")
        if any(os.path.samestat(os.fstat(handle), path.stat()) for path in paths) and next(tries) < failures:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(handle)

    monkeypatch.setattr(os, "fsync", failing)
    options = f"{NUMBERED} run.env_steps=60 eval.every_steps=20"
    if failures == math.inf:
        with pytest.raises(RunError, match=r"evaluations were not saved.*No space"):
            train(tmp_path, options)
        return
    assert train(tmp_path, options) == 0
    assert [int(row["env_steps"]) for row in scores(tmp_path)] == [20, 40, 60]
    assert best_return(tmp_path) == max(float(row["eval_return"]) for row in scores(tmp_path))


@pytest.mark.parametrize("end", [b"", b"  dir: /", b"  capacity: 50", b"  hang_seconds: 120.0\n", b"\nruntime:\n"])
def test_no_default_stands_in_for_the_end_of_a_config_that_was_cut(run, end, caplog):
    path = run / "config.yaml"
    whole, before = path.read_bytes(), read_config(Config, path)
    cut = whole[: whole.index(end) + len(end)]
    path.write_bytes(cut.ljust(len(whole), b"\0") if b"capacity" in end else cut)
    assert launch.resume(run, ["run.env_steps=305"]) == 0
    assert read_config(Config, path) == before.with_settings(run={"env_steps": 305, "dir": str(run)})
    assert (run / "aside/config.yaml").read_bytes().rstrip(b"\0") == cut and "config.yaml was cut short" in caplog.text


def test_a_missing_config_is_restored(run):
    before = read_config(Config, run / "config.yaml")
    (run / "config.yaml").unlink()
    assert launch.resume(run) == 0 and read_config(Config, run / "config.yaml") == before


def test_a_config_that_was_edited_is_not_taken_for_a_cut_one(run):
    path = run / "config.yaml"
    path.write_text(path.read_text().replace("  batch_size: 8\n", "").rstrip())
    assert launch.resume(run, ["run.env_steps=305"]) == 0
    assert read_config(Config, path).learner.batch_size != 8 and not (run / "aside").exists()


def test_the_printed_command_works_after_a_nan_in_a_resume_with_same_task(run, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Diverged):
        turn_nan_when(patch, lambda updates: updates >= 80)
        launch.resume(run, ["run.env_steps=400", "env.kwargs.pause=0.0001"], same_task=True)
    result = run_cli(*printed_command(capsys.readouterr().out))
    assert result.returncode == 0 and summary(run)["env_steps"] == 400, result.stderr


def test_a_new_run_is_refused_where_it_would_replace_a_policy(run, tmp_path):
    (tmp_path / "new").mkdir()
    shutil.copy(run / "best.safetensors", tmp_path / "new")
    with pytest.raises(InputError, match="holds another run"):
        train(tmp_path / "new")


def test_a_run_keeps_its_id_and_another_has_its_own(run, tmp_path):
    run_id = (run / "id").read_text().strip()
    (run / "id").write_text(run_id[:5])
    launch.resume(run, ["run.env_steps=310"])
    train(tmp_path / "other", "run.env_steps=60")
    assert (run / "id").read_text().strip() == run_id != (tmp_path / "other/id").read_text().strip()
    assert run_id in (run / ".lock").read_text()


@pytest.mark.parametrize("how", ["removed", "emptied", "renamed"])
def test_a_run_that_loses_its_folder_leaves_the_next_one_there_alone(how, finished, tmp_path, capsys, caplog):
    run, renamed = tmp_path / "my run", tmp_path / "it's moved"

    def replace_folder(event):
        if event["event"] == "eval" and event["env_steps"] == 200:
            if how == "emptied":
                for path in run.glob("[!.]*"):
                    remove_tree(path) if path.is_dir() else path.unlink()
                return False
            run.rename(renamed)
            if how == "removed":
                remove_tree(renamed)
            shutil.copytree(finished, run)
        return event["event"] == "eval" and event["env_steps"] == 400

    assert train(run, f"{NUMBERED} run.env_steps=600", callbacks=[replace_folder]) == 75
    command = printed_command(capsys.readouterr().out)
    (home,) = {path.parent for path in tmp_path.glob("*/id")} - {run}
    assert command == ["resume", str(home)] and str(home) in caplog.text and (home == renamed) == (how == "renamed")
    if how != "emptied":
        assert {path.name: data for path, data in files(run).items()} == {
            path.name: data for path, data in files(finished).items()
        }
    assert run_cli(*command).returncode == 0
    assert (summary(home)["replay_size"], summary(home)["lost_steps"]) == (600, 0) and len(steps_of(home)) == 600
    assert [int(row["env_steps"]) for row in scores(home)] == list(range(100, 601, 100))
    assert best_return(home) == max(float(row["eval_return"]) for row in scores(home))


def test_a_run_whose_folder_is_removed_saves_elsewhere_at_once(tmp_path, quick_saves):
    def remove(event):
        if event["event"] == "eval" and event["env_steps"] == 100:
            (tmp_path / "run").rename(tmp_path / "doomed")
            remove_tree(tmp_path / "doomed")

    _, stored = train_until_killed(tmp_path / "run", 300, callbacks=[remove])
    (home,) = tmp_path.iterdir()
    assert home.name == f"run-{(home / 'id').read_text().strip()}" and len(steps_of(home)) == stored


def test_a_run_whose_checkpoints_are_removed_writes_them_anew(tmp_path, quick_saves):
    def remove(event):
        if event["event"] == "eval" and event["env_steps"] == 100:
            (tmp_path / "checkpoints").rename(tmp_path / "doomed")

    _, stored = train_until_killed(tmp_path, 600, "env.kwargs.pause=0.003", callbacks=[remove])
    assert len(steps_of(tmp_path)) == stored


def test_a_dead_driver_costs_only_the_updates_since_the_last_copy(tmp_path, quick_saves):
    train_until_killed(tmp_path, 600, "env.kwargs.pause=0.001")
    saved = newest(tmp_path)
    assert saved.folder.name.startswith("recent-") and len(list(tmp_path.glob("checkpoints/recent-*"))) == 2
    assert launch.resume(tmp_path, ["run.env_steps=601", "learner.updates_per_step=null"]) == 0
    assert summary(tmp_path)["updates"] >= saved.manifest["ledger"]["updates"] > 60
    assert not list(tmp_path.glob("checkpoints/recent-000000-*"))[1:]


def test_recent_checkpoints_change_nothing_of_a_serial_run(finished, tmp_path, quick_saves):
    train(tmp_path, f"{NUMBERED} checkpoint.keep=1 replay.priority.alpha=0.6")
    assert list(tmp_path.glob("checkpoints/recent-000000-*"))
    np.testing.assert_equal(newest(tmp_path).learner().arrays, newest(finished).learner().arrays)


@pytest.mark.parametrize(("cost", "interval"), [(0.001, 5), (0.3, 80)])
def test_a_large_network_is_copied_less_often(cost, interval):
    copies = learner_copies.LearnerCopies(None, None)
    for slowdown in (5, 1, 3):
        copies._copy_seconds.append(cost * slowdown)
        copies.written(cost * slowdown)
    assert copies.interval == pytest.approx(interval) and 4 * cost / copies.interval < 0.02


@pytest.mark.parametrize("ratio", ["null", 1])
def test_a_dead_learner_comes_back_from_its_last_copy_and_publishes_nothing_older(
    ratio, tmp_path, ray_session, monkeypatch
):
    monkeypatch.setattr(learner_copies, "COPY_SECONDS", 0.5)
    published, restarts, killed = [], [], []
    queue, drop = Training._queue_evaluation, Training.drop

    def noting(self):
        published.append(self.snapshot.updates)
        queue(self)

    def dropping(self, actor, saved):
        restarts.append((self._counters.updates, saved.updates))
        drop(self, actor, saved)

    def kill(event):
        copied = any(not path.name.endswith("-000000") for path in tmp_path.glob("checkpoints/recent-*"))
        if event["event"] == "metrics" and event["updates"] > 300 and copied and not killed:
            killed.append(os.kill(pids(tmp_path)["learner"], signal.SIGKILL))
        return event["event"] == "metrics" and bool(restarts) and published[-1] > restarts[0][0]

    monkeypatch.setattr(Training, "_queue_evaluation", noting)
    monkeypatch.setattr(Training, "drop", dropping)
    options = f"{NUMBERED} run.env_steps=1e7 env.kwargs.pause=0.002 run.log_seconds=0.1 learner.publish_every=5"
    done = on_ray(tmp_path, f"{options} learner.updates_per_step={ratio} learner.slack=50", callbacks=[kill])
    ((reached, restored),) = restarts
    assert 0 < restored <= reached < done["updates"] and done["restarts_by_role"] == {"learner": 1}
    assert published == sorted(published)


def test_with_no_rate_limit_a_learner_lost_at_the_end_makes_its_updates_again(tmp_path, monkeypatch):
    state, reached = Learner.state, []

    def dying(self, *args):
        if self._updates and not reached:
            reached.append(self._updates)
            raise ActorLost("It died.")
        return state(self, *args)

    monkeypatch.setattr(Learner, "state", dying)
    assert train(tmp_path, "learner.updates_per_step=null run.env_steps=150") == 0
    assert summary(tmp_path)["updates"] == newest(tmp_path).learner().updates == reached[0]
