"""What a run asks of a cluster, and the files that describe clusters."""

import os
import re
import signal
import socket
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from packaging.version import Version

from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.runtime import launch
from distreplay.runtime.jobs import slurm
from distreplay.runtime.jobs.dashboard import Jobs
from distreplay.runtime.ray.joining import join
from distreplay.runtime.ray.local_cluster import object_store_size
from distreplay.runtime.ray.node_health import NodeHealth
from distreplay.runtime.ray.placement import AUTOSCALING, MARKET, Node, compare, demands, require_gpus
from tests.support.runs import wait_for

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
STEADY, SPOT = Node({"CPU": 4, "memory": 8e9}), Node({"CPU": 64, "memory": 1e11}, {MARKET: "spot"})


def needs(overrides):
    return launch.check(load_config("pendulum_sac", ["runtime.address=auto", *overrides.split()]).resolved())


@pytest.mark.parametrize(
    ("overrides", "nodes", "message"),
    [
        ("workers.count=60", [STEADY, SPOT], None),
        ("workers.count=66", [STEADY, SPOT], "needs 69 CPUs, but the cluster at here has 68"),
        ("workers.count=66 runtime.resources.worker.cpus=0.5", [STEADY, SPOT], None),
        ("replay.shards=4", [STEADY, SPOT], "4 × shard with .*!spot, but .* room for 3"),
        ("replay.shards=4 runtime.resources.shard.labels={}", [STEADY, SPOT], None),
        ("replay.capacity=1e9", [STEADY, SPOT], "1 × shard with 1 CPU, .. GB of memory"),
        ("learner.device=cuda", [STEADY, SPOT], "needs 1 GPU"),
        ("learner.device=cuda learner.count=2", [STEADY, Node({"CPU": 2, "GPU": 2})], None),
        ("runtime.resources.worker.custom.simulator=1", [STEADY], "worker with 1 CPU, 1 simulator"),
        ("runtime.resources.evaluator.labels.zone=in(a,b)", [STEADY, Node({"CPU": 1}, {"zone": "b"})], None),
    ],
)
def test_a_run_is_compared_with_its_cluster(overrides, nodes, message):
    if message is None:
        assert compare(needs(overrides), nodes, "here") is None
        return
    with pytest.raises(InputError, match=message):
        compare(needs(overrides), nodes, "here")
    assert compare(needs(overrides), [*nodes, Node({}, {AUTOSCALING: "true"})], "here")


def test_a_gpu_that_is_asked_for_is_waited_for():
    assert demands(needs("learner.device=cuda"), [STEADY])["learner"].options()["num_gpus"] == 1
    assert demands(needs(""), [STEADY])["learner"].options()["num_gpus"] == 0
    with pytest.raises(InputError, match="needs 2 GPUs, but this machine has 1"):
        require_gpus(needs("learner.device=cuda learner.count=2"), [Node({"GPU": 1})])


@pytest.mark.parametrize(
    ("overrides", "gpus"), [("", 0), ("learner.device=cuda:1", 1), ("learner.device=cuda learner.count=3", 3)]
)
def test_the_fewest_gpus_follow_from_the_learners(overrides, gpus):
    assert needs(overrides).gpus == gpus


def test_every_evaluator_is_counted():
    assert needs("eval.workers=3").cpus == needs("").cpus + 2


def test_a_node_is_lost_while_it_cannot_be_reached():
    with socket.socket() as raylet:
        raylet.bind(("127.0.0.1", 0))
        row = {
            "NodeID": "a",
            "Alive": True,
            "NodeManagerAddress": "127.0.0.1",
            "NodeManagerPort": raylet.getsockname()[1],
        }
        nodes = NodeHealth(lambda: [row])
        assert nodes.lost({"a", "dead"}) == {"a", "dead"} and nodes.away == {"a"}
        raylet.listen()
        wait_for(lambda: nodes.look_again() or not nodes.away)
        assert not nodes.lost({"a"})


def test_an_address_that_does_not_answer_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=f"does not answer at http://127.0.0.1:{closed.getsockname()[1]}"):
            Jobs(f"127.0.0.1:{closed.getsockname()[1]}")


def test_a_job_names_another_python():
    entry = subprocess.run(
        [sys.executable, ROOT / "distreplay/runtime/jobs/job_entry.py", "3.4", "train"], capture_output=True
    )
    assert entry.returncode == 2 and b"has Python 3.4" in entry.stderr


def test_an_address_that_cannot_be_joined_points_to_submit():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for scheme in ("", "http://", "ray://"):
            with pytest.raises(InputError, match="distreplay submit CONFIG --address"):
                join(f"{scheme}127.0.0.1:{closed.getsockname()[1]}")


def test_the_object_store_keeps_to_rays_limit_on_macos(monkeypatch):
    from ray._private.ray_constants import MAC_DEGRADED_PERF_MMAP_SIZE_LIMIT as limit

    monkeypatch.setattr(sys, "platform", "linux")
    few = object_store_size(2)
    assert object_store_size(200) > limit
    monkeypatch.setattr(sys, "platform", "darwin")
    assert (object_store_size(2), object_store_size(200)) == (few, limit)


