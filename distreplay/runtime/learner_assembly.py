"""Putting a learner together from its parts, in the process that hosts it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from distreplay.agents.build import make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.core.rpc import ActorHandle
from distreplay.core.snapshot import Arrays
from distreplay.learning.fast_update import FastUpdate
from distreplay.learning.frozen import FrozenWeights
from distreplay.learning.hardware import Hardware, keep_freed_memory, pick_device, pick_precision
from distreplay.learning.joint_weights import OwnShards
from distreplay.learning.learner import Learner
from distreplay.learning.messages import LearnerState
from distreplay.learning.rates import ScheduledRates
from distreplay.learning.settings import LearnerSettings
from distreplay.learning.shard_device import TorchDevice
from distreplay.learning.source import ReplaySource
from distreplay.learning.stacks import StackBuilder
from distreplay.learning.threads import ThreadChoice
from distreplay.learning.transfer import PinnedTransfer, Transfer
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.plan import BufferPlan
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.shard import Shard, ShardPlan
from distreplay.runtime.signals import stop_requested


def make_shard(plan: ShardPlan, replay: BufferPlan, learner_device: str) -> Shard:
    """Make a shard of `replay` in a learner's process, with its observations on that learner's device."""
    device = pick_device(learner_device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if plan.capacity is not None:  # the demonstrations' store counts with each of the others
            free, _ = torch.cuda.mem_get_info(device)
            replace(replay, device="cuda").check_device_memory(free, "replay.")
    return Shard(plan, device=TorchDevice(device))


def make_learner(
    *,
    agent: AgentPlan,
    settings: LearnerSettings,
    replay: BufferPlan,
    shards: Sequence[ActorHandle[Shard] | None],
    seed: np.random.SeedSequence,
    max_staleness: int = 0,
    state: LearnerState | None = None,
    rank: int = 0,
    most_threads: int = 0,
    first_weights: Arrays | None = None,
    frozen_weights: Arrays | None = None,
    own_shard: int | None = None,
    on_ray: bool = False,
) -> Learner:
    """On a CPU, it tries whether `most_threads` are faster than `settings.threads`.

    With an `own_shard`, it draws from that one and from the demonstrations alone. A replacement is given the
    `frozen_weights` that the driver holds, if a user's code may have changed them.
    """
    threads = settings.threads or 1
    torch.set_num_threads(threads)
    keep_freed_memory()
    device = pick_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)

    network_seed, sampling_seed = seed.generate_state(2).tolist()
    stream = TorchStream(network_seed)
    network = make_agent(agent, stream, device)
    if first_weights:
        network.start_from(first_weights)
    if rank:  # the same weights as the first, and random streams of its own, also after a resume
        own_seeds = np.random.default_rng([network_seed, rank, state.updates if state else 0])
        network_seed, sampling_seed = own_seeds.integers(2**32, size=2).tolist()
        stream = TorchStream(network_seed)

    if own_shard is not None and replay.stores == replay.shards:
        router = ShardRouter([shards[own_shard]], 1, supervised=True)
    else:
        router = ShardRouter(shards, replay.shards, supervised=True)
    remote = on_ray or router.remote
    step = FastUpdate(network, agent.settings, settings, device, remote, stop_requested)
    precision = pick_precision(settings.precision, device, agent.settings, step.compiles)
    network.use_precision(getattr(torch, precision))
    hardware = Hardware(device, precision, is_repeatable=not remote)
    transfer = PinnedTransfer(device) if hardware.is_gpu else Transfer()
    source = ReplaySource(
        replay=ReplayBuffer.attach(replay, router, sampling_seed),
        agent=agent,
        memory_size=network.memory_size,
        batch_size=settings.batch_size,
        max_staleness=max_staleness,
        images=StackBuilder(transfer, device),
        can_take_back=settings.compile is True and not remote,  # a stop may end its wait for the compiler
    )

    relabels_here = replay.hindsight is not None and not all(handle.remote for handle in router.handles)
    frozen = FrozenWeights(network)
    learner = Learner(
        agent=network,
        source=source,
        transfer=transfer,
        step=step,
        rates=ScheduledRates(network, agent.settings, device),
        threads=ThreadChoice(threads, threads if hardware.is_gpu else max(threads, most_threads), not router.remote),
        stream=stream,
        hardware=hardware,
        rank=rank,
        count=settings.count,
        joint_weights=None if own_shard is None else OwnShards(replay, own_shard, settings.count),
        draw_stream=TorchStream(sampling_seed) if relabels_here else None,
        frozen=frozen,
    )
    if state is not None:
        learner.load_state(state)
    if agent.settings.foreign_networks() and not rank:
        frozen.watch(frozen_weights)
    return learner
