"""Run launch/cluster/slurm.sbatch and a sweep's array on a real SLURM. Needs root, and Debian's slurm-wlm and munge.

    python -m benchmarks.slurm cancel requeue time-limit two-nodes array

SLURM runs on one host with a network, processes and files of its own, from which nothing else can be reached. Its two
nodes are two slurmd on that host. A scenario fails with an assertion, and the job's log.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import tempfile
from pathlib import Path

from tests.support.cluster import wait_for
from tests.support.network import Network

SCRIPT = Path(__file__).parents[1] / "launch/cluster/slurm.sbatch"
# No checkpoint is due by the clock, so one that holds any steps was saved at a stop.
RUN = "pendulum_sac agent.hidden=[8] learner.batch_size=8 replay.min_size=100 workers.count=1 eval.every_steps=500"
RUN += " eval.episodes=1 run.stop_at=null run.env_steps=1e7 checkpoint.every_seconds=1e6 runtime.node_seconds=3"
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket=/mnt/munge.socket
SlurmUser=root
StateSaveLocation=/mnt/state
SlurmctldPidFile=/mnt/slurmctld.pid
SlurmdPidFile=/mnt/%n.pid
SlurmdSpoolDir=/mnt/spool-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
MailProg=/bin/true
KillWait=60
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=16 RealMemory=16000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=16 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, host):
        self.host, self.folder = host, host.folder
        (self.folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname()))
        with (self.folder / "hosts").open("a") as hosts:
            hosts.write("127.0.0.1 one two\n")
        (self.folder / "munge.key").write_bytes(os.urandom(64))
        files = [f"--{name}-file=/mnt/munge.{name}" for name in ("key", "pid", "seed")]
        host.start("munged", "--foreground", "--force", "--socket=/mnt/munge.socket", *files, log="munged.log")
        wait_for((self.folder / "munge.socket").exists, 30)
        host.start("slurmctld", "-D", log="slurmctld.log")
        for node in ("one", "two"):
            host.start("slurmd", "-D", "-N", node, log=f"slurmd-{node}.log")
        wait_for(lambda: host.run("sinfo", "--noheader", "--format=%D %T")[1].split() == ["2", "idle"], 60)

    def run(self, *words):
        status, output = self.host.run(*words)
        assert status == 0, output
        return output

    def submit(self, name, options, *overrides):
        line = "--parsable", f"--output={name}.log", "--cpus-per-task=4", *options.split(), SCRIPT, *RUN.split()
        return self.run("sbatch", *line, f"run.dir={name}", *overrides).split()[-1]

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", job))[1]

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def wait_for_training(self, job, log, past=0):
        """Wait until the job's log has an evaluation after step `past`."""

        def trains():
            assert self.field(job, "JobState") in ("PENDING", "RUNNING"), self.read(log)
            steps = re.findall(r"eval at step ([\d,]+)", self.read(log))
            return any(int(step.replace(",", "")) > past for step in steps)

        wait_for(trains)

    def wait_for_stop(self, job, run):
        """Wait until the job has left its nodes. Return its state, and the steps that the run has saved."""
        wait_for(lambda: self.field(job, "JobState") not in ("RUNNING", "COMPLETING"))
        wait_for(lambda: not re.search("raylet|gcs_server|ray::", self.run("ps", "-eo", "args")), 30)
        summary = json.loads(self.read(f"{run}/summary.json"))
        saved = json.loads(self.run("distreplay", "inspect", run))["env_steps"]
        assert summary["status"] == "stopped" and saved == summary["env_steps"] > 0, summary
        return self.field(job, "JobState"), saved

    def comes_back(self, job, run, log):
        """Check that a job is requeued, resumes where it saved, and stays away once it is told to stop."""
        state, saved = self.wait_for_stop(job, run)
        assert state == "PENDING" and self.field(job, "Restarts") == "1", self.read(log)
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now")  # SLURM would hold it for two minutes
        self.wait_for_training(job, log, past=saved)
        assert f"at step {saved:,}." in self.read(log)
        self.run("scancel", "--batch", "--signal=TERM", job)
        state, later = self.wait_for_stop(job, run)
        assert (state, self.field(job, "ExitCode")) == ("FAILED", "75:0") and later > saved
        return f"saved at step {saved:,}, was requeued, resumed there, and was stopped at {later:,}"


