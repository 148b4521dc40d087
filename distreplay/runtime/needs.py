"""The CPUs, GPUs and memory that a run needs, and whether this machine has them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from distreplay.agents.summary import BYTES_PER_PARAMETER
from distreplay.checks.ingest_limits import IngestLimits
from distreplay.checks.preflight import Setup
from distreplay.core.errors import InputError
from distreplay.core.machine import format_bytes, free_memory, usable_cpus
from distreplay.replay.frames.pages import memory_reserve
from distreplay.replay.plan import BufferPlan
from distreplay.runtime.advice import beside_advice
from distreplay.runtime.process_needs import ProcessNeeds

# Private memory of an idle process, rounded up. Networks, envs and batches come on top.
TORCH_PROCESS_BYTES, SHARD_PROCESS_BYTES, RAY_BYTES = 300_000_000, 150_000_000, 500_000_000


class Needs(ProcessNeeds):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.config)
        self.setup = setup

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
