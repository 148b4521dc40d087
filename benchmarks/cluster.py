"""Train through `submit` on three real Ray nodes, each in a network namespace with its own files. Needs root.

    python -m benchmarks.cluster plain delay cut kill bucket

The head offers no CPUs, so the actors are on the other two nodes. `bucket` needs SeaweedFS's `weed` on the PATH.
"""

import argparse
import contextlib
import json
import re
import secrets
import tempfile
import time
from pathlib import Path

from benchmarks.common import machine
from benchmarks.network import Network

S3 = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
DELAY, CUT_SECONDS = 0.025, 30


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return found


class Cluster:
    def __init__(self, network, name="a"):
        self._network, self._name = network, name
        self.head = self._start("head", "--head", "--num-cpus=0", "--memory=0", "--dashboard-host=0.0.0.0")
        self.address = f"http://{self.head.ip}:8265"
        self._ready(self.head)

    def add(self, *nodes):
        """Start nodes and wait for them. Each is a tuple of a name and arguments of `ray start`."""
        hosts = [
            self._start(name, f"--address={self.head.ip}:6379", "--memory=4000000000", *more) for name, *more in nodes
        ]
        for host in hosts:
            self._ready(host)
        return hosts

    def roster(self, run):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.head.folder / "distreplay-runs" / run / "actors.json").read_text())
        return {}

    def _start(self, name, *arguments):
        host = self._network.add(f"{self._name}-{name}")
        common = f"--node-ip-address={host.ip}", "--object-store-memory=200000000", "--disable-usage-stats"
        host.start("sh", "-c", '"$@" && touch ready', "sh", "ray", "start", *common, *arguments, log="ray.log")
        return host

    def _ready(self, host):
        wait_for((host.folder / "ready").exists, 180)


@contextlib.contextmanager
def laptop_and_network(folder):
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    variables |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    with contextlib.closing(Network(folder, variables | S3 | {"AWS_ENDPOINT_URL": "http://10.77.0.1:8333"})) as network:
        yield network.add("laptop"), network


def start_s3(host, bucket):
    (host.folder / "s3").mkdir()
    limits = "-master.volumeSizeLimitMB=64", "-volume.max=100", "-master.telemetry=false"
    host.start("weed", "server", "-dir=s3", f"-ip={host.ip}", "-s3", *limits, log="s3.log")
    code = f"""
from pyarrow import fs
s3 = fs.S3FileSystem(endpoint_override="http://{host.ip}:8333", region="us-east-1", allow_bucket_creation=True)
s3.create_dir("{bucket}")
s3.open_output_stream("{bucket}/ready").close()
"""
    wait_for(lambda: host.run("python", "-c", code)[0] == 0, 120)


def scenario(name, folder):
    with laptop_and_network(folder) as (laptop, network):

        def submit(cluster, *more):
            line = "bitflip_her", "--address", cluster.address, f"checkpoint.every_seconds={every}", "run.env_steps=1e5"
            return laptop.start("distreplay", "submit", *line, f"run.dir={run}", *more, log="submit.log")

        def log():
            return (laptop.folder / "submit.log").read_text()

        def three_nodes(letter):
            cluster = Cluster(network, letter)
            return cluster, cluster.add(("one", "--num-cpus=4"), ("two", "--num-cpus=4"))

        run = "s3://runs/bits" if name == "bucket" else "bits"
        every, when = (5, 12_500) if name == "bucket" else (15, 7500)  # so that the bucket holds a trained agent
        if name == "bucket":
            start_s3(laptop, "runs")
        cluster, nodes = three_nodes("a")
        network.delay = DELAY * (name == "delay")
        process, began, note = submit(cluster), time.monotonic(), ""
        wait_for(lambda: f"eval at step {when:,}" in log() or process.poll() is not None)
        if name in ("cut", "kill"):
            roster = cluster.roster(run)
            victim = next(node for node in nodes if node.ip == roster["learner"]["ip"])
            note = "it held " + ", ".join(member for member, place in roster.items() if place["ip"] == victim.ip)
            network.cut = {victim.ip}  # a machine that loses its power sends no last packets either
            if name == "kill":
                victim.kill()
            else:
                time.sleep(CUT_SECONDS)
                network.cut = set()
        if name == "bucket":
            for host in (cluster.head, *nodes):
                host.kill()
            process.wait()
            cluster, nodes = three_nodes("b")
            process = submit(cluster, "--resume")
        assert process.wait() == 0, log()
        seconds = time.monotonic() - began
        job = re.findall(r"Submitted (\S+)\. ", log())[-1]
        status, output = laptop.run("distreplay", "fetch", job, "--address", cluster.address, "--out", "results")
        assert status == 0, output
        summary = json.loads((laptop.folder / "results/summary.json").read_text())
        note = note or "".join(re.findall(r"Resuming from .*", log()))
        cells = (
            name,
            summary["status"],
            summary["eval_at"],
            round(seconds),
            summary["restarts"],
            summary["lost_steps"],
            note,
        )
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="+", choices=["plain", "delay", "cut", "kill", "bucket"])
    parser.add_argument("--keep", type=Path, help="a folder for the hosts' files")
    args = parser.parse_args()
    print(
        machine(), "\n| scenario | status | steps | seconds | restarts | lost steps | |\n|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in args.scenarios:
            scenario(chosen, (args.keep or Path(scratch)).absolute() / chosen)
