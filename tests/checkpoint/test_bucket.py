"""A run in a bucket, on a real S3 server on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import threading

import pytest
from pyarrow import fs

import distreplay
from benchmarks.cluster import S3
from distreplay import ShardedReplay
from distreplay.checkpoint import bucket, mirrored
from distreplay.checkpoint.bucket import Bucket
from distreplay.errors import InputError, RunError
from distreplay.runtime import launch
from tests.cli import run_cli
from tests.replay.helpers import PLAIN, buffer, content, episode
from tests.runtime.helpers import events, summary, train, wait_for
from tests.runtime.test_journal import train_until_killed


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


def test_a_run_lives_in_its_bucket_alone(tmp_path):
    uri = "s3://runs/première série"
    Bucket(uri).write("notes.txt", b"mine")
    assert train(uri, "replay.shards=2 checkpoint.keep=1 checkpoint.every_seconds=0.3") == 0
    assert not list(tmp_path.glob("cache/distreplay/*"))
    with pytest.raises(InputError, match="holds another run"):
        train(uri)
    assert launch.resume(uri, ["run.env_steps=400"]) == 0
    names = Bucket(uri).sizes()
    assert sum(name.endswith("manifest.json") for name in names) == 1 and Bucket(uri).read("notes.txt") == b"mine"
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
    with monkeypatch.context() as patch:
        patch.setattr(mirrored.MirroredFolder, "__exit__", lambda self, *_: self._release())  # with no last upload
        taken, stored = train_until_killed(uri, 105)
    assert launch.resume(uri, ["run.env_steps=200"]) == 0
    done = json.loads(Bucket(uri).read("summary.json"))
    assert stored >= 100 and (done["replay_size"], done["lost_steps"]) == (200 - taken + stored, taken - stored)
    assert json.loads(run_cli("inspect", uri).stdout)["replay"]["steps"] == done["replay_size"]


def test_a_buffers_journal_waits_for_its_bucket_and_mends_what_is_there(ray_session, monkeypatch, caplog):
    store, flushed = Bucket(uri := "s3://runs/own"), threading.Event()

    def unreachable(*_):
        raise OSError("the network is down")

    def segments():
        return {name: store.read(name) for name in sorted(store.sizes()) if "rows-" in name}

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


@pytest.mark.parametrize(
    ("uri", "message"),
    [("s3://key:hunter2@runs/a", "takes no credentials"), ("nothing://runs/a", "Cannot open nothing://runs/a")],
)
def test_bad_uris_are_refused(uri, message):
    with pytest.raises(InputError, match=message) as refusal:
        train(uri)
    assert "hunter2" not in str(refusal.value)
