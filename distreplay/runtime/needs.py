"""The CPUs, GPUs and memory that a run needs, and whether this machine has them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from distreplay.agents.summary import BYTES_PER_PARAMETER
from distreplay.checks.ingest_limits import IngestLimits
from distreplay.checks.preflight import Setup
from distreplay.core.errors import InputError
from distreplay.core.machine import format_bytes, free_memory, usable_cpus
from distreplay.replay.frames.pages import memory_reserve
from distreplay.replay.plan import BufferPlan
from distreplay.runtime.advice import beside_advice

# Private memory of an idle process, rounded up. Networks, envs and batches come on top.
TORCH_PROCESS_BYTES, SHARD_PROCESS_BYTES, RAY_BYTES = 300_000_000, 150_000_000, 500_000_000


@dataclass(frozen=True)
class Needs:
    setup: Setup

    @cached_property
    def replay(self) -> BufferPlan:
        """The replay's plan, with the kind of device that its shards are on if they are beside the learners.

        On a cluster `auto` counts as a CPU, which takes the most of a node's memory.
        """
        config = self.setup.config
        if not config.replay.on_learner:
            return self.setup.replay
        on_gpu = self.needs_gpu
        if config.learner.device == "auto" and not on_gpu and not config.runtime.address:
            import torch

            on_gpu = torch.cuda.is_available() and torch.cuda.device_count() >= config.learner.count
        return replace(self.setup.replay, device="cuda" if on_gpu else "cpu")

    @property
    def learner_threads(self) -> int:
        config = self.setup.config
        if config.learner.threads or config.runtime.mode == "serial" or config.runtime.address:
            return config.learner.threads or 1
        of_workers = self.processes["worker"] * config.workers.threads
        return min(max((usable_cpus() - of_workers - 1) // config.learner.count, 1), 8)

    @property
    def most_learner_threads(self) -> int:
        """The threads that a lone learner on this machine's own Ray may try, as the workers often wait for it."""
        config = self.setup.config
        free = not (config.learner.threads or config.runtime.mode == "serial" or config.runtime.address)
        return min(usable_cpus(), 8) if free and config.learner.count == 1 else self.learner_threads

    @property
    def counts(self) -> dict[str, int]:
        """How many actors each role has, in the order in which they are placed on nodes."""
        config = self.setup.config
        return {
            "learner": config.learner.count,
            "shard": self.setup.replay.stores,
            "labeller": config.reward.actors if config.reward else 0,
            "evaluator": 0 if config.outside_only else config.eval.workers,
            "ingest": 1 if config.ingest else 0,
            "worker": config.workers.count,
        }

    @property
    def processes(self) -> dict[str, int]:
        """How many of those have a process of their own."""
        config = self.setup.config
        guests = {"shard": config.stores_on_learners, "worker": config.workers_on_learners}
        return {role: max(count - guests.get(role, 0), 0) for role, count in self.counts.items()}

    def reserved_bytes(self, role: str) -> int:
        """The memory that one process of a role asks a cluster for: that of its shards when they are full."""
        replay = self.replay
        if not self.setup.config.replay.on_learner:
            return self.shard_bytes if role == "shard" else 0
        own = (replay.bytes - replay.demo_bytes) // replay.shards
        if role == "learner":
            return own + (0 if self.processes["shard"] else replay.demo_bytes) + TORCH_PROCESS_BYTES
        return replay.demo_bytes + SHARD_PROCESS_BYTES if role == "shard" else 0

    @property
    def shard_bytes(self) -> int:
        replay = self.replay
        return max((replay.bytes - replay.demo_bytes) // replay.shards, replay.demo_bytes) + SHARD_PROCESS_BYTES

    @property
    def memory_limit(self) -> int:
        """A hard limit under which the run fits, even if its frames grow to twice their measured size."""
        replay = self.replay
        total = replay.bytes + self.process_bytes
        if replay.disk or not replay.layout.frames:
            return total
        growth = replay.capacity * min(replay.frame_bytes, replay.layout.frame_bytes - replay.frame_bytes)
        return int(total + growth) + memory_reserve(int(1.2 * (total + growth)))

    @property
    def labels_on_gpu(self) -> bool:
        return self.setup.config.reward is not None and self.setup.config.reward.device == "cuda"

    @property
    def acts_on_gpu(self) -> bool:
        return self.setup.config.workers.count > 0 and self.setup.config.workers.device != "cpu"

    def threads(self, role: str) -> int:
        return {"worker": self.setup.config.workers.threads, "learner": self.learner_threads}.get(role, 1)

    @property
    def cpus(self) -> int:
        config = self.setup.config
        if config.runtime.mode == "serial":
            return self.learner_threads
        return sum(count * self.threads(role) for role, count in self.processes.items())

    @property
    def needs_gpu(self) -> bool:
        """Whether each learner must have one, for itself or for the envs in its process."""
        config = self.setup.config
        for_envs = config.learner.device == "auto" and config.workers.on_learner and self.acts_on_gpu
        return config.learner.device.startswith("cuda") or for_envs

    def gpu_shares(self, available: float, on_cluster: bool = True) -> dict[str, float]:
        """Return how much of a GPU one actor of each role gets. Labellers share a lone learner's, if none is left.

        With `workers.device`, workers and evaluators spread over the GPUs that are left, and over all if none is.
        """
        learner = self.setup.config.learner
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

    @property
    def process_bytes(self) -> int:
        config = self.setup.config
        if config.runtime.mode == "serial":
            return TORCH_PROCESS_BYTES + self.ingest_bytes
        shards = self.processes["shard"]
        with_torch = sum(self.processes.values()) - shards
        return with_torch * TORCH_PROCESS_BYTES + shards * SHARD_PROCESS_BYTES + RAY_BYTES + self.ingest_bytes

    @property
    def ingest_bytes(self) -> int:
        """What ingest needs beside its process: the export of the policy, and the most that actors can take up."""
        if not self.setup.config.ingest:
            return 0
        return TORCH_PROCESS_BYTES + IngestLimits(self.setup).memory_bytes

    def check_this_machine(self) -> None:
        config, free = self.setup.config, free_memory()
        if self.process_bytes > free:
            raise InputError(
                f"workers.count={config.workers.count} and replay.shards={config.shards} need about "
                f"{format_bytes(self.process_bytes)} of memory for their processes, but {format_bytes(free)} is "
                "free. Lower them, or set runtime.mode=serial."
            )
        self.replay.check_memory(free - self.process_bytes, "replay.")
        self.setup.network.check_memory(free - self.process_bytes, self.needs_gpu)
        values = sum(math.prod(leaf.shape) for leaf in self.setup.agent.obs.leaves.values())
        batches = 2 * 4 * values * config.learner.batch_size * config.learner.count  # obs and next_obs, as float32
        if batches > free and not self.needs_gpu:
            raise InputError(
                f"learner.batch_size={config.learner.batch_size:,} needs {format_bytes(batches)} for its observations "
                f"alone, but {format_bytes(free)} is free. Lower it."
            )
        if self.needs_gpu or self.acts_on_gpu:
            from distreplay.learning.hardware import pick_device

            if self.acts_on_gpu:
                pick_device(config.workers.device, setting="workers.device")
            if self.needs_gpu:
                pick_device(config.learner.device, config.learner.count)
        if self.replay.device == "cuda":
            self._check_gpu_memory()

    def _check_gpu_memory(self) -> None:
        """Each shard asks again as it starts, for what is free by then."""
        import torch

        from distreplay.learning.hardware import pick_device

        learner = self.setup.config.learner
        first = pick_device(learner.device).index
        memory = min(torch.cuda.get_device_properties(first + rank).total_memory for rank in range(learner.count))
        self.replay.check_device_memory(max(memory - self._network_bytes, 0), "replay.")

    @property
    def _network_bytes(self) -> int:
        """The least that the agent takes to train: its weights with their optimiser's state, and a batch."""
        network = self.setup.network
        return network.parameters * BYTES_PER_PARAMETER + network.batch_bytes

    def _about_gpu(self) -> Iterator[str]:
        if replay_bytes := self.replay.device_bytes:
            yield (
                f"GPU memory: at least {format_bytes(replay_bytes + self._network_bytes)} for each learner "
                f"({format_bytes(replay_bytes)} of replay, at {format_bytes(self.replay.device_step_bytes)} a step)"
            )

    def __str__(self) -> str:
        config = self.setup.config
        replay = self.replay
        gpus = str(self.gpus)
        if gpus == "0" and config.learner.device == "auto":
            gpus = f"0, or {config.learner.count} where there {'is one' if config.learner.count == 1 else 'are enough'}"
        local = config.runtime.mode == "ray" and not config.runtime.address
        shared = f" (logical; they share this machine's {usable_cpus()})" if local else ""
        further = [*self._about_gpu(), *_about_frames(replay), *beside_advice(self.setup)]
        return (
            f"CPUs: {self.cpus}{shared}\n"
            f"GPUs: {gpus}\n"
            f"Memory: {format_bytes(replay.bytes + self.process_bytes)} ({format_bytes(replay.bytes)} of replay "
            f"when full, at {format_bytes(replay.step_bytes)} a step; about "
            f"{format_bytes(self.process_bytes)} of processes)" + "".join(f"\n{line}" for line in further)
        )


def _about_frames(replay: BufferPlan) -> Iterator[str]:
    if replay.measured is not None:
        whole = format_bytes(replay.layout.frame_bytes)
        yield f"Frames: {whole} a step, compressed to {format_bytes(replay.measured)}"
    if replay.disk_bytes:
        yield f"Disk: {format_bytes(replay.disk_bytes)} of frames when full, in {replay.disk}"
