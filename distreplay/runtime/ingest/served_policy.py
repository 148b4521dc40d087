"""The policy that outside actors fetch."""

import hashlib
import queue
import threading
import time
from dataclasses import dataclass, replace

from distreplay.acting.export.model import OnnxModel
from distreplay.agents.build import make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.client.allowance import Allowance
from distreplay.core.errors import ActorLost
from distreplay.core.snapshot import Snapshot, Weights
from distreplay.runtime.ingest.random_actions import RandomActions

WEIGHTS_SECONDS = 4.0
ABSENT_SECONDS = 60.0  # without a request, after which an actor counts as gone


@dataclass(frozen=True)
class Offer:
    """The answer to an actor that asks for the policy."""

    updates: int
    id: int  # of these very weights. After a resume, others may have the same count of updates.
    file: bytes
    allowance: Allowance


class ServedPolicy:
    """Its owner sets `snapshot`, `hold` and `random_actions`. A snapshot becomes a file only when an actor asks for it.

    With a new `hold`, the next request gets the newest snapshot. That is then served for as long as the number stays,
    so that it can play whole episodes.
    """

    def __init__(self, plan: AgentPlan, check: bool = True) -> None:
        plan = _without_prior(plan)
        if check:  # a model that explores cannot be compared with torch, but its deterministic twin can
            twin = OnnxModel(plan)
            weights = make_agent(plan, TorchStream(1)).weights()
            twin.check(twin.with_weights(weights), weights)
        self._model = OnnxModel(plan, explores=True)
        self.memory_size = self._model.memory_size
        self.snapshot: Snapshot | None = None
        self.random_actions: RandomActions | None = None
        self.asked_without_name = False  # by a client that cannot say which policy played an episode
        self._lock = threading.Lock()
        self._offer: Offer | None = None
        self._served: queue.SimpleQueue[tuple[int, Weights]] = queue.SimpleQueue()
        self.hold: int | None = None
        self._held: int | None = None  # the hold for which the offer was chosen
        self._asked: dict[str, float] = {}  # when each actor last asked

    def offer(self, actor: str | None = None, waiting: int = 0) -> Offer:
        """Answer the `actor`, which has `waiting` steps that the run has not confirmed. It may wait for the weights."""
        with self._lock:
            now = time.monotonic()
            hold = self.hold
            if hold is None or hold != self._held or not self.actors:
                self._take_newest()
                self._held = hold
            if actor is None:
                self.asked_without_name = True
            else:
                recent = {name: at for name, at in self._asked.items() if now - at < ABSENT_SECONDS}
                self._asked = recent | {actor: now}
            offer = self._offer
        if offer is None:
            raise ActorLost("The learner is starting, and has no policy yet.")
        if self.random_actions is None:
            return offer
        return replace(offer, allowance=self.random_actions.allowance(actor, waiting))

    @property
    def actors(self) -> int:
        """How many actors have lately asked by name. Only those can say which policy played an episode."""
        now = time.monotonic()
        return sum(now - at < ABSENT_SECONDS for at in self._asked.values())

    def take_served(self) -> list[tuple[int, Weights]]:
        """Return the id and weights of each policy that was first served since the last call."""
        return [self._served.get() for _ in range(self._served.qsize())]

    def _take_newest(self) -> None:
        snapshot = self.snapshot
        if snapshot is None or (self._offer and snapshot.updates <= self._offer.updates):
            return
        if weights := snapshot.fetch(True, WEIGHTS_SECONDS):
            file = self._model.with_frozen_first(weights, {"updates": weights.updates})
            self._offer = Offer(weights.updates, _id_of(file), file, Allowance())
            self._served.put((self._offer.id, weights))


def _without_prior(plan: AgentPlan) -> AgentPlan:
    """An outside actor explores with the agent's own noise: an action prior would move it as the policy would not."""
    if plan.prior is None:
        return plan
    return replace(plan, settings=replace(plan.settings, prior=None), prior=None)  # type: ignore[call-arg]


def _id_of(file: bytes) -> int:
    """A number that an int64 holds."""
    return int.from_bytes(hashlib.blake2b(file, digest_size=8).digest()) >> 1
