"""The learner: draws batches, updates the agent, and sends priorities back."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distreplay.agents.base import SequenceBatch, Transitions, Windows
from distreplay.agents.build import make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.agents.team import SINGLE_LEARNER
from distreplay.core.actions import ActionParts
from distreplay.core.errors import Diverged
from distreplay.core.rpc import ActorHandle
from distreplay.core.snapshot import Arrays
from distreplay.learning.batches import sequences, transitions, windows
from distreplay.learning.compiled.update import StillCompiling
from distreplay.learning.distributed import TorchLearnerGroup, start_rendezvous
from distreplay.learning.divergence import DivergenceCheck
from distreplay.learning.fast_update import FastUpdate
from distreplay.learning.hardware import keep_freed_memory, pick_device, pick_precision
from distreplay.learning.messages import LearnerState, LearnResult
from distreplay.learning.rates import ScheduledRates
from distreplay.learning.settings import LearnerSettings
from distreplay.learning.threads import ThreadChoice
from distreplay.learning.transfer import PinnedTransfer, Transfer
from distreplay.replay.batch import Batch, Sequences
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.prefetch import Starved
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.plan import BufferPlan
from distreplay.replay.spec import MAIN
from distreplay.replay.storage.shard import Shard

CPU_RANDOM, GPU_RANDOM = "learner.random.cpu", "learner.random.cuda"


class Learner:
    """Trains the agent. With several learners, each must `join` the others and then get the same calls to `learn`."""

    def __init__(
        self,
        agent: AgentPlan,
        settings: LearnerSettings,
        replay: BufferPlan,
        shards: Sequence[ActorHandle[Shard] | None],
        max_staleness: int,
        seed: np.random.SeedSequence,
        state: LearnerState | None = None,
        rank: int = 0,
        most_threads: int = 0,
        first_weights: Arrays | None = None,
    ) -> None:
        torch.set_num_threads(threads := settings.threads or 1)
        keep_freed_memory()
        network, sampling, gpu = (int(n) for n in seed.generate_state(3))
        self._settings, self._rank, self._team = settings, rank, SINGLE_LEARNER
        self._device, self._plan, self._parts = pick_device(settings.device), agent, ActionParts(agent.action)
        self._stream, self._transfer = TorchStream(network), Transfer()
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            self._transfer = PinnedTransfer(self._device)
        self.agent = make_agent(agent, self._stream, self._device)
        if first_weights:
            self.agent.start_from(first_weights)
        self._rates = ScheduledRates(self.agent, agent.settings, self._device)
        self._divergence = DivergenceCheck(self.agent)
        self._precision = pick_precision(settings.precision, self._device, agent.settings)
        self.agent.use_precision(getattr(torch, self._precision))
        self._updates, self._beta = 0, 0.0
        self._last: Transitions | None = None
        if rank:  # the same weights as the first, and random streams of its own, also after a resume
            streams = np.random.default_rng([network, rank, state.updates if state else 0])
            network, sampling, gpu = streams.integers(2**32, size=3).tolist()
            self._stream = TorchStream(network)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(gpu)
        self._replay = ReplayBuffer.attach(replay, ShardClient(shards, replay.shards, supervised=True), sampling)
        if self._device.type == "cuda" and not self._replay.client.remote:
            torch.backends.cudnn.deterministic = True  # so that a serial run follows from its seed
        if state is not None:
            self._load(state)
        self._threads = ThreadChoice(threads, max(threads, most_threads) if self._device.type == "cpu" else threads)
        self._step = FastUpdate(self.agent, agent.settings, settings, self._device, self._replay.client.remote)

        size, self._aux = settings.batch_size, agent.settings.aux_batch
        options: dict[str, Any] = {"beta": lambda: self._beta, "max_staleness": max_staleness, "decode": False}
        self._sources = [self._replay.batches(size, sequences=bool(agent.settings.recurrence), **options)]
        if aux := self._aux:
            options.update(length=aux.window or None, by=aux.priority, uniform=aux.priority is None)
            self._sources.insert(0, self._replay.batches(size, **options))

    def start_rendezvous(self, ip: str) -> tuple[str, int]:
        self._rendezvous = start_rendezvous(ip)
        return ip, self._rendezvous.port

    def join(self, rendezvous: tuple[str, int], ip: str) -> None:
        self._team = TorchLearnerGroup(rendezvous, ip, self._rank, self._settings.count, self._device)
        self.agent.join(self._team)

    def learn(self, updates: int, beta: float, seconds: float) -> LearnResult:
        """Make up to `updates` updates, for about `seconds` at most."""
        self._beta, waited, starved = beta, 0.0, None
        metrics: dict[str, list[torch.Tensor]] = defaultdict(list)
        deadline = time.monotonic() + seconds
        patience = min(seconds, 0.5) if self._replay.client.remote else 0.0
        if self._step.building:
            self._threads.make_room()
        with self._stream, contextlib.suppress(StillCompiling):
            for _ in range(updates):
                start = time.monotonic()
                drawn, starved = self._draw(patience)
                starved, late = self._agree(drawn, starved, start >= deadline)
                waited += (drawn_at := time.monotonic()) - start
                if starved:
                    break
                for name, value in self._update(*reversed(drawn)).items():
                    metrics[name].append(value.detach())
                self._threads.timed(time.monotonic() - drawn_at)
                if late:
                    break
        self._send_priorities(everything=True)
        means = {name: torch.stack(values).float().mean().item() for name, values in metrics.items()}
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise self._diverged(name)
        return LearnResult(self._updates, means and means | self._rates.values, waited, starved, self._step.note)

    def weights(self) -> tuple[Arrays, Arrays]:
        """A copy of the weights that acting reads, and of the critics'."""
        policy = self._finite(self.agent.weights())
        return policy, {name: policy.pop(name) for name in list(policy) if self.agent.is_critic(name)}

    def state(self) -> LearnerState:
        """Copy the agent's and the random streams' state, once the shards have all the priorities sent so far."""
        len(self._replay)
        return self._state()

    def timed_state(self) -> tuple[LearnerState, float]:
        """Copy the state without waiting for the shards. Returns it with the seconds of CPU that this took."""
        start = time.thread_time()
        state = self._state()
        return state, time.thread_time() - start

    def _state(self) -> LearnerState:
        arrays = {**self._finite(self.agent.state()), CPU_RANDOM: self._stream.state.numpy().copy()}
        if self._device.type == "cuda":
            arrays[GPU_RANDOM] = torch.cuda.get_rng_state(self._device).numpy()
        return LearnerState(self._updates, arrays, self._replay.state())

    def preview(self) -> np.ndarray | None:
        """Frames of the last batch, augmented as in an update. It leaves the random streams as they were."""
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            return None if self._last is None else self.agent.preview(self._last)

    def device(self) -> str:
        """Describe the device, the precision and any use of a CUDA graph."""
        if self._device.type != "cuda":
            return f"{self._device}, in {self._precision}"
        how = f"with no CUDA graph, as {self._step.why_eager}" if self._step.why_eager else "as a CUDA graph"
        return f"{self._device} ({torch.cuda.get_device_name(self._device)}), in {self._precision}, {how}"

    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None:
        self._replay.client.set_shard(shard, handle)

    def _draw(self, patience: float) -> tuple[list[Any], Starved | None]:
        """A batch from each source, or why there is none."""
        drawn = []
        for source in self._sources:
            if (batch := source.get(patience)) is None:
                return [], source.starved()
            drawn.append(batch)
        return drawn, None

    def _agree(self, drawn: list[Any], starved: Starved | None, late: bool) -> tuple[Starved | None, bool]:
        """Agree with the other learners on whether to stop, and scale importance weights by the largest of all."""
        if self._team.size == 1:
            return starved, late
        mine = [batch.weight_scale for batch in drawn] or [0.0] * len(self._sources)
        any_starved, any_late, *scales = self._team.maxima([bool(starved), late, *mine])
        if any_starved:
            return starved or Starved.NO_ANSWER, True
        for batch, scale in zip(drawn, scales, strict=True):
            batch.weight *= batch.weight_scale / scale
        return None, bool(any_late)

    def _tensors(self, batch: Batch | Sequences) -> Transitions | Windows | SequenceBatch:
        if isinstance(batch, Batch):
            return transitions(batch, self._plan.obs, self._parts)
        if batch.trained is None:
            return windows(batch, self._plan.obs)
        return sequences(batch, self._plan, self._parts, self.agent.memory_size, self._replay.spec.n_step)

    def _update(self, batch: Batch | Sequences, aux: Batch | Sequences | None = None) -> dict[str, torch.Tensor]:
        self._last, second = self._transfer.send((self._tensors(batch), aux and self._tensors(aux)))
        counted = int(self.agent.updates)
        self._rates.seek(self._updates)
        update = self._step.update(self._last, second) if second else self._step.update(self._last)
        self._updates += 1
        if int(self.agent.updates) == counted:  # a user's agent need not count for itself
            self.agent.updates.fill_(self._updates)
        keys, errors = {}, {}
        if MAIN in self._replay.spec.priorities:
            keys[MAIN], errors[MAIN] = batch.key, update.td_error.detach()
        if aux and self._aux and (name := self._aux.priority) and update.aux_priority is not None:
            keys[name], errors[name] = aux.key, update.aux_priority
        self._transfer.fetch(keys, errors)
        self._send_priorities()
        return update.metrics

    def _send_priorities(self, everything: bool = False) -> None:
        for keys, errors in self._transfer.fetched(everything):
            for name, values in errors.items():
                if not np.isfinite(values).all():
                    raise self._diverged("The TD error of the loss")
                self._replay.update_priorities(keys[name], values, by=name)

    def _load(self, state: LearnerState) -> None:
        arrays = dict(state.arrays)
        cpu, gpu = arrays.pop(CPU_RANDOM), arrays.pop(GPU_RANDOM, None)
        self.agent.load_state(arrays)
        self._updates = state.updates
        if not self._rank:
            self._stream.state = torch.tensor(cpu)
            if gpu is not None and self._device.type == "cuda":
                torch.cuda.set_rng_state(torch.tensor(gpu), self._device)
            self._replay.load_state(state.replay)

    def _finite(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if name := self._divergence.first_bad(arrays):
            raise self._diverged(name)
        return arrays

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"{what} turned NaN or infinite by update {self._updates:,}. "
            "Resume with a lower agent.lr, or with agent.grad_clip."
        )
