"""What a run asks of a cluster, and the files that describe clusters."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from distreplay.config.schema import load_config
from distreplay.errors import InputError
from distreplay.runtime import launch
from distreplay.runtime.jobs import packaging
from distreplay.runtime.jobs.client import Jobs
from distreplay.runtime.ray.node_health import NodeHealth
from distreplay.runtime.ray.placement import AUTOSCALING, MARKET, Node, compare, demands, require_gpus
from tests.runtime.helpers import wait_for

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


def test_secrets_environments_and_runs_stay_behind_and_too_much_is_refused(tmp_path):
    for name in ("env.py", "meshes/arm.stl", ".env", "venv/pyvenv.cfg", "runs/a/.lock", "__pycache__/env.pyc"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "meshes/loop").symlink_to(tmp_path)
    assert packaging.check_size(tmp_path) == [tmp_path / "env.py", tmp_path / "meshes/arm.stl"]
    os.truncate(tmp_path / "meshes/arm.stl", packaging.MAX_BYTES + 1)
    with pytest.raises(InputError, match="too large"):
        packaging.check_size(tmp_path)


def test_cluster_yaml_fits_rays_schema():
    from ray.autoscaler._private.util import validate_config

    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(config)
    assert sum(kind.get("max_workers", 0) for kind in config["available_node_types"].values()) <= config["max_workers"]
    for kind in config["available_node_types"].values():
        assert ("InstanceMarketOptions" in kind["node_config"]) == (kind["labels"].get(MARKET) == "spot")


def test_the_rayjobs_pods_fit_kubernetes_schema_and_its_command_is_valid():
    import kubernetes_validate

    spec = yaml.safe_load((ROOT / "launch/cluster/rayjob.yaml").read_text())["spec"]
    groups = [spec["rayClusterSpec"]["headGroupSpec"], *spec["rayClusterSpec"]["workerGroupSpecs"]]
    for template in (spec["submitterPodTemplate"], *(group["template"] for group in groups)):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **template}
        kubernetes_validate.validate(pod, "1.35", strict=True)
    words = spec["entrypoint"].split()
    assert load_config(words[2], words[4:]).learner.device == "cuda"


@pytest.mark.parametrize(("linter", "file"), [("hadolint", "Dockerfile"), ("shellcheck", "slurm.sbatch")])
def test_linters_pass(linter, file):
    result = subprocess.run([BIN / linter, ROOT / "launch/cluster" / file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("sent", [signal.SIGUSR1, signal.SIGTERM])
def test_the_slurm_script_has_the_run_save_and_requeues_unless_it_is_cancelled(sent, tmp_path):
    """The commands that it calls are stand-ins, which note their arguments."""
    note = f'#!/bin/sh\necho "${{0##*/}} $*" >> {tmp_path}/calls\n'
    run = f"trap 'sleep 0.3; exit 75' USR1; touch {tmp_path}/began; while :; do sleep 0.1; done"
    for name, more in (("scontrol", "echo first"), ("srun", ""), ("ray", ""), ("distreplay", run)):
        (tmp_path / name).write_text(note + more)
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "4"}
    line = ["bash", ROOT / "launch/cluster/slurm.sbatch", "my config.yaml", "run.dir=a"]
    with subprocess.Popen(line, env={**job, "PATH": f"{tmp_path}:/usr/bin:/bin"}) as script:
        wait_for((tmp_path / "began").exists)
        script.send_signal(sent)
    calls = (tmp_path / "calls").read_text()
    assert script.returncode == 75 and ("scontrol requeue 7\n" in calls) == (sent == signal.SIGUSR1)
    assert "distreplay train --resume my config.yaml run.dir=a runtime.address=first:20007" in calls