def cancel(slurm):
    """A plain scancel of a job on one node, and a second job that resumes the run and finishes it."""
    slurm.wait_for_training(job := slurm.submit("cancel", "--nodes=1 --mem=0"), "cancel.log")
    slurm.run("scancel", job)
    state, saved = slurm.wait_for_stop(job, "cancel")
    assert state == "CANCELLED"
    job = slurm.submit("cancel", "--nodes=1 --mem-per-cpu=2G", f"run.env_steps={saved + 500}")
    wait_for(lambda: slurm.field(job, "JobState") in ("COMPLETED", "FAILED"))
    assert slurm.field(job, "JobState") == "COMPLETED" and f"at step {saved:,}." in slurm.read("cancel.log")
    return f"saved at step {saved:,}; a second job resumed there and finished"


def requeue(slurm):
    """A run that stops itself after run.max_seconds."""
    slurm.wait_for_training(job := slurm.submit("requeue", "--nodes=1 --mem=8G", "run.max_seconds=90"), "requeue.log")
    return slurm.comes_back(job, "requeue", "requeue.log")


def time_limit(slurm):
    """SLURM's own warning, five minutes ahead of the time limit."""
    slurm.wait_for_training(job := slurm.submit("limit", "--nodes=1 --mem=8G"), "limit.log")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_for(lambda: slurm.field(job, "JobState") != "RUNNING")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    return slurm.comes_back(job, "limit", "limit.log")


def two_nodes(slurm):
    """A job that loses its second node, trains on, and is stopped."""
    slurm.wait_for_training(job := slurm.submit("two", "--nodes=2 --mem=8G", "workers.count=4"), "two.log")
    wait_for(lambda: len({place["node"] for place in json.loads(slurm.read("two/actors.json")).values()}) == 2)
    slurm.run("scontrol", "update", "NodeName=two", "State=DOWN", "Reason=test")
    wait_for(lambda: "eval at step" in slurm.read("two.log").partition("is being restarted")[2])
    assert slurm.field(job, "JobState") == "RUNNING"
    slurm.run("scancel", "--batch", "--signal=TERM", job)
    saved = slurm.wait_for_stop(job, "two")[1]
    slurm.run("scontrol", "update", "NodeName=two", "State=RESUME")
    return f"trained on without its second node, and saved at step {saved:,}"


def array(slurm):
    """The array of `sweep --slurm`, whose task is warned of its time limit."""
    slurm.run("distreplay", "sweep", *RUN.split(), "--seeds=1", "--slurm", "--out=sweep")
    job = slurm.run("sbatch", "--parsable", "sweep/sweep.sbatch").split()[-1] + "_0"
    slurm.wait_for_training(job, "sweep/task-0.log")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    return slurm.comes_back(job, "sweep/seed-0", "sweep/task-0.log")


SCENARIOS = {one.__name__.replace("_", "-"): one for one in (cancel, requeue, time_limit, two_nodes, array)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS)
    parser.add_argument("--keep", type=Path, help="a folder for SLURM's state, the logs and the runs")
    args = parser.parse_args()
    variables = {"SLURM_CONF": "/mnt/slurm.conf", "RAY_enable_worker_prestart": "0"}
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Network((args.keep or Path(scratch)).absolute(), variables)) as network,
    ):
        cluster = Slurm(network.add("slurm"))
        print(cluster.run("sinfo", "--version") + "| scenario | |\n|---|---|")
        for chosen in args.scenarios:
            print(f"| {chosen} | {SCENARIOS[chosen](cluster)} |", flush=True)
