"""Switching from an agent's eager update to the compiled one, and checking that the two agree."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from distreplay.agents.base import Agent, AnyBatch, Transitions, Update
from distreplay.agents.tensors import tensors_in
from distreplay.core.imports import first_line
from distreplay.learning.agreement import disagreement, next_check, results_of
from distreplay.learning.compiled.library import CannotCompile, Function, Library, builds_outlive_runs
from distreplay.learning.compiled.trace import Trace, layout_of, other_programs, trace_update
from distreplay.learning.snapshot import Snapshot
from distreplay.learning.update_inputs import Batches, eager_update

WARM_UP = 3  # an agent's first updates are eager, as they create the optimisers' state
WORTH_SECONDS = 0.5  # of eager updates, before a build is started for them
WORTH_SECONDS_ALONE = 5.0  # the same, for a build that is lost if its run ends first
POLL_SECONDS = 0.02
MOST_MISSES = 4  # comparisons in a row. Rounding fails one now and then, as by opening a ReLU, and a fault fails all


class StillCompiling(Exception):
    """No update was made, because its library is not ready."""


@dataclass
class _Variant:
    """One kind of update: a phase of the agent, on batches of one layout."""

    trace: Trace
    library: Library
    function: Function | None = None
    uses: int = 0
    retrace_at: int = 1
    checked: set[int] = field(default_factory=set)  # the numbers of threads on which it equalled the eager update
    misses: int = 0  # the comparisons that have failed since the last that passed

    def is_checked(self) -> bool:
        """Whether the next update may be the compiled one, with no trace or comparison."""
        return self.uses < self.retrace_at and torch.get_num_threads() in self.checked

    def run(self, inputs: list[Tensor]) -> Update:
        assert self.function
        self.uses += 1
        return self.trace.run(self.function, inputs)

    def compare(self, update: Update, trace: Trace, before: Snapshot, eager: Snapshot) -> bool:
        """Whether the compiled update, just made, is the traced one. Raises CannotCompile after `MOST_MISSES`."""
        found = [*trace.state, *results_of(update)]
        expected = [*eager.values, *results_of(trace.result)]
        if differs := disagreement(found, expected, before.values):
            self.misses += 1
            if self.misses == MOST_MISSES:
                raise CannotCompile(differs)
            return False
        self.misses = 0
        self.checked.add(torch.get_num_threads())
        return True


class CompiledUpdate:
    """A drop-in for `agent.update` on a CPU, which runs each kind of update as one compiled function.

    Without `wait`, updates are eager until the library is in the cache. With it, every update is compiled, so that
    results do not depend on timing: a call waits for the compiler, and raises StillCompiling after `patience`, or
    once `stopping()` is true. If the update cannot be compiled it stays eager, and `fallback_reason` says why.
    """

    def __init__(
        self, agent: Agent, wait: bool, patience: float = math.inf, stopping: Callable[[], bool] = bool
    ) -> None:
        self._agent = agent
        self._wait = wait
        self._patience = patience
        self._stopping = stopping
        self._worth = WORTH_SECONDS if builds_outlive_runs() else WORTH_SECONDS_ALONE
        self._eager_seconds: dict[Library, float] = defaultdict(float)
        self._variants: dict[Hashable, _Variant] = {}
        self._libraries: dict[str, Library] = {}  # by each of their programs
        self.fallback_reason: str | None = None

    @property
    def building(self) -> bool:
        return any(library.building for library in self._libraries.values())

    @property
    def in_use(self) -> bool:
        return any(variant.function for variant in self._variants.values())

    def __call__(self, batch: Transitions, /, **further: AnyBatch) -> Update:
        agent = self._agent
        batches = batch, further
        if self.fallback_reason or int(agent.updates) < WARM_UP:
            return eager_update(self._agent, batches)
        inputs = tensors_in(batches)
        key = self._key(batch, inputs)
        variant = self._variants.get(key)
        if variant and variant.is_checked():
            return variant.run(inputs)
        try:
            if variant and not variant.function and not self._ready(variant):
                return self._timed_eager(variant, batches)
        except CannotCompile as error:
            self._give_up(error)
            return eager_update(self._agent, batches)
        trace = trace_update(agent, batches)
        try:
            return self._after_tracing(key, trace, batches)
        except CannotCompile as error:
            self._give_up(error)
            return trace.result

    def _key(self, batch: Transitions, inputs: list[Tensor]) -> Hashable:
        return self._agent.phase(), self._agent.shapes(batch), *map(layout_of, inputs)

    def _timed_eager(self, variant: _Variant, batches: Batches) -> Update:
        """Make an eager update, whose time counts towards a build being worth it."""
        start = time.monotonic()
        update = eager_update(self._agent, batches)
        self._eager_seconds[variant.library] += time.monotonic() - start
        return update

    def _ready(self, variant: _Variant) -> bool:
        library = variant.library
        deadline = time.monotonic() + self._patience
        while not library.ready():
            if self._wait or (self._eager_seconds[library] > self._worth and not self.building):
                library.build()
            if not self._wait:
                return False
            if time.monotonic() > deadline or self._stopping():
                raise StillCompiling
            time.sleep(POLL_SECONDS)
        return True

    def _after_tracing(self, key: Hashable, trace: Trace, batches: Batches) -> Update:
        """Check a new trace against the last, and repeat the traced update with the library if that is ready."""
        if trace.obstacle:
            raise CannotCompile(trace.obstacle)
        if key not in self._variants:
            self._variants[key] = _Variant(trace, self._libraries.get(trace.program) or self._library(trace, batches))
        variant = self._variants[key]
        if not trace.same_as(variant.trace):
            raise CannotCompile("two updates of one phase ran different operations, or used different tensors")
        before = trace.take_start()
        eager = Snapshot(trace.state)
        try:
            if not variant.function and not self._ready(variant):
                return trace.result
        except StillCompiling:
            before.restore()
            raise
        function = variant.function or variant.library.load(trace.program)
        before.restore()
        try:
            update = trace.run(function, tensors_in(batches))
            is_sound = torch.get_num_threads() in variant.checked or variant.compare(update, trace, before, eager)
        except (CannotCompile, RuntimeError) as error:
            eager.restore()
            raise CannotCompile(f"its compiled form failed: {first_line(error)}") from error
        if not is_sound:  # the eager update stands, and the next is compared
            eager.restore()
            return trace.result
        variant.function = function
        variant.uses = variant.uses + 1
        if variant.trace is not trace:  # so that a first trace is confirmed by the very next update
            variant.retrace_at = next_check(variant.uses)
        return update

    def _library(self, trace: Trace, batches: Batches) -> Library:
        """Make the one library of all the agent's phases, on such batches. The traced update stays made."""
        programs = [trace.program]
        # A trial update could not take back the state that an optimiser of torch's makes at its first step.
        if self._agent.period() > 1 and all(each.state for each in self._agent.torch_optimizers().values()):
            made = Snapshot(trace.state)
            trace.start.restore()
            programs += other_programs(self._agent, batches)
            made.restore()
        library = Library(programs)
        self._libraries = dict.fromkeys(programs, library) | self._libraries
        return library

    def _give_up(self, error: CannotCompile) -> None:
        self.fallback_reason = str(error)
        self._variants.clear()
        self._libraries.clear()
        self._eager_seconds.clear()
