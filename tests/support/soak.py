"""Killing a run's processes at random, and then balancing its books."""

import contextlib
import json
import os
import random
import secrets
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support.soak_books import Books

SHARDS, WORKERS = 2, 2
OBJECT_BYTES = 200_000_000  # of each node's object store
VICTIMS = ("worker", "shard", "learner", "run", "shard", "worker", "evaluator", "shard")
SETTINGS = (
    "env.id=tests.support.envs.numbered:Numbered-v0 replay.info=[number] "
    "replay.priority.alpha=0.6 replay.n_step=3 replay.min_size=100 agent.hidden=[16] learner.batch_size=16 "
    "learner.updates_per_step=0.02 run.env_steps=1e9 run.stop_at=null run.max_restarts=1000 eval.every_steps=2000 "
    "eval.episodes=1 eval.confirm_episodes=1"
)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Soak:
    """With `on_learner`, that many learners each host a shard and a worker, and one more worker is on its own."""

    def __init__(self, folder, seed, capacity, every, on_learner=0):
        self.shards = on_learner or SHARDS
        self.beside = [f"worker {index}" for index in range(on_learner)]
        workers = on_learner + 1 if on_learner else WORKERS
        self.size = self.shards + workers + max(on_learner, 1) + 1  # of the roster
        places = f"replay.on_learner=true workers.on_learner=true learner.count={on_learner}"
        layout = f"workers.count={workers} {places if on_learner else f'replay.shards={SHARDS}'}"
        self.run, self.rng, self.log = folder / "run", random.Random(seed), folder / "log.txt"
        (records := folder / "records").mkdir(parents=True)
        self.books, self.scratch = Books(self.run, records, self.shards), tempfile.mkdtemp(prefix="soak", dir="/tmp")
        self.variables = {"SOAK_RECORDS": str(records), "TMPDIR": self.scratch}
        self.train = ["train", "pendulum_sac", "--resume", *SETTINGS.split(), *layout.split(), f"run.dir={self.run}"]
        self.train += [f"run.seed={seed}", f"replay.capacity={capacity}", f"checkpoint.every_seconds={every}"]
        self.counts, self.process, self.cluster = Counter(), None, None
        self.killed_at = 0.0
        self.down_since = None  # when a shard was killed, until every worker's newer steps are acknowledged by all

    def start(self):
        (self.run / "actors.json").unlink(missing_ok=True)
        self.killed_at, self.down_since = time.time(), None
        with self.log.open("a") as log:
            command, variables = [sys.executable, "-m", "distreplay", *self.train], os.environ | self.variables
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)

    def stop(self):
        self.wait_until_calm()
        self.process.terminate()
        assert self.process.wait(120) == 75, self.log.read_text()[-3000:]
        return json.loads((self.run / "summary.json").read_text())

    def wait_for(self, what, condition, pause=0.05):
        deadline = time.monotonic() + 240
        while not (found := condition()):
            assert self.process.poll() is None, f"The run ended by itself:\n{self.log.read_text()[-3000:]}"
            assert time.monotonic() < deadline, f"No {what} in 240 s:\n{self.log.read_text()[-3000:]}"
            time.sleep(pause)
        return found

    def actors(self):
        """The place of each, once none is missing."""
        self.books.update()
        with contextlib.suppress(OSError, psutil.Error):
            roster = json.loads((self.run / "actors.json").read_text())
            self.books.workers |= {place["pid"] for name, place in roster.items() if name.startswith("worker")}
            alive = (psutil.Process(place["pid"]).status() != psutil.STATUS_ZOMBIE for place in roster.values())
            if len(roster) == self.size and all(alive):
                return roster
        return None

    def wait_until_calm(self):
        """Wait until every shard has acknowledged steps that every worker took after the last kill.

        A worker beside a learner gets no acknowledgements. Its newer steps must be in a checkpoint.
        """

        def calm():
            pids = {name: place["pid"] for name, place in (self.actors() or {}).items() if name.startswith("worker")}
            apart = [pid for name, pid in pids.items() if name not in self.beside]
            times = [self.books.confirmed.get((pid, shard), 0) for pid in apart for shard in range(self.shards)]
            times += [self.books.newest_saved(pid) for name, pid in pids.items() if name in self.beside]
            return times and min(times) > self.killed_at

        self.wait_for("new acknowledgements", calm)
        self.down_since = None

    def strike(self, victim, first):
        if first or victim in ("run", "node") or self.rng.random() < 0.7:
            self.wait_until_calm()  # the other kills come while the last victim is still being replaced
            time.sleep(self.rng.uniform(0, 1.5))
        roster = self.wait_for("full set of actors", self.actors)
        fallen = self.choose(victim, roster)
        family = [self.process, *self.process.children(recursive=True)]
        if victim in ("run", "shard") and not self.down_since and self.rng.random() < 0.4:
            earlier = self.partial_files()
            self.wait_for("write", lambda: self.partial_files() - earlier, pause=0.0002)
            self.counts["kills as a segment was being written"] += 1
        if victim == "run":
            kill(family)
        elif victim == "node":
            self.kill_node(roster[fallen[0]]["node"])
        else:
            kill(self.processes([roster[fallen[0]]["pid"]]))
        self.killed_at = time.time()
        self.counts[f"kills of the {victim}"] += 1
        for name in fallen:
            if name.startswith("worker"):
                self.books.deaths.setdefault(roster[name]["pid"], (self.killed_at, victim, self.down_since))
        if any(name.startswith("shard") for name in fallen):
            self.down_since = self.down_since or self.killed_at
        if victim == "run":
            self.process.wait()
            self.start()
        else:
            dead = {roster[name]["pid"] for name in fallen}
            self.wait_for("notice of the loss", lambda: not dead & {place["pid"] for place in self.roster().values()})

    def roster(self):
        return json.loads((self.run / "actors.json").read_text())

    def choose(self, victim, roster):
        """The names of the actors that are to die. A node is one that holds a shard."""
        if victim == "run":
            return list(roster)
        name = self.rng.choice([name for name in roster if name.startswith("shard" if victim == "node" else victim)])
        fallen = [name, *(other for other in roster if victim == "node" and same_node(roster, name, other))]
        learners = {place["pid"] for other, place in roster.items() if other.startswith("learner")}
        if any(roster[other]["pid"] in learners for other in fallen):
            fallen += [other for other in roster if roster[other]["pid"] in learners]
        return list(dict.fromkeys(fallen))

    def partial_files(self):
        return {name for name in os.listdir(self.run / "checkpoints/chunks") if name.endswith(".part")}

    def processes(self, pids):
        return [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]

    def move_to_cluster(self):
        """Go on with two nodes for the actors, and a head for the driver. All of them listen on loopback only."""
        self.stop()
        Path(self.scratch, "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks which cloud it is in
        os.environ.update(
            self.variables, HOME=self.scratch, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)
        )
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        from ray.cluster_utils import Cluster

        self.cluster = Cluster()
        self.cluster.add_node(num_cpus=0, memory=0, object_store_memory=OBJECT_BYTES, include_dashboard=False)
        for _ in range(2):
            self.add_node()
        self.train += [f"runtime.address={self.cluster.address}", "runtime.node_seconds=3"]
        self.start()

    def add_node(self):
        """Each node has a folder of its own, or they would unpack the run's code over each other."""
        folder = tempfile.mkdtemp(prefix="", dir=self.scratch)
        self.cluster.add_node(num_cpus=4, object_store_memory=OBJECT_BYTES, temp_dir=folder)

    def kill_node(self, node_id):
        (node,) = (node for node in self.cluster.worker_nodes if node.node_id == node_id)
        daemons = self.processes(info.process.pid for infos in node.all_processes.values() for info in infos)
        kill([*daemons, *(child for daemon in daemons for child in daemon.children(recursive=True))])

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.kill()
            self.process.wait()
        if self.cluster:
            self.cluster.shutdown()
        shutil.rmtree(self.scratch, ignore_errors=True)


def same_node(roster, name, other):
    return roster[name]["node"] == roster[other]["node"]


def soak(folder, kills, seed=0, nodes=0, capacity=60_000, every=6.0, report=lambda count: None, on_learner=0):
    """Returns the counts of kills and steps, and the run's summary. The run saves `every` so many seconds."""
    with contextlib.closing(Soak(folder, seed, capacity, every, on_learner)) as harness:
        victims = [VICTIMS[i % len(VICTIMS)] for i in range(kills)]
        harness.rng.shuffle(victims)
        harness.start()
        for count, (before, victim) in enumerate(zip(["run", *victims], victims, strict=False)):
            harness.strike(victim, first=before == "run")
            report(count + 1)
        if nodes:
            harness.move_to_cluster()
        for _ in range(nodes):
            harness.strike("node", first=True)
            harness.add_node()
        summary = harness.stop()
    counts = harness.counts + harness.books.balance(capacity // harness.shards)
    assert counts["steps stored, each once"] + summary["lost_steps"] >= summary["env_steps"], summary
    return counts, summary
