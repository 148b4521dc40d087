"""The processes, CPUs and GPUs that a run needs. They follow from its config, before any env is built."""

import math
from collections.abc import Mapping

from distreplay.config.schema import Config
from distreplay.core.machine import usable_cpus


class ProcessNeeds:
    def __init__(self, config: Config) -> None:
        self.config = config

    def reserved_bytes(self, role: str) -> int:
        """The memory that one process of a role asks a cluster for. It is unknown until the env has been seen."""
        return 0

    @property
    def learner_threads(self) -> int:
        config = self.config
        if config.learner.threads or config.runtime.mode == "serial" or config.runtime.address:
            return config.learner.threads or 1
        of_workers = self.processes["worker"] * config.workers.threads
        return min(max((usable_cpus() - of_workers - 1) // config.learner.count, 1), 8)

    @property
    def most_learner_threads(self) -> int:
        """The threads that a lone learner on this machine's own Ray may try, as the workers often wait for it."""
        config = self.config
        free = not (config.learner.threads or config.runtime.mode == "serial" or config.runtime.address)
        return min(usable_cpus(), 8) if free and config.learner.count == 1 else self.learner_threads

    @property
    def counts(self) -> dict[str, int]:
        """How many actors each role has, in the order in which they are placed on nodes."""
        config = self.config
        return {
            "learner": config.learner.count,
            "shard": config.shards + (config.demo_share > 0),
            "labeller": config.reward.actors if config.reward else 0,
            "evaluator": 0 if config.outside_only else config.eval.workers,
            "ingest": 1 if config.ingest else 0,
            "worker": config.workers.count,
        }

    @property
    def processes(self) -> dict[str, int]:
        """How many of those have a process of their own."""
        config = self.config
        guests = {"shard": config.stores_on_learners, "worker": config.workers_on_learners}
        guests["evaluator"] = int(config.takes_turns)
        return {role: max(count - guests.get(role, 0), 0) for role, count in self.counts.items()}

    @property
    def labels_on_gpu(self) -> bool:
        return self.config.reward is not None and self.config.reward.device == "cuda"

    @property
    def acts_on_gpu(self) -> bool:
        return self.config.workers.count > 0 and self.config.workers.device != "cpu"

    def threads(self, role: str) -> int:
        return {"worker": self.config.workers.threads, "learner": self.learner_threads}.get(role, 1)

    @property
    def cpus(self) -> int:
        config = self.config
        if config.runtime.mode == "serial":
            return self.learner_threads
        return sum(count * self.threads(role) for role, count in self.processes.items())

    @property
    def needs_gpu(self) -> bool:
        """Whether each learner must have one, for itself or for the envs in its process."""
        config = self.config
        for_envs = config.learner.device == "auto" and config.workers.on_learner and self.acts_on_gpu
        return config.learner.device.startswith("cuda") or for_envs

    def gpu_shares(self, available: float, on_cluster: bool = True) -> dict[str, float]:
        """Return how much of a GPU one actor of each role gets. Labellers share a lone learner's, if none is left.

        With `workers.device`, workers and evaluators spread over the GPUs that are left, and over all if none is.
        """
        learner = self.config.learner
        each = float(self.needs_gpu or (learner.device == "auto" and available >= learner.count))
        if ":" in learner.device and not on_cluster:  # `cuda:N` picks among all of this machine's
            each = available
        if self.acts_on_gpu:
            return self._shares_with_workers(each, available)
        if not self.labels_on_gpu:
            return {"learner": each}
        shared = learner.count == 1 and each > 0 and available <= each
        share = 1000 // (self.counts["labeller"] + shared) / 1000
        return {"learner": share if shared else each, "labeller": share}

    def _shares_with_workers(self, of_learner: float, available: float) -> dict[str, float]:
        roles = ["worker", "evaluator", *(["labeller"] if self.labels_on_gpu else [])]
        others = max(sum(self.processes[role] for role in roles), 1)
        learners = self.counts["learner"] if of_learner else 0
        of_learner = min(of_learner, 1.0)
        room = 1000  # thousandths of each GPU that the others spread over
        gpus = max(int(available) - learners, 0)
        if not gpus and learners:  # with more than half of a GPU each, no two learners get the same
            of_learner = 0.501
            room = 499
            gpus = learners
        each = max(room // math.ceil(others / max(gpus, 1)), 1) / 1000
        return {"learner": of_learner, **dict.fromkeys(roles, each)}

    @property
    def gpus(self) -> int:
        """The fewest GPUs on which the run can start."""
        return math.ceil(self.gpus_for(self.gpu_shares(0)) - 1e-6)

    def gpus_for(self, shares: Mapping[str, float]) -> float:
        """The GPUs that these shares of each role add up to. No two of more than half a GPU fit on one."""
        total = sum(share * self.processes[role] for role, share in shares.items())
        return max(total, sum(self.processes[role] for role, share in shares.items() if share > 0.5))
