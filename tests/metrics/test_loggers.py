"""W&B and MLflow: what they get, what they never get, and what a failure costs."""

import json
import sqlite3
import struct
import subprocess
import sys
import threading
from typing import get_origin

import pytest

from distreplay.config.fields import child_types, is_section, settings_of
from distreplay.config.reader import given_keys
from distreplay.config.schema import Config, load_config
from distreplay.metrics import loggers
from distreplay.metrics.mlflow_names import MlflowNames
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.envs.odd_names import INFO_KEYS, track
from tests.support.runs import events, files, scores, train

SHORT = "env.max_episode_steps=10 run.env_steps=100 eval.every_steps=50"
CANARY = "canary7f3a9"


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


def test_wandb_and_mlflow_get_one_run_with_every_curve_and_no_free_form_argument(tmp_path, monkeypatch, caplog):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"HOME": str(tmp_path), "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(loggers, "CLOSE_SECONDS", 300)
    monkeypatch.chdir(tmp_path)
    import mlflow
    import wandb

    # What W&B would gather by itself: the command line, git's remote and diff, the script, and the environment.
    (tmp_path / "main.py").write_text("")
    for words in (
        "init",
        "add main.py",
        "-c user.name=a -c user.email=a@b commit -m a",
        f"remote add origin /{CANARY}",
    ):
        subprocess.run(["git", *words.split()], capture_output=True, check=True)
    (tmp_path / "main.py").write_text(f"KEY = '{CANARY}'")
    monkeypatch.setattr(sys, "argv", ["main.py", f"env.kwargs.api_key={CANARY}"])
    monkeypatch.setenv("WANDB_PROGRAM", str(tmp_path / "main.py"))
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    monkeypatch.setenv("SOME_KEY", CANARY)

    run = tmp_path / "run"
    env = f"env.id=tests.support.envs.odd_names:OddInfo env.kwargs.api_key={CANARY} {track(INFO_KEYS)}"
    train(run, f"{SHORT} {env} run.loggers=[wandb,mlflow]")
    launch.resume(run, ["run.env_steps=200"])
    wandb.teardown()
    expected = [(int(row["env_steps"]), pytest.approx(float(row["eval_return"]))) for row in scores(run)]
    assert len(expected) == 4

    client = mlflow.MlflowClient()
    (logged,) = client.search_runs([client.get_experiment_by_name("distreplay").experiment_id])
    assert [(one.step, one.value) for one in client.get_metric_history(logged.info.run_id, "eval/return")] == expected
    assert logged.data.params["agent.hidden"] == "[8]" and logged.data.tags["resumed.run.env_steps"] == "200"
    assert logged.info.status == "FINISHED" and "loss/critic" in logged.data.metrics

    tracked = {name: value for name, value in logged.data.metrics.items() if name.startswith("info/")}
    assert sorted(tracked.values()) == list(range(len(INFO_KEYS))) and "The logger" not in caplog.text
    assert tracked["info/odom/speed"] == 0 and tracked["info/x_0_"] == INFO_KEYS.index("x(0)")
    assert CANARY not in "\n".join(sqlite3.connect(tmp_path / "mlflow.db").iterdump())
    uploaded = [path for path in files(run / "wandb") if path.suffix == ".wandb" or "files" in path.parts]
    assert uploaded and not [path for path in uploaded if CANARY.encode() in path.read_bytes()]

    records = [record for path in sorted(run.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    assert [(row["env_steps"], row["eval/return"]) for row in rows if "eval/return" in row] == expected
    assert {record.run.run_id for record in records if record.HasField("run")} == {logged.data.tags["distreplay_id"]}
    last = next(row for row in reversed(rows) if "info/_step" in row)
    board = events(run)
    for value, name in enumerate(json.loads(track(INFO_KEYS).partition("=")[2])):
        assert last[f"info/{name}"] == board.Scalars(f"info/{name}")[-1].value == value
    assert run_cli("plot", run, "--metric", "info//odom/speed", "--out", tmp_path / "a.svg").returncode == 0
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


def free_form_keys(types=(Config,), key=()):
    """The key of each mapping in the schema whose keys the user chooses."""
    for kind in types:
        if get_origin(kind) is dict:
            yield ".".join(key)
        elif get_origin(kind) is tuple:
            yield from free_form_keys(child_types((kind,), 0), (*key, "0"))
        elif is_section(kind):
            for name in settings_of(kind):
                yield from free_form_keys(child_types((kind,), name), (*key, name))


def test_no_free_form_mapping_of_the_schema_and_no_credential_is_logged():
    own = {"name": "a:b", "args": {CANARY: CANARY}}
    role = {"custom": {CANARY: 1}, "labels": {"a": CANARY}}
    common = {
        "env": {"id": "a", "kwargs": {"deep": [{"key": CANARY}]}, "wrappers": [own], "reward": own},
        "replay": {"storage": {CANARY: "drop"}, "hindsight": {"further_keys": {"a": CANARY}}},
        "runtime": {"resources": dict.fromkeys(("learner", "shard", "worker", "evaluator", "labeller"), role)},
        "agent": {"name": "sac", "encoder": own, "augment": [own]},
    }
    common["replay"]["hindsight"] |= {"compute_reward": own, "compute_terminated": own}
    described = {"env": {"spaces": {"obs": {CANARY: {"n": 2}}, "action": {"n": 2}}}, "workers": {"count": 0}}
    shape = {"width": 8, "layers": 1, "heads": 2, "hidden": 8, "gated": False, "patch": 4, "grid": 2, "eps": 1e-6}
    sources = [
        common | {"run": {"init_from": f"s3://id:a/{CANARY}@bucket/first?token={CANARY}"}},
        {"env": {"id": "a"}, "agent": own, "reward": {"path": "r", "encoder": "a:b", "encoder_args": own["args"]}},
        {"env": {"id": "a"}, "agent": own | {"batches": {"a": {"window": 2}}}, "demos": {"path": "d", "map": own}},
        {
            "env": {"id": "a", "schedule": {CANARY: 1}},
            "agent": {"name": "sac", "encoder": {"kind": "dinov2", "architecture": shape}},
            "eval": {"env": {"kwargs": {"key": CANARY}}},
        },
        {"env": {"id": "a"}, "agent": {"name": "sac", "encoders": {CANARY: own}}},
        described | {"agent": {"name": "dqn"}, "ingest": {"port": 0, "info": {"a": {}}}, "replay": {"info": ["a"]}},
    ]
    assert set(free_form_keys()) <= set().union(*(given_keys(Config, source, ()) for source in sources))
    configs = [load_config(source) for source in sources]
    location = f"s3://id:{CANARY}@bucket/env.kwargs.key={CANARY},env.wrappers=_{CANARY}_,run.seed=1/lr=3"
    configs[0] = configs[0].with_settings(run={"dir": location})
    runs = [loggers.LoggedRun.of(config, "a", config.run.dir or "run", ".", "") for config in configs]
    assert CANARY not in repr(runs)
    assert runs[0].name == "env.kwargs.key=...,env.wrappers=...,run.seed=1/lr=3"
    assert runs[0].config["run"]["init_from"] == "s3://bucket/first"
    assert runs[0].config["env"]["wrappers"] == [{"name": "a:b"}]


def test_mlflows_names_do_not_depend_on_the_order_of_the_curves():
    curves = ["info/a(0)", "info/a_0_", "info//b", "info/b", "info/c]", "info//c["]
    forward, backward = MlflowNames(curves), MlflowNames(curves[::-1])
    names = [forward.of(curve) for curve in curves]
    assert names == [backward.of(curve) for curve in curves] and len(set(names)) == len(curves)
    assert (names[1], names[3], names[4]) == ("info/a_0_", "info/b", "info/c_")


@pytest.fixture
def service(monkeypatch):
    class Service:
        got, down = [], False

        def __init__(self, run):
            pass

        def log(self, step, values):
            if self.down or "bad" in values:
                raise OSError(f"no answer from http://me:{CANARY}@server")
            self.got.extend((step, name, value) for name, value in values.items())

        def finish(self, failed):
            pass

    monkeypatch.setitem(loggers.SERVICES, "mlflow", Service)
    return Service


def log_points(folder, points):
    logger = loggers.Logger("mlflow", loggers.LoggedRun("a", "a", folder, {}, "env_steps"))
    for step, values in points:
        logger.scalars(step, values)
    logger.close(False)


def test_a_value_that_is_refused_holds_up_no_other(service, tmp_path, caplog):
    log_points(tmp_path, [(step, {"a": 1, "bad": 2, "b": 3, "c": None}) for step in range(3)])
    assert service.got == [(step, *pair) for step in range(3) for pair in (("a", 1), ("b", 3))]
    assert "refused values of bad." in caplog.text and CANARY not in caplog.text and not files(tmp_path)


def test_the_points_of_an_outage_are_sent_by_the_next_start_and_a_torn_line_costs_only_itself(
    service, tmp_path, caplog
):
    service.down = True
    log_points(tmp_path, [(step, {"a": step}) for step in range(10_050)])
    assert "has not sent 10050 points" in caplog.text
    (unsent,) = files(tmp_path)
    unsent.write_bytes(unsent.read_bytes()[:-3])
    service.down = False
    log_points(tmp_path, [(20_000, {"a": 20_000})])
    assert service.got == [(step, "a", step) for step in (*range(10_049), 20_000)]
    assert list(files(tmp_path)) == [tmp_path / "aside" / unsent.name]


def test_the_resume_of_a_finished_run_sends_what_its_logger_could_not(service, tmp_path):
    service.down = True
    assert train(tmp_path, f"{SHORT} run.loggers=[mlflow]") == 0
    service.down = False
    assert launch.resume(tmp_path) == 0
    assert [step for step, name, _ in service.got if name == "eval/return"] == [50, 100]
    assert not list(tmp_path.glob("unsent-*"))
