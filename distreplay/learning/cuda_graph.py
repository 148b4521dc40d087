"""An agent's whole update as a CUDA graph."""

import warnings
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import torch

from distreplay.agents.base import Agent, AnyBatch, Transitions, Update
from distreplay.core.imports import first_line
from distreplay.learning.transfer import each_tensor, tensors_in
from distreplay.learning.update_inputs import Batches, eager_update

WARM_UP = 3  # plain updates of each phase, which create optimiser state and pick kernels


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    output: Update


class CudaGraphUpdate:
    """A drop-in for `agent.update` that captures and replays one CUDA graph for each of the agent's phases.

    If the update cannot be captured it is run plainly, and `fallback_reason` says why.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._stream = torch.cuda.Stream()
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self.fallback_reason: str | None = None

    def __call__(self, batch: Transitions, /, **further: AnyBatch) -> Update:
        batches = batch, further
        if self.fallback_reason:
            return eager_update(self._agent, batches)
        phase = self._agent.phase()
        self._seen[phase] += 1
        if self._seen[phase] <= WARM_UP:
            return self._warm_up(batches)
        if phase not in self._graphs:
            try:
                self._graphs[phase] = self._capture(batches)
            except RuntimeError as error:
                self.fallback_reason = f"capturing it failed: {first_line(error)}"
                return eager_update(self._agent, batches)
        graph = self._graphs[phase]
        for static, new in zip(graph.inputs, tensors_in(batches), strict=True):
            static.copy_(new)
        graph.graph.replay()
        self._agent.updates.add_(1)
        return each_tensor(torch.clone, graph.output)

    def _warm_up(self, batches: Batches) -> Update:
        """Run a plain update, and set `fallback_reason` if it waits for the GPU or draws random numbers on the CPU."""
        random = torch.get_rng_state()
        mode = torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(self._stream):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                update = eager_update(self._agent, batches)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()
        waits = [warning for warning in caught or () if "called a synchronizing" in str(warning.message)]
        if waits and self._seen.total() > 1:  # the very first may set things up
            self.fallback_reason = f"it waits for the GPU at {waits[0].filename}:{waits[0].lineno}"
        if not torch.equal(random, torch.get_rng_state()):
            self.fallback_reason = "it draws random numbers on the CPU"
        return update

    def _capture(self, batches: Batches) -> _Graph:
        agent = self._agent
        graph = torch.cuda.CUDAGraph()
        static = each_tensor(torch.clone, batches)
        count = int(agent.updates)
        agent.metrics.clear()  # another phase's would be frozen into this one
        try:
            # The outer one puts the stream back, which a capture that fails does not.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, stream=self._stream):
                output = eager_update(agent, static)
        finally:
            agent.updates.fill_(count)  # a capture runs nothing
            agent.metrics.clear()
        return _Graph(graph, tensors_in(static), output)
