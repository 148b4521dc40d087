"""An agent's whole update as a CUDA graph, which is checked against the eager update."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distreplay.agents.base import Agent, AnyBatch, Transitions, Update
from distreplay.agents.tensors import each_tensor, tensors_in
from distreplay.core.imports import first_line
from distreplay.learning.agreement import disagreement, next_check, results_of
from distreplay.learning.graph_record import GraphRecord
from distreplay.learning.snapshot import Snapshot
from distreplay.learning.update_inputs import Batches, eager_update

WARM_UP = 2  # plain updates of each phase, which create optimiser state and pick kernels


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Update
    counted: int  # what the update adds to `agent.updates`


@dataclass
class _Variant:
    """One kind of update: a phase of the agent, on batches of one layout."""

    uses: int = 0
    operations: list[Any] | None = None  # of its first record. They keep the memory that the graph reads alive.
    graph: _Graph | None = None
    check_at: int = 0


class CudaGraphUpdate:
    """A drop-in for `agent.update` that captures and replays one CUDA graph for each of the agent's phases.

    A phase is captured once two of its updates ran the same operations. Its first replay is compared with an eager
    update, and later ones ever more rarely. If the update cannot be captured it is run eagerly, and `fallback_reason`
    says why.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._stream = torch.cuda.Stream()
        # Graphs may share memory in any order, as they run one at a time and their outputs are copied at once.
        self._pool = torch.cuda.graph_pool_handle()
        self._inputs: dict[Hashable, Batches] = {}  # by layout
        self._variants: dict[Hashable, _Variant] = {}
        self._is_first = True
        self.fallback_reason: str | None = None

    def __call__(self, batch: Transitions, /, **further: AnyBatch) -> Update:
        batches = batch, further
        if self.fallback_reason:
            return eager_update(self._agent, batches)
        inputs = tensors_in(batches)
        layout = tuple((x.shape, x.dtype) for x in inputs)
        variant = self._variants.setdefault((self._agent.phase(), layout), _Variant())
        variant.uses += 1
        if variant.graph and variant.uses < variant.check_at:
            return self._replay(variant.graph, inputs)
        if variant.uses <= WARM_UP:
            return self._warm_up(batches)
        return self._check(variant, layout, batches)

    def _replay(self, graph: _Graph, inputs: list[Tensor]) -> Update:
        for static, new in zip(graph.inputs, inputs, strict=True):
            static.copy_(new)
        graph.graph.replay()
        self._agent.updates.add_(graph.counted)
        return each_tensor(torch.clone, graph.output)

    def _warm_up(self, batches: Batches) -> Update:
        """Run an eager update, and give up if it waits for the GPU or draws random numbers on the CPU."""
        random = torch.get_rng_state()
        with self._on_own_stream(), _waits() as waits:
            update = eager_update(self._agent, batches)
        reason = None
        if waits and not self._is_first:  # the very first may set things up
            reason = f"it waits for the GPU at {waits[0]}"
        if not torch.equal(random, torch.get_rng_state()):
            reason = "it draws random numbers on the CPU"
        self._is_first = False
        self._gives_up(reason)
        return update

    def _check(self, variant: _Variant, layout: Hashable, batches: Batches) -> Update:
        """Record an eager update, and compare it with the first record and then with a replay."""
        start = Snapshot([self._agent.updates], torch.cuda)
        with self._on_own_stream(), GraphRecord(tensors_in(batches), self._agent) as record:
            update = eager_update(self._agent, batches)
        reason = record.obstacle
        if variant.operations is not None and variant.operations != record.operations:
            reason = reason or "two updates of one phase ran different operations, or used different tensors"
        if self._gives_up(reason):
            return update
        if variant.operations is None:
            variant.operations = record.operations
            return update

        start.tensors += record.state
        start.values += record.start
        eager = Snapshot(start.tensors, torch.cuda)
        start.restore()
        graph = variant.graph or self._capture(layout, batches)
        if graph:
            replayed = self._replay(graph, tensors_in(batches))
            found = [*start.tensors, *results_of(replayed)]
            differs = disagreement(found, [*eager.values, *results_of(update)], start.values)
            self._gives_up(differs and f"in its replay, {differs}")
        eager.restore()
        variant.graph = graph
        variant.check_at = next_check(variant.uses)
        return update

    def _capture(self, layout: Hashable, batches: Batches) -> _Graph | None:
        """Capture the update, or give up. The agent is left as it was."""
        agent = self._agent
        if layout not in self._inputs:
            self._inputs[layout] = each_tensor(torch.clone, batches)
        static = self._inputs[layout]
        count = int(agent.updates)
        gradients = [(param, param.grad) for param in agent.parameters()]
        graph = torch.cuda.CUDAGraph()
        reason = None
        try:
            with self._capturing(graph):
                output = eager_update(agent, static)
        except RuntimeError as error:
            reason = f"capturing it failed: {first_line(error)}"
        counted = int(agent.updates) - count
        agent.updates.fill_(count)  # a capture runs nothing
        agent.metrics.clear()
        for param, gradient in gradients:
            param.grad = gradient
        return None if self._gives_up(reason) else _Graph(graph, tensors_in(static), output, counted)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """`torch.cuda.graph`, with what torch 2.11 leaves undone when a capture fails."""
        device = torch.cuda.current_device()
        generator = torch.cuda.default_generators[device]
        random = generator.clone_state()
        # Other threads, such as NCCL's watchdog, may use the GPU meanwhile.
        capture = torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self._stream), capture:  # the outer one puts the stream back
                yield
        except RuntimeError:
            generator.graphsafe_set_state(random)  # or it would refuse every draw outside a capture
            with suppress(RuntimeError):  # or memory that two streams have used would never be freed
                torch.cuda.memory._cuda_endAllocateToPool(device, self._pool)
            raise

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """What an update sets up at first use belongs to its stream, so eager ones use the stream of the captures."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()

    def _gives_up(self, reason: str | None) -> bool:
        """Stay eager from now on if any learner has a reason. They must agree, as a check exchanges gradients twice."""
        [any_reason] = self._agent.team.maxima([reason is not None])
        if any_reason:
            self.fallback_reason = reason or "another learner could not capture it"
            self._variants.clear()
            self._inputs.clear()
        return bool(any_reason)


@contextmanager
def _waits() -> Iterator[list[str]]:
    """Yield a list that afterwards holds the lines at which the host waited for the GPU."""
    lines: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits = [warning for warning in caught or () if "called a synchronizing" in str(warning.message)]
    lines += [f"{warning.filename}:{warning.lineno}" for warning in waits]
