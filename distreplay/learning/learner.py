"""The learner: it takes batches from its source, updates the agent, and sends priorities back."""

import contextlib
import math
import time
from collections import defaultdict

import numpy as np
import torch

from distreplay.agents.base import Agent, Transitions
from distreplay.agents.learner_group import SINGLE_LEARNER
from distreplay.agents.random_stream import TorchStream
from distreplay.core.errors import Diverged
from distreplay.core.rpc import ActorHandle
from distreplay.core.snapshot import Arrays
from distreplay.learning.compiled.update import StillCompiling
from distreplay.learning.distributed import TorchLearnerGroup, start_rendezvous
from distreplay.learning.divergence import DivergenceCheck
from distreplay.learning.fast_update import FastUpdate
from distreplay.learning.frozen import FrozenWeights
from distreplay.learning.hardware import Hardware
from distreplay.learning.joint_weights import JointWeights, SharedShards
from distreplay.learning.messages import LearnerState, LearnResult
from distreplay.learning.rates import ScheduledRates
from distreplay.learning.source import BatchSource, Drawn
from distreplay.learning.threads import ThreadChoice
from distreplay.learning.transfer import Transfer
from distreplay.replay.routing.prefetch import Starved
from distreplay.replay.spec import MAIN
from distreplay.replay.storage.shard import Shard

CPU_RANDOM = "learner.random.cpu"
GPU_RANDOM = "learner.random.cuda"
STARVED_CODES = [None, *Starved]  # as learners tell each other


