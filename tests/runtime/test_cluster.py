"""Three real Ray nodes in network namespaces, each with its own files, driven from a fourth host as a user would."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, laptop_and_network
from tests.support.network import why_unavailable
from tests.support.runs import SMALL, events, summary, wait_for

pytestmark = pytest.mark.skipif(bool(why := why_unavailable()), reason=str(why))


def test_a_submitted_run_takes_in_nodes_outlives_one_and_is_stopped_and_fetched(tmp_path):
    with laptop_and_network(tmp_path) as (laptop, network):
        cluster = Cluster(network)
        (steady,) = cluster.add(("steady", "--num-cpus=3"))
        shutil.copytree(Path(__file__).parents[2] / "examples/goal_env", laptop.folder / "my project")
        at = "--address", cluster.address
        options = *SMALL.split(), "run.env_steps=1e7", "workers.count=1", "replay.shards=1", "run.max_restarts=0"
        line = "my project/config.yaml", *at, *options, "runtime.node_seconds=3", "run.dir=walk; touch $HOME"

        checking = laptop.start("distreplay", "check", *line)
        outside = laptop.start("distreplay", "check", "pendulum_sac", f"runtime.address={cluster.head.ip}:6379")
        wrong_tokens = [
            laptop.start("distreplay", *words, RAY_AUTH_TOKEN="wrong")
            for words in (("status", *at), ("check", "pendulum_sac", f"runtime.address={cluster.head.ip}:6379"))
        ]
        status, output = laptop.run("distreplay", "submit", *line, "runtime.wait_for_nodes=true", "--no-follow")
        job = re.search(r"Submitted (\S+)\. ", output)[1]
        watching = laptop.start("distreplay", "status", job, *at, "--follow", log="log")
        output = checking.communicate()[0]
        assert checking.returncode == 2 and "needs 4 CPUs" in output and "has 3" in output
        output = outside.communicate()[0]
        assert outside.returncode == 2 and "is not a node" in output and "distreplay submit" in output
        for process in wrong_tokens:
            assert "refused the token" in process.communicate()[0] and process.returncode == 2

        def says(text):
            assert watching.poll() is None, (laptop.folder / "log").read_text()
            return text in (laptop.folder / "log").read_text()

        (spot,) = cluster.add(("spot", "--num-cpus=4", "--labels=ray.io/market-type=spot"))
        wait_for(lambda: says("eval at step"))
        roster = cluster.roster("walk; touch $HOME")
        assert roster["learner"]["ip"] == roster["shard 0"]["ip"] == steady.ip
        assert spot.ip in (roster["worker 0"]["ip"], roster["evaluator"]["ip"])

        network.cut = {spot.ip}
        spot.kill()
        wait_for(lambda: says("cannot be reached"))
        wait_for(lambda: cluster.roster("walk; touch $HOME").get("evaluator", {}).get("ip") == steady.ip)
        status, output = laptop.run("distreplay", "stop", job, *at)
        assert status == 0 and "has stopped" in output and watching.wait() == 75, output
        listing, unknown = laptop.start("distreplay", "status", *at), laptop.start("distreplay", "status", "a/b", *at)
        assert laptop.run("distreplay", "fetch", job, *at, "--out", "results") == (0, "Wrote results.\n")
        done = summary(laptop.folder / "results")
        assert done["status"] == "stopped" and done["restarts"] >= 1 and done["replay_size"] > 50
        assert events(laptop.folder / "results").Scalars("eval/success")
        assert not list(steady.folder.rglob("summary.json"))
        assert listing.communicate()[0].split()[:2] == [job, "stopped"]
        assert "has no job a/b" in unknown.communicate()[0] and unknown.returncode == 2
        original = cluster.head.folder / "distreplay-runs/walk; touch $HOME"
        fetched = list((laptop.folder / "results").rglob("*.safetensors"))
        assert fetched and all(
            path.read_bytes() == (original / path.relative_to(laptop.folder / "results")).read_bytes()
            for path in fetched
        )
        left = {path.name for path in cluster.head.folder.glob("ray/session_2*/logs/distreplay-*")}
        assert left == {f"distreplay-{job}.running", f"distreplay-{job}.stopped"}
