"""A run in a bucket, on a real S3 server on loopback."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import threading

import pytest
from pyarrow import fs

import distreplay
from distreplay import ShardedReplay
from distreplay.checkpoint import bucket, mirrored
from distreplay.checkpoint.bucket import Bucket
from distreplay.core.errors import InputError, RunError
from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from tests.support.buffers import PLAIN, buffer, content, episode
from tests.support.cli import run_cli
from tests.support.cluster import S3
from tests.support.journals import train_until_killed
from tests.support.runs import events, summary, train, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(8)]
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    line = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
    line += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-volume.max=50"]
    line += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**S3, "AWS_ENDPOINT_URL": (endpoint := f"http://127.0.0.1:{ports[0]}")}.items():
            patch.setenv(name, value)
        process = subprocess.Popen(line, cwd=tmp_path_factory.mktemp("s3"), **quiet)
        try:
            store = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)

            def answers():
                with contextlib.suppress(OSError):
                    store.create_dir("runs")
                    return True

            wait_for(answers, 120)
            yield
        finally:
            process.kill()
            process.wait()


@pytest.fixture(autouse=True)
def own_cache(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 2.5)
    monkeypatch.setattr(mirrored, "BEAT_SECONDS", 0.2)


def killed_run(uri, monkeypatch):
    """Leave what a kill does: the local copy, a lease, and no last upload. Returns the steps taken and stored."""
    with monkeypatch.context() as patch:
        patch.setattr(mirrored.MirroredFolder, "__exit__", lambda self, *_: self._release())
        patch.setattr(bucket.Lease, "release", lambda _: None)
        counts = train_until_killed(uri, 105)
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 0.01)
    return counts


def objects(uri, part=""):
    store = Bucket(uri)
    return {name: store.read(name) for name in sorted(store.sizes()) if part in name}


def test_a_run_lives_in_its_bucket_alone(tmp_path):
    uri = "s3://runs/première série"
    Bucket(uri).write("notes.txt", b"mine")
    assert train(uri, "replay.shards=2 checkpoint.keep=1 checkpoint.every_seconds=0.3") == 0
    assert not list(tmp_path.glob("cache/distreplay/*"))
    with pytest.raises(InputError, match="holds another run"):
        train(uri)
    assert launch.resume(uri, ["run.env_steps=400"]) == 0
    names = Bucket(uri).sizes()
    assert sum(bool(re.fullmatch(r"checkpoints/\d+/manifest.json", name)) for name in names) == 1
    assert Bucket(uri).read("notes.txt") == b"mine"
    assert run_cli("fetch", uri, "--out", tmp_path / "here").returncode == 0
    assert summary(tmp_path / "here")["replay_size"] == 400 and events(tmp_path / "here").Scalars("eval/return")
    assert distreplay.load_policy(uri, "last").env_steps == distreplay.load_policy(tmp_path / "here", "last").env_steps


def test_an_upload_that_is_cut_short_leaves_the_checkpoint_before(tmp_path, monkeypatch, capsys):
    uri, write = "s3://runs/cut", Bucket.write
    train(uri)

    def failing(self, name, data):
        if name.endswith("learner.safetensors"):
            raise OSError("the network is down")
        write(self, name, data)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="did not reach s3://runs/cut, and are in"):
        patch.setattr(Bucket, "write", failing)
        launch.resume(uri, ["run.env_steps=400", "checkpoint.keep=1"])
    (kept,) = tmp_path.glob("cache/distreplay/*")
    assert (
        distreplay.load_policy(kept, "last").env_steps == 400 and distreplay.load_policy(uri, "last").env_steps == 300
    )
    assert launch.resume(uri, ["run.env_steps=450"]) == 0
    assert "000001 and the journal, at step 400" in capsys.readouterr().out
    assert json.loads(Bucket(uri).read("summary.json"))["replay_size"] == 450


def test_a_killed_run_resumes_from_the_journal_in_its_bucket(monkeypatch):
    uri = "s3://runs/killed"
    taken, stored = killed_run(uri, monkeypatch)
    assert launch.resume(uri, ["run.env_steps=200"]) == 0
    done = json.loads(Bucket(uri).read("summary.json"))
    assert stored >= 100 and (done["replay_size"], done["lost_steps"]) == (200 - taken + stored, taken - stored)
    assert json.loads(run_cli("inspect", uri).stdout)["replay"]["steps"] == done["replay_size"]


def test_a_buffers_journal_waits_for_its_bucket_and_mends_what_is_there(ray_session, monkeypatch, caplog):
    store, flushed = Bucket(uri := "s3://runs/own"), threading.Event()

    def unreachable(*_):
        raise OSError("the network is down")

    def segments():
        return {name: store.read(name) for name in sorted(store.sizes()) if name.startswith("chunks/rows-")}

    with buffer(100, ShardedReplay, shards=1, priority=PLAIN, journal=uri) as replay:
        with monkeypatch.context() as patch:
            patch.setattr(Bucket, "write", unreachable)
            replay.add(episode(5), [1, 2, 3, 4, 5])
            threading.Thread(target=lambda: (replay.flush(), flushed.set())).start()
            wait_for(lambda: "cannot write shard 0: the network is down" in caplog.text, 30)
            assert not flushed.wait(0.3) and not segments()
        assert flushed.wait(30)
        ((name, data),) = segments().items()

        store.write(name, data[::-1])
        replay.save()
        assert f"{uri}/{name} is damaged, and is uploaded again" in caplog.text and segments() == {name: data}
        assert list(objects(uri, "aside/").values()) == [data[::-1]]
        held = content(replay)
    with buffer(100, ShardedReplay, shards=2, priority=PLAIN, journal=uri) as replay:
        assert content(replay) == held


def test_a_live_run_keeps_others_out_and_a_dead_one_does_not(tmp_path, monkeypatch):
    uri = "s3://runs/leased"
    with mirrored.run_folder(uri):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
        with pytest.raises(InputError, match="is in use by process"), mirrored.run_folder(uri):
            pass
    (dead := bucket.Lease(Bucket(uri))).take()
    with mirrored.run_folder(uri):
        pass
    with pytest.raises(RunError, match="taken over"):
        dead.renew()


def test_neither_a_delete_nor_a_checkpoints_upload_holds_up_the_journal(ray_session, monkeypatch):
    uri = "s3://runs/held"
    held = set()
    let_go = threading.Event()

    def hold(method, part):
        real = getattr(Bucket, method)

        def held_up(self, name, *data):
            if part in name:
                held.add(method)
                assert let_go.wait(30)
            real(self, name, *data)

        monkeypatch.setattr(Bucket, method, held_up)

    with buffer(20, ShardedReplay, shards=1, journal=uri) as replay:
        hold("remove", "rows-")
        hold("write", "replay.json")
        saving = threading.Thread(target=replay._journal.save, args=[replay._description()])  # as a run does
        saving.start()
        wait_for(lambda: held, 30)
        for first in range(0, 100, 10):  # each evicts one before
            replay.add(episode(9, first))
            replay.flush()
        assert held == {"remove", "write"} and saving.is_alive()
        assert len(objects(uri, "rows-")) == 10
        let_go.set()
        saving.join()
        stored = content(replay)
    assert len(objects(uri, "rows-")) == 2
    with buffer(20, ShardedReplay, shards=1, journal=uri) as replay:
        assert content(replay) == stored


def test_a_small_write_is_one_request():
    Bucket("s3://runs/small").write("file", b"steps")
    with fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"]).open_input_file("runs/small/file") as file:
        # A multipart upload's tag is not the MD5 of its content.
        assert file.metadata()["ETag"].strip(b'"').decode() == hashlib.md5(b"steps").hexdigest()


def test_a_file_uri_syncs_each_file_and_its_folders(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda handle: synced.add(os.fstat(handle).st_ino))
    assert train(f"file://{tmp_path}/bucket/run", "run.env_steps=60") == 0
    written = [tmp_path, tmp_path / "bucket", *(tmp_path / "bucket").rglob("*")]
    assert any(path.name == "manifest.json" for path in written)
    assert [path for path in written if path.stat().st_ino not in synced] == []


def test_what_a_logger_leaves_in_the_local_copy_is_kept_and_named(tmp_path, caplog):
    with mirrored.run_folder("s3://runs/offline") as folder:
        (folder.path / "wandb/offline-run").mkdir(parents=True)
        (folder.path / "wandb/offline-run/run.wandb").write_text("curves")
    (kept,) = tmp_path.glob("cache/distreplay/*")
    assert (kept / "wandb/offline-run/run.wandb").read_text() == "curves"
    assert f"wandb, which is kept in {kept}" in caplog.text


@pytest.mark.slow
def test_an_offline_wandb_run_in_a_bucket_keeps_its_data(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_DIR", raising=False)
    assert train("s3://runs/wandb", "run.loggers=[wandb]") == 0
    (data,) = tmp_path.glob("cache/distreplay/*/wandb/offline-run-*/*.wandb")
    assert b"eval/return" in data.read_bytes()


def test_a_killed_runs_copy_makes_good_what_its_bucket_has_lost(monkeypatch, caplog):
    uri = "s3://runs/lossy"
    taken, stored = killed_run(uri, monkeypatch)
    store = Bucket(uri)
    for name in objects(uri, "rows-"):
        store.remove(name)
    for name in objects(uri, "learner."):
        store.write(name, b"torn")
    assert launch.resume(uri, ["run.env_steps=200"]) == 0
    assert json.loads(store.read("summary.json"))["lost_steps"] == taken - stored
    assert set(objects(uri, "aside/learner.").values()) == {b"torn"}
    assert "learner.safetensors is damaged. It is set aside" in caplog.text


def test_a_killed_runs_copy_is_kept_apart_from_a_new_run_at_its_uri(tmp_path, monkeypatch, caplog):
    uri = "s3://runs/reused"
    killed_run(uri, monkeypatch)
    segments = objects(uri, "rows-")
    Bucket("s3://runs").remove_folder("reused")
    assert train(uri, "run.env_steps=60") == 0
    (kept,) = tmp_path.glob("cache/distreplay/*")
    assert {name: (kept / name).read_bytes() for name in segments} == segments
    assert f"They are kept in {kept}" in caplog.text
    assert not segments.keys() & objects(uri).keys() and Bucket(uri).read("id") != (kept / "id").read_bytes()


def test_what_each_start_sets_aside_is_added_to_the_bucket():
    uri = "s3://runs/doubts"
    for text in "first", "second":
        with mirrored.run_folder(uri) as folder:
            assert not folder.aside.exists()
            folder.aside.mkdir()
            (folder.aside / "eval.csv").write_text(text)
    assert objects(uri) == {"aside/eval.csv": b"first", "aside/eval.2.csv": b"second"}


def test_a_download_that_fails_midway_is_not_damage(monkeypatch):
    uri = "s3://runs/flaky"
    train(uri, "run.env_steps=60 checkpoint.keep=1")
    before = objects(uri)
    copy = shutil.copyfileobj
    failures = []

    def cut_short(source, target, *size):
        if "rows-" in target.name and failures:
            failures.pop()
            target.write(source.read(100))
        else:
            copy(source, target, *size)

    monkeypatch.setattr(bucket.shutil, "copyfileobj", cut_short)
    monkeypatch.setattr("distreplay.core.files.RETRY_SECONDS", (0, 0))
    failures[:] = range(3)
    with pytest.raises(InputError, match=r"The download of checkpoints/chunks/rows-\S+ ended after 100 of"):
        launch.resume(uri, ["run.env_steps=80"])
    assert objects(uri) == before
    failures[:] = range(2)
    with mirrored.readable(uri, steps=True) as folder:
        assert sum(map(len, read_dataset(folder.path))) == 60


def test_a_run_whose_objects_were_removed_leaves_the_next_one_alone(tmp_path, caplog):
    uri = "s3://runs/replaced"
    new_run = {}

    def replace_the_run(event):
        if event["event"] == "eval" and not new_run:
            while objects(uri) or "This run saves in" not in caplog.text:  # a write may be under way
                Bucket("s3://runs").remove_folder("replaced")
            with mirrored.run_folder(uri) as folder:  # on the same machine, so with the same local copy
                folder.config.write_text("the new run's")
            new_run.update(objects(uri))

    assert train(uri, "checkpoint.every_seconds=0.1", callbacks=[replace_the_run]) == 0
    assert new_run["config.yaml"] == b"the new run's" and objects(uri) == new_run
    (kept,) = tmp_path.glob("cache/distreplay/*")
    assert f"This run saves in {kept}" in caplog.text
    assert launch.resume(kept, ["run.env_steps=320"]) == 0
    assert summary(kept)["replay_size"] == 320


def test_a_run_that_was_resumed_elsewhere_stops_and_keeps_its_files(tmp_path):
    uri = "s3://runs/twice"
    with pytest.raises(RunError, match="taken over by process"), mirrored.run_folder(uri) as folder:
        folder.begin("0123456789abcdef")
        folder.upload()
        folder._beats.stop()
        bucket.Lease(Bucket(uri))._write()
        folder.summary.write_text("mine")
        folder.upload()
    assert [path.read_text() for path in tmp_path.glob("cache/distreplay/*/summary.json")] == ["mine"]
    assert not objects(uri, "summary")


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("s3://key:hunter2@runs/a", "takes no credentials"),
        ("nothing://key:a/hunter2@runs/a", "takes no credentials"),
        ("nothing://runs/a?secret=hunter2", "takes no credentials"),
        ("nothing://runs:8020/me@home", "Cannot open nothing://runs:8020/me@home"),
    ],
)
def test_bad_uris_are_refused(uri, message):
    with pytest.raises(InputError, match=message) as refusal:
        train(uri)
    assert "hunter2" not in str(refusal.value)