class Learner:
    """Trains the agent. It is number `rank` of `count` learners.

    Several learners must each `join` the others, and then get the same calls to `learn`.

    Updates take their random numbers from `stream`. With a `draw_stream`, what a draw calls of an env's code has those.
    """

    def __init__(
        self,
        *,
        agent: Agent,
        source: BatchSource,
        transfer: Transfer,
        step: FastUpdate,
        rates: ScheduledRates,
        threads: ThreadChoice,
        stream: TorchStream,
        hardware: Hardware,
        rank: int = 0,
        count: int = 1,
        joint_weights: JointWeights | None = None,
        draw_stream: TorchStream | None = None,
        frozen: FrozenWeights | None = None,
    ) -> None:
        self.agent = agent
        self._source = source
        self._transfer = transfer
        self._step = step
        self._rates = rates
        self._threads = threads
        self._stream = stream
        self._draw_stream = draw_stream or contextlib.nullcontext()
        self._hardware = hardware
        self._rank = rank
        self._count = count
        self._joint_weights = joint_weights or SharedShards()
        self._learner_group = SINGLE_LEARNER
        self._frozen = frozen or FrozenWeights(agent)
        self._divergence = DivergenceCheck(agent)
        self._updates = 0
        self._last_batch: Transitions | None = None

    def start_rendezvous(self, ip: str) -> tuple[str, int]:
        self._rendezvous = start_rendezvous(ip)
        return ip, self._rendezvous.port

    def join(self, rendezvous: tuple[str, int], ip: str) -> None:
        self._learner_group = TorchLearnerGroup(rendezvous, ip, self._rank, self._count, self._hardware.device)
        self.agent.join(self._learner_group)

    def learn(self, updates: int, beta: float, seconds: float) -> LearnResult:
        """Make up to `updates` updates, for about `seconds` at most."""
        deadline = time.monotonic() + seconds
        metrics: dict[str, list[torch.Tensor]] = defaultdict(list)
        waited = 0.0
        starved = None
        self._hardware.choose_kernels()
        # An env in this process may have turned gradients off.
        with self._stream, self._threads, torch.enable_grad(), contextlib.suppress(StillCompiling):
            if self._step.building:
                self._threads.make_room()
            for _ in range(updates):
                start = time.monotonic()
                with self._draw_stream:
                    drawn = self._source.draw(beta, seconds)
                drawn, is_late = self._agree(drawn, start >= deadline, beta)
                drawn_at = time.monotonic()
                waited += drawn_at - start
                if isinstance(drawn, Starved):
                    starved = drawn
                    break
                for name, value in self._update(drawn).items():
                    metrics[name].append(value.detach())
                self._threads.timed(time.monotonic() - drawn_at, drawn_at - start)
                if is_late:
                    break
        self._send_priorities(everything=True)
        return LearnResult(self._updates, self._means(metrics), waited, starved, self._step.note)

    def frozen_weights(self) -> Arrays:
        """Return a copy of the weights that `weights` leaves out."""
        return self._frozen.arrays()

    def weights(self) -> tuple[Arrays, Arrays]:
        """Return a copy of the weights that acting reads, and of the critics', both without the frozen ones."""
        policy = self._finite(self.agent.weights(self._frozen.unchanged()))
        critics = {name: policy.pop(name) for name in list(policy) if self.agent.is_critic(name)}
        return policy, critics

    def live(self) -> tuple[Agent, int]:
        """Return the agent itself and its updates so far, for a worker in this process."""
        return self.agent, self._updates

    def hardware(self) -> Hardware:
        return self._hardware

    def state(self, whole: bool = True) -> LearnerState:
        """Copy the agent's and the random streams' state, once the shards have all the priorities sent so far.

        Unless it is to be `whole`, it leaves the frozen weights out.
        """
        self._source.settle()
        return self._state(whole)

    def timed_state(self) -> tuple[LearnerState, float]:
        """Copy the state but for frozen weights, without waiting for the shards. Also returns the seconds of CPU."""
        start = time.thread_time()
        state = self._state(whole=False)
        return state, time.thread_time() - start

    def load_state(self, state: LearnerState) -> None:
        """Go on from a saved state. Its random streams are the first learner's, so the others keep their own."""
        arrays = dict(state.arrays)
        cpu_random = arrays.pop(CPU_RANDOM)
        gpu_random = arrays.pop(GPU_RANDOM, None)
        self.agent.load_state(arrays)
        self._updates = state.updates
        if self._rank:
            return
        self._stream.state = torch.tensor(cpu_random)
        if gpu_random is not None and self._hardware.is_gpu:
            with self._stream:
                torch.cuda.set_rng_state(torch.tensor(gpu_random), self._hardware.device)
        self._source.load_state(state.replay)

    def preview(self) -> np.ndarray | None:
        """Return frames of the last batch, augmented as in an update. It leaves the random streams as they were."""
        if self._last_batch is None:
            return None
        with torch.random.fork_rng([self._hardware.device] if self._hardware.is_gpu else []):
            return self.agent.preview(self._last_batch)

    def device(self) -> str:
        """Describe the device, the precision and any use of a CUDA graph."""
        if not self._hardware.is_gpu:
            return str(self._hardware)
        if self._step.why_eager:
            return f"{self._hardware}, with no CUDA graph, as {self._step.why_eager}"
        return f"{self._hardware}, as a CUDA graph"

    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None:
        self._source.set_shard(shard, handle)

    def _agree(
        self, drawn: dict[str, Drawn] | Starved, is_late: bool, beta: float
    ) -> tuple[dict[str, Drawn] | Starved, bool]:
        """Agree with the other learners on whether to stop, and set the importance weights of the joint batch."""
        if self._learner_group.size == 1:
            return drawn, is_late
        weights = self._joint_weights
        if isinstance(drawn, Starved):
            no_offers = [0.0] * (weights.width * len(self._source.names))
            self._learner_group.maxima([STARVED_CODES.index(drawn), is_late, *no_offers])
            return drawn, True
        offers = [number for batch in drawn.values() for number in weights.offer(batch)]
        code, any_late, *maxima = self._learner_group.maxima([0, is_late, *offers])
        if starved := STARVED_CODES[int(code)]:
            return starved, True
        for index, batch in enumerate(drawn.values()):
            weights.reweigh(batch, maxima[index * weights.width : (index + 1) * weights.width], beta)
        return drawn, bool(any_late)

    def _update(self, drawn: dict[str, Drawn]) -> dict[str, torch.Tensor]:
        """Make one update, and return its metrics."""
        batches = self._transfer.send({name: batch.tensors for name, batch in drawn.items()})
        self._last_batch = batches.pop(MAIN)
        counted = int(self.agent.updates)
        self._rates.seek(self._updates)
        try:
            update = self._step.update(self._last_batch, **batches)
        except StillCompiling:
            self._source.take_back()
            raise
        self._updates += 1
        if int(self.agent.updates) == counted:  # a user's agent need not count for itself
            self.agent.updates.fill_(self._updates)

        given = {**update.priorities, MAIN: update.td_error}
        keys = {name: batch.keys for name, batch in drawn.items() if batch.is_prioritized and name in given}
        self._transfer.fetch(keys, {name: given[name].detach() for name in keys})
        self._send_priorities()
        return update.metrics

    def _send_priorities(self, everything: bool = False) -> None:
        for keys, priorities in self._transfer.fetched(everything):
            for name, values in priorities.items():
                if not np.isfinite(values).all():
                    raise self._diverged("The TD error of the loss" if name == MAIN else f"A priority of {name}")
                self._source.set_priorities(name, keys[name], values)

    def _means(self, metrics: dict[str, list[torch.Tensor]]) -> dict[str, float]:
        """Return each metric's mean over some updates, with the scheduled rates of the last."""
        if not metrics:
            return {}
        means = {name: torch.stack(values).float().mean().item() for name, values in metrics.items()}
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise self._diverged(name)
        return means | self._rates.values

    def _state(self, whole: bool) -> LearnerState:
        frozen = self._frozen.unchanged()  # also for a whole one, so that later states have all that it has changed
        left_out = frozenset() if whole else frozen
        arrays = self._finite(self.agent.state(left_out)) | {CPU_RANDOM: self._stream.state.numpy().copy()}
        if self._hardware.is_gpu:
            with self._stream:
                arrays[GPU_RANDOM] = torch.cuda.get_rng_state(self._hardware.device).numpy()
        return LearnerState(self._updates, arrays, self._source.state(), left_out)

    def _finite(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if name := self._divergence.first_bad(arrays):
            raise self._diverged(name)
        return arrays

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"{what} turned NaN or infinite by update {self._updates:,}. "
            "Resume with a lower agent.lr, or with agent.grad_clip."
        )