def test_the_templates_name_the_tested_ray_and_extras_that_exist():
    (tested,) = re.findall(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    text = (ROOT / "cluster.yaml").read_text() + (ROOT / "launch/cluster/rayjob.yaml").read_text()
    assert re.findall(r'(?:rayproject/ray:|rayVersion: ")([\d.]+)', text) == [tested] * 3
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any("boto3" in line for name in re.search(r'"\.\[(.*)\]"', text)[1].split(",") for line in extras[name])


@pytest.mark.skipif(Version(version("ray")) < Version("2.61"), reason="the aws extra needs a later Ray")
def test_cluster_yaml_fits_rays_schema():
    from ray.autoscaler._private.util import validate_config

    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(config)
    assert sum(kind.get("max_workers", 0) for kind in config["available_node_types"].values()) <= config["max_workers"]
    for kind in config["available_node_types"].values():
        assert ("InstanceMarketOptions" in kind["node_config"]) == (kind["labels"].get(MARKET) == "spot")
        assert kind["node_config"]["ImageId"]  # the driver of Ray's default image is too old for torch


def test_the_rayjobs_pods_fit_kubernetes_schema_and_its_command_is_valid():
    import kubernetes_validate

    spec = yaml.safe_load((ROOT / "launch/cluster/rayjob.yaml").read_text())["spec"]
    groups = [spec["rayClusterSpec"]["headGroupSpec"], *spec["rayClusterSpec"]["workerGroupSpecs"]]
    for template in (spec["submitterPodTemplate"], *(group["template"] for group in groups)):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **template}
        kubernetes_validate.validate(pod, "1.35", strict=True)
    words = spec["entrypoint"].split()
    assert load_config(words[2], words[4:]).learner.device == "cuda"


def test_the_rayjob_gives_its_labels_and_token_where_kuberay_takes_them():
    """KubeRay's operator has these rules, beyond its schema."""
    cluster = yaml.safe_load((ROOT / "launch/cluster/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    assert not any("labels" in group["rayStartParams"] for group in groups)
    assert [group.get("labels") for group in groups] == [{AUTOSCALING: "true"}, None, None, {MARKET: "spot"}]
    assert cluster["authOptions"]["mode"] == "token"


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to KubeRay's ray.io_rayjobs.yaml")
def test_the_rayjob_fits_kuberays_schema():
    import jsonschema

    def closed(schema):
        """Kubernetes takes no field that a schema does not list."""
        if not isinstance(schema, dict):
            return schema
        inner = {key: closed(value) for key, value in schema.items()}
        return {"additionalProperties": False, **inner} if "properties" in schema else inner

    versions = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    (schema,) = (version["schema"]["openAPIV3Schema"] for version in versions if version["name"] == "v1")
    jsonschema.validate(yaml.safe_load((ROOT / "launch/cluster/rayjob.yaml").read_text()), closed(schema))


@pytest.mark.parametrize(("linter", "file"), [("hadolint", "Dockerfile"), ("shellcheck", "slurm.sbatch")])
def test_linters_pass(linter, file):
    result = subprocess.run([BIN / linter, ROOT / "launch/cluster" / file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def sbatch(folder, run, sent=None, **variables):
    """Run slurm.sbatch, and return its status and calls. The commands that it calls are stand-ins that note those."""
    note = f'#!/bin/sh\necho "${{0##*/}} $*" >> {folder}/calls\n'
    others = f'until [ "$(grep -c -e ^srun -e ^python {folder}/calls)" = 2 ]; do sleep 0.05; done\n'
    for name, more in {"scontrol": "", "srun": "", "ray": "", "python": "", "distreplay": others + run}.items():
        (folder / name).write_text(note + more)
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "first", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "4"}
    line = ["bash", ROOT / "launch/cluster/slurm.sbatch", "my config.yaml", "run.dir=a"]
    with subprocess.Popen(line, env={**job, **variables, "PATH": f"{folder}:/usr/bin:/bin"}) as script:
        if sent:
            wait_for((folder / "began").exists)
            script.send_signal(sent)
    return script.returncode, (folder / "calls").read_text()


@pytest.mark.parametrize("sent", [signal.SIGUSR1, signal.SIGTERM])
def test_the_slurm_script_has_the_run_save_and_requeues_unless_it_is_cancelled(sent, tmp_path):
    run = f"trap 'sleep 0.3; exit 75' USR1; touch {tmp_path}/began; while :; do sleep 0.1; done"
    status, calls = sbatch(tmp_path, run, sent)
    assert status == 75 and ("scontrol requeue 7\n" in calls) == (sent == signal.SIGUSR1)
    assert "distreplay train --resume my config.yaml run.dir=a runtime.address=first:20007" in calls


@pytest.mark.parametrize(
    ("ending", "before", "requeued"), [(75, 0, True), (75, 100, False), (0, 0, False), (1, 0, False)]
)
def test_a_run_that_stops_itself_early_is_requeued_but_not_for_ever(ending, before, requeued, tmp_path):
    status, calls = sbatch(tmp_path, f"exit {ending}", SLURM_RESTART_COUNT=str(before))
    assert (status, "scontrol requeue 7\n" in calls) == (ending, requeued)
    assert (ROOT / "launch/cluster/slurm.sbatch").read_text().endswith(slurm.WAIT_AND_REQUEUE)  # so an array is too


@pytest.mark.parametrize(
    ("variables", "memory"),
    [
        ({}, []),
        ({"SLURM_MEM_PER_NODE": "0"}, []),
        ({"SLURM_MEM_PER_NODE": "1000"}, ["700000000"]),
        ({"SLURM_MEM_PER_CPU": "500"}, ["1400000000"]),
    ],
)
def test_ray_gets_the_jobs_memory_and_cpus_on_every_node(variables, memory, tmp_path):
    calls = sbatch(tmp_path, "", **variables)[1]
    assert re.findall(r"--memory=(\d+)", calls) == memory * 2 and calls.count("--num-cpus=4") == 2
    assert re.search(r"^srun .*--cpus-per-task=4 .*ray start", calls, re.MULTILINE)
