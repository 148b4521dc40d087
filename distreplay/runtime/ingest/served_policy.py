"""The policy that outside actors fetch."""

import hashlib
import threading
import time
from collections import deque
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
KEPT = 4  # of the policies that were served last, so many can still be scored
ABSENT_SECONDS = 60.0  # without a request, after which an actor counts as gone


@dataclass(frozen=True)
class Offer:
    """The answer to an actor that asks for the policy."""

    updates: int
    id: int  # of these very weights. After a resume, others may have the same count of updates.
    file: bytes
    allowance: Allowance


class ServedPolicy:
    """The driver sets `snapshot` and `random_actions`. A snapshot becomes a file only when an actor asks for it.

    Between `hold` and `release`, one policy is served however far the learner gets, so that it can play whole episodes.
    """

    def __init__(self, plan: AgentPlan) -> None:
        plan = _without_prior(plan)
        # A model that explores cannot be compared with torch, but its deterministic twin can.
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
        self._kept: deque[tuple[int, Weights]] = deque(maxlen=KEPT)
        self._hold: object | None = None  # stands for the hold that is asked for
        self._held: object | None = None  # the hold for which the offer was chosen
        self._asked: dict[str, float] = {}  # when each actor last asked

    def offer(self, actor: str | None = None, waiting: int = 0) -> Offer:
        """Answer the `actor`, which has `waiting` steps that the run has not confirmed. It may wait for the weights."""
        with self._lock:
            now = time.monotonic()
            hold = self._hold
            if hold is None or hold is not self._held or not self.actors:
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

    def hold(self) -> None:
        """Serve the snapshot that is the newest at the next request, and then no other."""
        self._hold = object()

    def release(self) -> None:
        self._hold = None

    def kept(self) -> dict[int, Weights]:
        """The weights of the policies that were served last, by id, with the newest last."""
        return dict(self._kept.copy())

    def _take_newest(self) -> None:
        snapshot = self.snapshot
        if snapshot is None or (self._offer and snapshot.updates <= self._offer.updates):
            return
        if weights := snapshot.fetch(True, WEIGHTS_SECONDS):
            file = self._model.with_weights(weights.arrays, {"updates": weights.updates})
            self._offer = Offer(weights.updates, _id_of(file), file, Allowance())
            self._kept.append((self._offer.id, weights))


def _without_prior(plan: AgentPlan) -> AgentPlan:
    """An outside actor explores with the agent's own noise: an action prior would move it as the policy would not."""
    if plan.prior is None:
        return plan
    return replace(plan, settings=replace(plan.settings, prior=None), prior=None)  # type: ignore[call-arg]


def _id_of(file: bytes) -> int:
    """A number that an int64 holds."""
    return int.from_bytes(hashlib.blake2b(file, digest_size=8).digest()) >> 1
