import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from distreplay import ReplayBuffer, load_policy
from distreplay.checkpoint import store
from distreplay.checkpoint.folder import RunFolder
from distreplay.config.schema import load_config
from distreplay.core.errors import ActorLost, InputError, RunError
from distreplay.learning.learner import Learner
from distreplay.replay.journal.folder import files_of
from distreplay.runtime import launch
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.coordinator import Coordinator
from tests.support.buffers import content
from tests.support.cli import run_cli
from tests.support.runs import ODD, events, files, newest, scores, settings, summary, train

OPTIONS = f"{ODD} replay.shards=4 replay.priority.alpha=0.6 agent.normalize=true run.log_seconds=0.001"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Checkpoint 1 is at step 300, and checkpoint 2 at step 500."""
    folder = tmp_path_factory.mktemp("original")
    train(folder, OPTIONS)
    launch.resume(folder, ["run.env_steps=500"])
    return folder


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "moved"))


def stop_when(monkeypatch, condition):
    stopping = Coordinator._stopping
    monkeypatch.setattr(Coordinator, "_stopping", lambda self: stopping(self) or condition(self))


def test_the_state_after_a_resume_equals_the_state_saved(run, monkeypatch):
    """The resumed run is stopped as soon as its learner is up, and saves what it holds."""
    before = newest(run)
    state, held = before.learner(), content(ReplayBuffer.load(before.folder))
    stop_when(monkeypatch, lambda self: self._pool.learner.running)
    assert launch.resume(run, ["run.env_steps=900"]) == 75
    after = newest(run)
    assert after.folder != before.folder and content(ReplayBuffer.load(after.folder)) == held
    np.testing.assert_equal(asdict(after.learner()), asdict(state))
    for part in ("adam", "log_temperature", "variance", "target", "random"):
        assert any(part in name for name in state.arrays), part
    for old, new in zip(before.replay.stores, after.replay.stores, strict=True):
        assert old.pop("incarnation") != new.pop("incarnation")
        assert old.pop("priorities")["main"]["sha256"] == new.pop("priorities")["main"]["sha256"]
        assert old == new
    old, new = before.manifest["ledger"], after.manifest["ledger"]
    assert {name for name in old if old[name] != new[name]} <= {"seconds", "learning_seconds", "lives", "finished"}


@pytest.mark.parametrize("budget", [1000, 2000])
def test_schedules_are_fixed_in_steps_at_the_first_start(budget, tmp_path, monkeypatch):
    options = "run.env_steps=1000 workers.envs=1 workers.epsilon_final=0.1 workers.epsilon_steps=1000"
    with monkeypatch.context() as patch:
        stop_when(patch, lambda self: self._counters.env_steps >= 500)
        assert train(tmp_path, f"{options} run.log_seconds=0.001", "cartpole_dqn") == 75
    launch.resume(tmp_path, [f"run.env_steps={budget}"])
    for tag, start, final in (("workers/epsilon", 1, 0.1), ("replay/beta", 0.4, 1)):
        points = events(tmp_path).Scalars(tag)
        assert 500 in [point.step for point in points] and points[-1].step == budget
        assert all(p.value == pytest.approx(np.interp(p.step, [0, 1000], [start, final])) for p in points)


@pytest.mark.parametrize("change", ["replay.shards=1", "replay.shards=3 workers.count=3", "replay.capacity=600"])
def test_a_resume_may_change_shards_workers_and_capacity(run, change):
    held = set(content(ReplayBuffer.load(newest(run).folder)))
    assert launch.resume(run, [*change.split(), "run.env_steps=520"]) == 0
    assert summary(run)["replay_size"] == 520 and summary(run)["updates"] == 117
    assert held < set(content(ReplayBuffer.load(newest(run).folder)))


@pytest.mark.parametrize("name", ["manifest.json", "learner.safetensors", "replay.json", "no manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, name, caplog, capsys):
    last = newest(run)
    path = last.folder / name
    if name == "no manifest":
        (last.folder / "manifest.json").unlink()
    else:
        path.write_bytes(path.read_bytes()[:-40])
    assert launch.resume(run, ["run.env_steps=700"]) == 0
    assert "Checkpoint 000002 cannot be used" in caplog.text and "Using checkpoint 000001" in caplog.text
    assert "000001 and the journal, at step 500" in capsys.readouterr().out
    assert (summary(run)["replay_size"], summary(run)["lost_steps"]) == (700, 0)
    scored = [100, 200, 300, 400, 500, 600, 700]
    assert [int(row["env_steps"]) for row in scores(run)] == scored
    for tag in ("eval/return", "loss/critic"):  # one unbroken curve
        steps = [point.step for point in events(run).Scalars(tag)]
        assert steps == sorted(steps) and steps[0] <= 300 and steps[-1] == 700
    assert [point.step for point in events(run).Scalars("eval/return")] == scored


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("agent.hidden=[9]", r"agent.hidden.*\[8\].*\[9\]"),
        ("env.kwargs.size=4", r"observation.*\(3,\).*\(4,\)"),
        ("replay.capacity=400", "would drop some"),
        ("replay.info=[cost]", "stored fields"),
        ("run.dir=elsewhere", "cannot change"),
        ("newer", "format version 99"),
        ("env.action_repeat=2", "action_repeat"),
        ("removed", "no checkpoint to go on from"),
        ("locked", "in use by process"),
        ("ruined", "no whole checkpoint"),
    ],
)
def test_a_refused_resume_changes_nothing(run, change, message):
    manifest = newest(run).folder / "manifest.json"
    if change == "newer":
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    if change == "ruined":
        shutil.rmtree(run / "checkpoints/chunks")
    if change == "removed":
        shutil.rmtree(run / "checkpoints")
    before, holder = files(run), RunFolder(run)
    if change == "locked":
        holder.__enter__()
    with pytest.raises(InputError, match=message):
        launch.resume(run, ["run.env_steps=900", *([change] if "=" in change else [])])
    holder.__exit__()
    assert files(run) == before


@pytest.mark.parametrize("ratio", [0.05, 1])
def test_a_new_ratio_counts_from_the_resume(run, ratio):
    for budget in (600, 700):
        launch.resume(run, [f"run.env_steps={budget}", f"learner.updates_per_step={ratio}", "replay.min_size=650"])
        assert summary(run)["updates"] == 112 + (budget - 500) * ratio


def test_train_resume_starts_continues_or_does_nothing(tmp_path):
    assert train(tmp_path, resume=True) == 0
    (tmp_path / ".lock").write_text("process 1 on a-host-that-died\n")
    assert train(tmp_path, "run.env_steps=350", resume=True) == 0
    before = files(tmp_path)
    assert train(tmp_path, "run.env_steps=350", resume=True) == 0
    assert files(tmp_path) == before and summary(tmp_path)["replay_size"] == 350


def test_only_the_last_few_checkpoints_and_their_chunks_are_kept(tmp_path):
    train(tmp_path, "checkpoint.every_seconds=0.001 checkpoint.keep=2 replay.capacity=100")
    kept = [store.Checkpoint(folder) for folder in sorted(tmp_path.glob("checkpoints/0*"))]
    assert len(kept) == 2 and int(kept[0].folder.name) > 2
    used = {file["file"] for checkpoint in kept for file in files_of(checkpoint.replay.stores)}
    assert used == set(os.listdir(tmp_path / "checkpoints/chunks"))


def test_a_full_disk_fails_the_save_loudly_and_leaves_the_others_whole(run, monkeypatch, caplog):
    before, write = files(run / "checkpoints"), store.write_data
    del before[run / "checkpoints/spare-best.safetensors"]  # which a better policy replaces

    def onto_a_full_disk(path, parts):
        path.symlink_to("/dev/full")
        return write(path, parts)

    monkeypatch.setattr(store, "write_data", onto_a_full_disk)
    with pytest.raises(RunError, match=r"not saved.*No space left"):
        launch.resume(run, ["run.env_steps=600", "checkpoint.every_seconds=0.001"])
    assert "NOT saved" in caplog.text and summary(run)["env_steps"] == 600
    assert files(run / "checkpoints").items() >= before.items() and newest(run).replay.added == 600


def test_a_nan_loss_never_replaces_a_good_checkpoint(run):
    with pytest.raises(RunError, match="NaN"):
        overrides = "run.env_steps=3000 agent.lr=1e30 checkpoint.every_seconds=0.001 checkpoint.keep=1"
        launch.resume(run, overrides.split())
    assert all(np.isfinite(array).all() for array in newest(run).learner().arrays.values())


def test_a_numpy_learning_rate_saves_and_loads(tmp_path):
    config = load_config("pendulum_sac", settings(tmp_path, "runtime.mode=serial"))
    launch.train(config.with_settings(agent={"lr": np.float32(0.5**10)}))
    assert load_policy(tmp_path).plan.settings.lr == 0.5**10


def test_eval_repeats_the_runs_own_scores_and_films(tmp_path):
    train(tmp_path, "", "pixels_drq")
    rows = scores(tmp_path)
    best = max(reversed(rows), key=lambda row: (float(row["eval_success"]), float(row["eval_return"])))
    for which, row in (("best", best), ("last", rows[-1])):
        result = json.loads(
            run_cli("eval", tmp_path, "--repeat", "--which", which, "--video", tmp_path / f"{which}.gif").stdout
        )
        assert result["eval_return"] == pytest.approx(float(row["eval_return"]))
        assert (tmp_path / f"{which}.gif").read_bytes().startswith(b"GIF")
    policy = load_policy(tmp_path, "last")
    assert policy(np.zeros((32, 32, 3), np.uint8)).shape == (2,)
    assert policy(np.zeros((5, 32, 32, 3), np.uint8)).shape == (5, 2)
    with pytest.raises(ValueError, match="must have shape"):
        policy(np.zeros((3, 32, 32), np.uint8))


@pytest.mark.parametrize("earlier", [False, True])
def test_a_shard_that_is_away_is_saved_as_it_would_come_back(earlier, tmp_path, monkeypatch):
    train(tmp_path / "run", "replay.shards=2 workers.piece_steps=10")
    sizes, answers = [store["size"] for store in newest(tmp_path / "run").replay.stores], Checkpointer._answers
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "_answers", lambda self, actor: actor.name != "shard 1" and answers(self, actor))
        if earlier:
            launch.resume(run := tmp_path / "run", ["run.env_steps=400", "checkpoint.keep=1"])
        else:
            train(run := tmp_path / "new", "replay.shards=2 workers.piece_steps=10")
    first, second = (store["size"] for store in newest(run).replay.stores)
    assert first >= sizes[0] + earlier and second == sizes[1] * earlier
    assert launch.resume(run, ["run.env_steps=500"]) == 0
    assert summary(run)["replay_size"] == first + second + (100 if earlier else 200)


def test_a_learner_that_is_lost_during_the_last_save_makes_its_updates_again(tmp_path, monkeypatch):
    state, lost = Learner.state, []

    def dying(self, *args):
        if self._updates and not lost:
            lost.append(True)
            raise ActorLost("It died.")
        return state(self, *args)

    monkeypatch.setattr(Learner, "state", dying)
    assert train(tmp_path) == 0
    assert (
        summary(tmp_path)["restarts"] == 1 and summary(tmp_path)["updates"] == newest(tmp_path).learner().updates == 62
    )
