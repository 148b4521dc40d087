"""The command, with real Ray actors and real signals."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from tests.support.runs import ODD, command, gone, newest, scores, settings, started, summary, wait_for
from tests.support.soak import soak

# Loaded by every Python process of a run. It notes, and stops, any attempt to reach past loopback.
WATCHER = """
import os, sys

def watch(event, args):
    host = None
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    local = ("localhost", "::1", "0.0.0.0", "::", os.uname().nodename)
    if host and str(host) not in local and not str(host).startswith("127."):
        with open(os.environ["WATCH_LOG"], "a") as log:
            print(event, host, file=log)
        raise OSError("not loopback")

sys.addaudithook(watch)
open(os.environ["WATCH_LOG"], "a").close()
"""


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 75), (signal.SIGUSR1, 75), (signal.SIGHUP, 75)]
)
@pytest.mark.usefixtures("hears_hangups")
def test_a_signal_to_the_whole_group_saves_and_leaves_nothing_behind(number, status, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    scratch = tmp_path / ("long" * 30)
    scratch.mkdir()
    variables = {"PYTHONPATH": str(tmp_path), "WATCH_LOG": str(tmp_path / "watch.log"), "TMPDIR": str(scratch)}
    variables = os.environ | variables | {"OMP_NUM_THREADS": "16", "RAY_ADDRESS": "127.0.0.1:1"}
    run = tmp_path / "run"
    with started("train", "pendulum_sac", *settings(run, f"{ODD} run.env_steps=1e7"), env=variables) as process:
        wait_for((run / "best.safetensors").exists)
        family = process.children(recursive=True)
        sockets = [c for child in family if child.status() != "zombie" for c in child.net_connections("inet")]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        words = (word for child in family if child.status() != "zombie" for word in child.cmdline())
        folders = {found for word in words for found in re.findall(r"/tmp/distreplay-\w+", word)}
        os.killpg(process.pid, number)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == status and "Traceback" not in output, output
    wait_for(lambda: gone(family), 5)
    assert folders and not any(map(os.path.exists, folders))
    assert not (tmp_path / "watch.log").read_text()
    done = summary(run)
    assert (
        done["restarts"] == 0
        and done["env_steps"] == done["replay_size"] == newest(run).manifest["ledger"]["env_steps"]
    )
    assert {episode.obs[0, 2] for episode in read_dataset(run)} == {1}  # the workers' thread count
    assert launch.resume(run, ["runtime.mode=serial", f"run.env_steps={done['env_steps'] + 50}"]) == 0
    assert summary(run)["replay_size"] == done["env_steps"] + 50


def test_a_scripts_own_env_runs_on_ray_and_long_episodes_keep_the_ratio(tmp_path):
    options = (
        "env.id=Mine-v0 run.env_steps=2000 learner.slack=1 workers.count=2 workers.piece_steps=450 replay.shards=2"
    )
    script = f"""
        import sys, gymnasium, ray
        from gymnasium.envs.classic_control import PendulumEnv
        from distreplay.config.schema import load_config
        from distreplay.runtime.launch import train

        class Mine(PendulumEnv):
            pass

        gymnasium.register("Mine-v0", Mine, max_episode_steps=450)
        status = train(load_config("pendulum_sac", {settings(tmp_path / "run", options + " eval.every_steps=500")}))
        sys.exit(status or "torch" in sys.modules)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, timeout=400)
    done = summary(tmp_path / "run")
    assert (done["env_steps"], done["replay_size"], done["updates"]) == (2000, 2000, 487)
    assert [row["env_steps"] for row in scores(tmp_path / "run")] == ["500", "1000", "1500", "2000"]


def test_an_existing_cluster_is_used_if_it_is_large_enough(tmp_path):
    script = """
        import json, os, sys
        from distreplay.runtime.ray.local_cluster import LocalCluster
        cluster = LocalCluster(4)
        import ray
        secrets = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        print(json.dumps([ray.get_runtime_context().gcs_address, secrets]), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], **pipes) as head:
        address, variables = json.loads(head.stdout.readline())

        def run(overrides):
            line = settings(tmp_path / "run", f"runtime.address={address} {overrides}")
            return command("train", "pendulum_sac", *line, env=os.environ | variables)

        for overrides, message in (("workers.count=3", "needs 6 CPUs"), ("learner.device=cuda", "needs 1 GPU")):
            refused = run(overrides)
            assert refused.returncode == 2 and message in refused.stderr and not (tmp_path / "run").exists()
        assert run("").returncode == 0 and summary(tmp_path / "run")["replay_size"] == 300
    assert run("").returncode == 2


def test_a_short_soak_balances_its_books(tmp_path):
    counts, done = soak(tmp_path, kills=5, seed=1, capacity=20_000, every=2)
    assert counts["steps acknowledged"] > 500 and done["restarts"] >= 1
    assert all(counts[f"kills of the {victim}"] for victim in ("worker", "shard", "learner", "run"))


def test_private_rays_come_and_go_in_one_process(tmp_path):
    script = """
        import os, signal, sys, psutil
        from distreplay import ShardedReplay
        from tests.support.buffers import buffer, episode

        before = dict(os.environ)
        for _ in range(2):
            with buffer(100, ShardedReplay, shards=1) as replay:
                replay.add(episode(3))
                assert len(replay.sample(5)) == 5
            assert not sys.modules["ray"].is_initialized() and not psutil.Process().children()
        assert all(os.environ.get(name) == before.get(name) for name in ("HOME", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"))
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        buffer(100, ShardedReplay, shards=1)  # and one that is never closed
        print(*[child.pid for child in psutil.Process().children(recursive=True)])
    """
    ids = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], timeout=400).split()
    assert len(ids) > 3
    wait_for(lambda: gone(process for process in psutil.process_iter() if b"%d" % process.pid in ids), 10)
