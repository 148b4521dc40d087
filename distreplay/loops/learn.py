"""The learner: draws batches, updates the agent, and sends priorities back."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from distreplay.agents.base import Transitions, Windows
from distreplay.calls import Link
from distreplay.errors import InputError, RunError
from distreplay.loops.messages import AgentPlan, Learned, LearnerState, Weights
from distreplay.loops.settings import LearnerSettings
from distreplay.loops.tensors import TorchStream, make_agent, transitions, windows
from distreplay.replay.batch import Batch, Sequences
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.fleet import Fleet
from distreplay.replay.plan import BufferPlan
from distreplay.replay.spec import MAIN

CPU_RANDOM, GPU_RANDOM = "learner.random.cpu", "learner.random.cuda"


def pick_device(name: str) -> torch.device:
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(("cuda" if found else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= found:
        raise InputError(
            f"learner.device={name} needs {(device.index or 0) + 1} GPU, but torch {torch.__version__} finds "
            f"{found}. Set learner.device=cpu, or install a CUDA build of torch on a machine with a GPU."
        )
    return device


class Learner:
    def __init__(
        self,
        agent: AgentPlan,
        settings: LearnerSettings,
        replay: BufferPlan,
        shards: Sequence[Link],
        max_staleness: int,
        seed: np.random.SeedSequence,
        state: LearnerState | None = None,
    ) -> None:
        torch.set_num_threads(settings.threads or 1)
        network, mixing, gpu = (int(n) for n in seed.generate_state(3))
        self._device, self._space = pick_device(settings.device), agent.obs
        self._stream = TorchStream(network)
        if self._device.type == "cuda":
            torch.cuda.manual_seed_all(gpu)
        self.agent = make_agent(agent, self._stream, self._device)
        self._replay = ReplayBuffer.attach(replay, Fleet(shards, replay.shards, supervised=True), mixing)
        self._updates, self._beta = 0, 0.0
        self._last: Transitions | None = None
        if state is not None:
            self._load(state)

        size, self._side = settings.batch_size, agent.settings.side
        self._batches = self._replay.batches(size, lambda: self._beta, max_staleness=max_staleness, decode=False)
        self._side_batches = self._side and self._replay.batches(
            size,
            lambda: self._beta,
            length=self._side.window or None,
            by=self._side.priority,
            uniform=self._side.priority is None,
            max_staleness=max_staleness,
            decode=False,
        )

    def learn(self, updates: int, beta: float, seconds: float) -> Learned:
        """Make up to `updates` updates, for about `seconds` at most."""
        self._beta, waited, starved = beta, 0.0, None
        metrics: dict[str, list[torch.Tensor]] = defaultdict(list)
        deadline = time.monotonic() + seconds
        patience = min(seconds, 0.5) if self._replay.fleet.remote else 0.0
        with self._stream:
            for _ in range(updates):
                start = time.monotonic()
                side = self._side_batches.get(patience) if self._side_batches else None
                source = self._side_batches if self._side_batches and side is None else self._batches
                batch = source.get(patience) if source is self._batches else None
                waited += time.monotonic() - start
                if batch is None:
                    starved = source.waiting_for()
                    break
                for name, value in self._update(batch, side).items():
                    metrics[name].append(value)
                if time.monotonic() >= deadline:
                    break
        means = {name: torch.stack(values).mean().item() for name, values in metrics.items()}
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise self._diverged(name)
        return Learned(self._updates, means, waited, starved)

    def weights(self) -> Weights:
        return Weights(self._updates, self._finite(self.agent.weights()))

    def state(self) -> LearnerState:
        """A copy of everything. When it returns, the shards have all the priorities sent so far."""
        len(self._replay)
        arrays = {**self._finite(self.agent.state()), CPU_RANDOM: self._stream.state.numpy().copy()}
        if self._device.type == "cuda":
            arrays[GPU_RANDOM] = torch.cuda.get_rng_state(self._device).numpy()
        return LearnerState(self._updates, arrays, self._replay.state())

    def preview(self) -> np.ndarray | None:
        """Frames of the last batch, augmented as in an update. It leaves the random streams as they were."""
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            return None if self._last is None else self.agent.preview(self._last)

    def device(self) -> str:
        return str(self._device)

    def relink(self, shard: int, link: Link) -> None:
        self._replay.fleet.relink(shard, link)

    def _update(self, batch: Batch, side: Batch | Sequences | None) -> dict[str, torch.Tensor]:
        second: Transitions | Windows | None = None
        if isinstance(side, Sequences):
            second = windows(side, self._space, self._device)
        elif side is not None:
            second = transitions(side, self._space, self._device)
        self._last = transitions(batch, self._space, self._device)
        update = self.agent.update(self._last, second)
        self._updates += 1
        if MAIN in self._replay.spec.priorities:
            self._send(batch.key, update.td_error, MAIN)
        if side is not None and self._side and self._side.priority and update.side_priority is not None:
            self._send(side.key, update.side_priority, self._side.priority)
        return update.metrics

    def _send(self, keys: np.ndarray, errors: torch.Tensor, name: str) -> None:
        values = errors.cpu().numpy()
        if not np.isfinite(values).all():
            raise self._diverged("The TD error of the loss")
        self._replay.update_priorities(keys, values, by=name)

    def _load(self, state: LearnerState) -> None:
        arrays = dict(state.arrays)
        self._stream.state = torch.tensor(arrays.pop(CPU_RANDOM))
        if (gpu := arrays.pop(GPU_RANDOM, None)) is not None and self._device.type == "cuda":
            torch.cuda.set_rng_state(torch.tensor(gpu), self._device)
        self.agent.load_state(arrays)
        self._replay.load_state(state.replay)
        self._updates = state.updates

    def _finite(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise self._diverged(name)
        return arrays

    def _diverged(self, what: str) -> RunError:
        return RunError(
            f"{what} turned NaN or infinite by update {self._updates:,}. Checkpoints were left as they were. "
            "Resume with a lower agent.lr, or with agent.grad_clip."
        )
