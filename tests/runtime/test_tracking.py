"""Fine-tuning, curves from an env's info, and the loggers beside TensorBoard."""

import json
import struct
import threading

import gymnasium
import numpy as np
import pytest

from distreplay import load_policy
from distreplay.metrics import loggers
from distreplay.runtime import launch
from tests.cli import run_cli
from tests.runtime.helpers import events, newest, scores, settings, summary, train

SHORT = "env.max_episode_steps=10 run.env_steps=100 eval.every_steps=50"
COUNTING = f"{SHORT} env.wrappers=[tests.runtime.test_tracking:Counting]"


class Counting(gymnasium.Wrapper):
    def reset(self, **options):
        self.count = 0
        return self.env.reset(**options)

    def step(self, action):
        *result, _ = self.env.step(action)
        self.count += 1
        return *result, {"count": self.count, "text": "a", "broken": np.nan} | ({"late": 3} if self.count > 8 else {})


@pytest.mark.parametrize("preset", ["pendulum_td3", "hopper_xqc"])
def test_a_run_starts_from_earlier_weights_and_its_targets_from_those(preset, tmp_path, capsys):
    options = f"{SHORT} env.id=Pendulum-v1"
    train(tmp_path / "first", options, preset)
    train(tmp_path / "second", f"{options} run.seed=1 run.env_steps=20 run.init_from={tmp_path}/first", preset)
    first, state = load_policy(tmp_path / "first").weights.arrays, newest(tmp_path / "second").learner().arrays
    targets = [name for name in state if "target_" in name and "weight" in name]
    assert targets and summary(tmp_path / "second")["updates"] == 0
    for name in [name for name in first if "target_" not in name and "returns." not in name] + targets:
        assert np.array_equal(state[name], first[name.removeprefix("learner.").removeprefix("target_")]), name
    (tmp_path / "first").rename(tmp_path / "gone")
    assert launch.resume(tmp_path / "second", ["run.env_steps=60"]) == 0
    assert capsys.readouterr().out.count("weights start from") == 1


def test_a_part_that_is_excepted_starts_as_in_a_fresh_run(tmp_path):
    train(tmp_path / "first", SHORT)
    options = f"{SHORT} run.seed=1 run.env_steps=20"
    train(tmp_path / "fresh", options)
    train(tmp_path / "second", f"{options} run.init_from={tmp_path}/first run.init_except=[actor]")
    first, fresh, second = (load_policy(tmp_path / name).weights.arrays for name in ("first", "fresh", "second"))
    assert not np.array_equal(first["actor.weight0"], fresh["actor.weight0"])
    for name in [name for name in first if "target_" not in name]:
        assert np.array_equal(second[name], (fresh if name.startswith("actor.") else first)[name]), name


def test_weights_that_cannot_be_used_are_named(tmp_path, capsys):
    train(tmp_path / "first", f"{SHORT} agent.hidden=[8,8]")
    train(tmp_path / "normalized", f"{SHORT} agent.normalize=true")
    source = f"run.init_from={tmp_path}/first/best.safetensors"
    train(tmp_path / "second", f"{SHORT} agent.hidden=[8] agent.normalize=true {source}")
    said = capsys.readouterr().out
    assert "shapes differ: actor.bias1 (1, 8) for (1, 2)" in said and "lacks them: actor.bias2" in said
    assert "New, as that policy lacks them: inputs.vectors.normalizer.count" in said
    for overrides, words in (
        (f"run.init_from={tmp_path}/normalized agent.normalize=true", "no network of"),
        ("run.init_from=none", "not a run's"),
        (f"{source} run.init_except=[actors]", "no part 'actors'. It has log_temperature, critic, actor."),
    ):
        result = run_cli("check", "pendulum_sac", *overrides.split())
        assert result.returncode == 2 and "run.init_" in result.stderr and words in result.stderr


def test_tracked_entries_become_curves_that_plot_draws(tmp_path):
    train(tmp_path / "run", f"{COUNTING} run.track=[count,late,broken] run.log_seconds=1000")
    found = events(tmp_path / "run")
    curves = {tag: found.Scalars(tag)[0].value for tag in found.Tags()["scalars"] if "info/" in tag}
    assert curves == {"info/count": 5.5, "final_info/count": 10, "info/late": 3, "final_info/late": 3}
    assert run_cli("plot", tmp_path / "run", "--metric", "info/count", "--out", tmp_path / "a.svg").returncode == 0
    assert "info/count" in (tmp_path / "a.svg").read_text()
    assert "Did you mean info/count" in run_cli("plot", tmp_path / "run", "--metric", "info/cuont").stderr
    assert "one number" in run_cli("check", "pendulum_sac", *settings(tmp_path, f"{COUNTING} run.track=[text]")).stderr


def wandb_records(path):
    """An offline run's file is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def test_wandb_and_mlflow_get_one_run_with_the_curves_and_the_config(tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"HOME": str(tmp_path), "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(loggers, "CLOSE_SECONDS", 300)
    monkeypatch.chdir(tmp_path)
    import mlflow
    import wandb

    train(run := tmp_path / "run", f"{SHORT} run.loggers=[wandb,mlflow]")
    launch.resume(run, ["run.env_steps=200"])
    wandb.teardown()
    expected = [(int(row["env_steps"]), pytest.approx(float(row["eval_return"]))) for row in scores(run)]
    assert len(expected) == 4

    client = mlflow.MlflowClient()
    (logged,) = client.search_runs([client.get_experiment_by_name("distreplay").experiment_id])
    assert [(one.step, one.value) for one in client.get_metric_history(logged.info.run_id, "eval/return")] == expected
    assert logged.data.params["agent.hidden"] == "[8]" and logged.data.tags["resumed.run.env_steps"] == "200"
    assert logged.info.status == "FINISHED" and "loss/critic" in logged.data.metrics

    records = [record for path in sorted(run.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    assert [(row["env_steps"], row["eval/return"]) for row in rows if "eval/return" in row] == expected
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    updates = [item for record in records for item in (*record.config.update, *record.run.config.update)]
    assert any(item.key == "agent" and json.loads(item.value_json)["hidden"] == [8] for item in updates)


@pytest.mark.parametrize("fault", ["start", "once", "hang"])
def test_a_logger_that_fails_or_hangs_stops_no_training(fault, tmp_path, monkeypatch, caplog):
    got, faults, released = [], [OSError("down")], threading.Event()

    class Service:
        def __init__(self, run):
            if fault == "start":
                raise OSError("down")

        def log(self, step, values):
            if fault == "hang":
                released.wait()
            elif faults:
                raise faults.pop()
            got.extend([step] * ("eval/return" in values))

        def finish(self, failed):
            pass

    monkeypatch.setitem(loggers.SERVICES, "mlflow", Service)
    monkeypatch.setattr(loggers, "CLOSE_SECONDS", 0.2 if fault == "hang" else 60)
    assert train(tmp_path, f"{SHORT} run.loggers=[mlflow]") == 0
    assert "The logger mlflow" in caplog.text and got == ([50, 100] if fault == "once" else [])
    released.set()
