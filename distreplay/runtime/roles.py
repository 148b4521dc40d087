"""The kinds of actor in a run, and the calls that the driver makes of each. Shards are called as `Shard`."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from distreplay.collecting.messages import Lease, RolloutResult, Score
from distreplay.core.rpc import ActorHandle
from distreplay.core.snapshot import Arrays, Snapshot
from distreplay.learning.messages import LearnerState, LearnResult
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ingest.exchange import Orders, Report


class Role(StrEnum):
    LEARNER = "learner"
    SHARD = "shard"
    LABELLER = "labeller"
    EVALUATOR = "evaluator"
    INGEST = "ingest"
    WORKER = "worker"


class WorkerRole(Protocol):
    def collect(self, lease: Lease, snapshot: Snapshot | None) -> RolloutResult: ...
    def finish(self) -> RolloutResult: ...
    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None: ...
    def set_labeller(self, index: int, handle: ActorHandle[Any]) -> None: ...
    def close(self) -> None: ...


class LearnerRole(Protocol):
    def learn(self, updates: int, beta: float, seconds: float) -> LearnResult: ...
    def weights(self) -> tuple[Arrays, Arrays]: ...
    def frozen_weights(self) -> Arrays: ...
    def state(self, whole: bool = True) -> LearnerState: ...
    def timed_state(self) -> tuple[LearnerState, float]: ...
    def preview(self) -> np.ndarray | None: ...
    def device(self) -> str: ...
    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None: ...
    def start_rendezvous(self, ip: str) -> tuple[str, int]: ...
    def join(self, rendezvous: tuple[str, int], ip: str) -> None: ...


class EvaluatorRole(Protocol):
    def begin(self, snapshot: Snapshot, frames: int, side: int | None, seeds: list[int] | None) -> bool: ...
    def advance(self, seconds: float) -> Score | None: ...
    def close(self) -> None: ...


class IngestRole(Protocol):
    def url(self) -> str: ...
    def set_shard(self, shard: int, handle: ActorHandle[Shard]) -> None: ...
    def lose_shard(self, shard: int, ends: Mapping[str, int]) -> None: ...
    def exchange(self, orders: Orders) -> Report: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class _Lazy:
    """A class that is imported where it is called, so that the driver can name it without loading torch."""

    path: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.path)(*args, **kwargs)


CLASSES = {
    Role.LEARNER: "distreplay.runtime.learner_assembly:make_learner",
    Role.SHARD: f"{Shard.__module__}:Shard",
    Role.LABELLER: "distreplay.recording.labelling:PoolLabeller",
    Role.EVALUATOR: "distreplay.collecting.evaluator:Evaluator",
    Role.INGEST: "distreplay.runtime.ingest.actor:Ingest",
    Role.WORKER: "distreplay.runtime.assembly:make_worker",
}

if TYPE_CHECKING:
    from distreplay.collecting.evaluator import Evaluator
    from distreplay.recording.labelling import PoolLabeller
    from distreplay.runtime.assembly import make_worker
    from distreplay.runtime.ingest.actor import Ingest
    from distreplay.runtime.learner_assembly import make_learner, make_shard
else:
    Ingest = _Lazy(CLASSES[Role.INGEST])
    Evaluator = _Lazy(CLASSES[Role.EVALUATOR])
    make_learner = _Lazy(CLASSES[Role.LEARNER])
    make_shard = _Lazy("distreplay.runtime.learner_assembly:make_shard")
    PoolLabeller = _Lazy(CLASSES[Role.LABELLER])
    make_worker = _Lazy(CLASSES[Role.WORKER])
