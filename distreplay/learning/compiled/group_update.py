"""The compiled update of one of several learners, which keeps in step with the others."""

from collections.abc import Hashable

from distreplay.agents.base import AnyBatch, Transitions, Update
from distreplay.agents.tensors import tensors_in
from distreplay.learning.compiled.library import CannotCompile, Library
from distreplay.learning.compiled.trace import Trace, trace_update
from distreplay.learning.compiled.update import WARM_UP, CompiledUpdate, StillCompiling
from distreplay.learning.distributed import TorchLearnerGroup
from distreplay.learning.snapshot import Snapshot
from distreplay.learning.update_inputs import Batches, eager_update


class GroupUpdate(CompiledUpdate):
    """The learners vote before each update, and it is compiled either in all of them or in none.

    The two forms round differently, so a mix would let their weights drift apart. Each learner traces, builds and
    checks in its own time, and repeats updates for that with no exchange. If one cannot compile, all stay eager.
    """

    _all_gave_up = False

    def __call__(self, batch: Transitions, /, **further: AnyBatch) -> Update:
        batches = batch, further
        if self._all_gave_up or int(self._agent.updates) < WARM_UP:
            return eager_update(self._agent, batches)
        inputs = tensors_in(batches)
        key = self._key(batch, inputs)
        variant = self._variants.get(key)
        is_checked = variant is not None and variant.is_checked()
        is_waiting = False
        must_trace = False
        try:
            if not is_checked and not self.fallback_reason:
                must_trace = variant is None or variant.function is not None or self._ready(variant)
        except StillCompiling:
            is_waiting = True
        except CannotCompile as error:
            self._give_up(error)

        votes = [self.fallback_reason is not None, is_waiting, not is_checked]
        any_gave_up, any_waiting, any_unchecked = self._group.maxima(votes)
        if any_gave_up:
            self._all_gave_up = True
            self._give_up(CannotCompile(self.fallback_reason or "another learner cannot compile it"))
            return eager_update(self._agent, batches)
        if any_waiting:
            raise StillCompiling
        if must_trace or variant is None:
            return self._traced(key, batches)
        if any_unchecked:
            return self._timed_eager(variant, batches)
        try:
            return variant.run(inputs)
        except RuntimeError as error:
            raise self._group.failure or error from None

    @property
    def _group(self) -> TorchLearnerGroup:
        assert isinstance(self._agent.team, TorchLearnerGroup), "A learner joins the others before its first update."
        return self._agent.team

    def _traced(self, key: Hashable, batches: Batches) -> Update:
        """Make an eager update with the others, and trace it. Whatever the library then makes of it is taken back."""
        with self._group.recording() as others:
            trace = trace_update(self._agent, batches)
        made = Snapshot(trace.state)
        try:
            with self._group.alone(others):
                self._after_tracing(key, trace, batches)
        except StillCompiling:
            pass
        except CannotCompile as error:
            self._give_up(error)
        made.restore()
        return trace.result

    def _library(self, trace: Trace, batches: Batches) -> Library:
        with self._group.alone():  # the other phases make other exchanges than those that were recorded
            return super()._library(trace, batches)
