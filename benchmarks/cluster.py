"""Train through `submit` on three real Ray nodes, each in a network namespace with its own files. Needs root.

    python -m benchmarks.cluster plain delay cut kill bucket

The head offers no CPUs, so the actors are on the other two nodes. `bucket` needs SeaweedFS's `weed` on the PATH.
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

from benchmarks.common import machine
from tests.support.cluster import Cluster, laptop_and_network, wait_for

DELAY, CUT_SECONDS = 0.025, 30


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
