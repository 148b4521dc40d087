"""Decides when each actor is started, worked around or replaced. It calls nothing and reads no clock."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Generic, TypeVar

from distreplay.config.schema import Config
from distreplay.core.errors import RunError
from distreplay.runtime.driver.actor_state import Actor, ActorState, Transition
from distreplay.runtime.roles import Role

SILENT_SECONDS = 5.0  # at least, before training goes on without a shard
START_SECONDS = 30.0  # on top of the hang limit, for building networks and compiling kernels
EXPORT_SECONDS = 300.0  # on top of that, for ingest to export the policy
REBUILDS = 4  # times as long as its start took, on top of an evaluator's hang limit
STEADY_SECONDS = 300.0  # a death after this much more than the hang limit starts a new count

A = TypeVar("A", bound=Actor)


class Action(Enum):
    SPAWN = auto()  # end its process, if it has one, and ask for a new one
    CREATE = auto()
    LOAD_SHARDS = auto()  # fill all shards, at the run's start
    RELOAD_SHARD = auto()  # fill a replacement
    JOIN_LEARNERS = auto()
    ANNOUNCE = auto()  # tell those who call this shard or labeller whether they can
    START = auto()  # give it work
    DROP = auto()  # forget its work, as no answer will come


class Supervisor(Generic[A]):
    """Events come in as calls, and `decide` returns what to do about them.

    Only a change of state makes it look at every actor, so an answer costs the same however many there are.
    """

    def __init__(self, config: Config, actors: Sequence[A], on_cluster: bool = False) -> None:
        self._hang_seconds, self._max_restarts = config.workers.hang_seconds, config.run.max_restarts
        self._start_limit = config.workers.start_limit
        self.env_counts = {
            Role.WORKER: config.workers.envs,
            Role.EVALUATOR: config.workers.envs if config.takes_turns else config.eval.side_by_side,
        }
        self._actors, self._on_cluster = actors, on_cluster
        self._of = {role: [actor for actor in actors if actor.role is role] for role in Role}
        self._shards, self._learners = self._of[Role.SHARD], self._of[Role.LEARNER]
        self._own_shards = self._shards[: config.shards]  # without that of the demonstrations
        # On a cluster each group waits until those before have places, or it could take the only ones that suit them.
        others = [*self._shards, *self._of[Role.LABELLER], *self._of[Role.EVALUATOR], *self._of[Role.INGEST]]
        needs_gpus = config.learner.device.startswith("cuda") or config.workers.device != "cpu"
        first = [self._learners, others] if needs_gpus else [[*self._learners, *others]]
        self._groups = deque([*first, self._of[Role.WORKER]])
        self._decisions: list[tuple[Action, A]] = []
        self._changed = True
        self._last_update = -math.inf
        self.serving: set[A] = set()  # the shards and labellers that others are to call
        self.loaded = False  # whether the shards have been filled at the start
        self.recoverable = False  # whether a lost shard has something to come back from; set by the caller

    @property
    def started(self) -> bool:
        """Whether training may go on."""
        return self.loaded and self.recoverable

    @property
    def has_replay(self) -> bool:
        """Whether any shard takes new steps."""
        return any(shard.state is ActorState.READY for shard in self._own_shards)

    def can_do_without(self, shard: A) -> bool:
        """Whether a shard has fallen silent, and not for envs that start beside it, while another takes new steps."""
        return shard.state is ActorState.SILENT and self.has_replay and not self.awaited_start(shard)

    # Events

    def asked(self, actor: A, now: float) -> None:
        if not actor.unanswered:
            actor.heard = now
        actor.unanswered += 1

    def answered(self, actor: A, now: float) -> None:
        if actor.running:
            actor.delays.append(now - actor.heard)
        held_up = actor.household  # their calls may have been waiting behind this one
        if actor.starts_envs:
            actor.start_seconds += now - actor.heard
            held_up = self.falls_with(actor)
        actor.unanswered -= 1
        for other in held_up:
            other.heard = now
        if actor.state is ActorState.SILENT:
            self._move(actor, Transition.WAKE)

    def placed(self, actor: A, node: str) -> None:
        actor.node = node
        self._move(actor, Transition.PLACE)

    def created(self, actor: A, now: float) -> None:
        if actor.role is Role.SHARD or (actor.role is Role.LEARNER and len(self._learners) > 1):
            self._move(actor, Transition.AWAIT_LOAD)
        else:
            self.ready([actor], now)

    def ready(self, actors: Sequence[A], now: float) -> None:
        """Mark shards that have been loaded, or learners that have joined their group, as ready."""
        for actor in actors:
            actor.started = now
            self._move(actor, Transition.START, Action.START)
        self.loaded |= actors[0].role is Role.SHARD

    def updated(self, now: float) -> None:
        """Record an update, which shows that the learner and the shards have finished compiling."""
        self._last_update = now

    def suspended(self, seconds: float) -> None:
        """Discount a time in which the driver was suspended, so that it does not count as the actors' silence."""
        for actor in self._actors:
            actor.heard += seconds

    def failed(self, actor: A) -> None:
        """Drop an actor whose call raised an error. A running shard or lone learner stays, so that it can be saved."""
        if not (actor.running and (actor.role is Role.SHARD or self._learners == [actor])):
            for other in self._peers(actor):
                self._move(other, Transition.FAIL, Action.DROP)

    def lost(self, actor: A, now: float, cause: str, excused: bool = False, lost_nodes: Collection[str] = ()) -> None:
        """Replace an actor that died or hung, or raise `RunError` if it is not to be replaced.

        An `excused` death is not held against it. A node that is shutting down ends its actors first,
        so earlier deaths on `lost_nodes` are forgiven too. A guest's death is that of its owner.
        """
        actor = actor.owner
        fallen = self.falls_with(actor)
        early = not self.started and any(other.role is Role.SHARD for other in fallen)
        starting = sum(other.start_seconds for other in actor.household)
        if now - actor.born - starting > STEADY_SECONDS + self.limit(actor):
            actor.deaths = []
        if not excused:
            actor.deaths = [node for node in actor.deaths if node not in lost_nodes] + [actor.node]
        if (early and not excused) or len(actor.deaths) > self._max_restarts or actor.state is ActorState.FAILED:
            self.give_up(fallen)
            often = f"{len(actor.deaths)} times in a row, and run.max_restarts is {self._max_restarts}. The last time"
            raise RunError(
                f"{actor.name.capitalize()} died {'while the run was starting' if early else often}: {cause}"
            )
        if early:
            self.loaded = False
            fallen += [other for other in (*self._learners, *self._of[Role.WORKER]) if other.callable]
        self.respawn(fallen, now)

    def give_up(self, actors: Sequence[A]) -> None:
        """Drop actors that are not to be replaced."""
        for actor in actors:
            self._move(actor, Transition.FAIL, Action.DROP)

    def respawn(self, actors: Sequence[A], now: float) -> None:
        """Give the actors new processes. A guest gets its place with its owner, and not by itself."""
        owners = dict.fromkeys(actor for actor in actors if not actor.is_guest)
        for actor in (member for owner in owners for member in owner.household):
            if actor.state is ActorState.FAILED:
                continue
            if actor.state is not ActorState.QUEUED:
                self._decisions.append((Action.DROP, actor))
            actor.replaced |= actor.node is not None
            actor.node, actor.born, actor.unanswered = None, now, 0
            actor.has_stepped = False
            actor.start_seconds = 0.0
            self._move(actor, Transition.SPAWN, Action.SPAWN)

    # Decisions

    def falls_with(self, actor: A) -> list[A]:
        """The actors that are lost with this one's process: those in it, their peers, and those in the peers'."""
        peers = [peer for member in actor.household for peer in self._peers(member)]
        return list(dict.fromkeys(member for peer in peers for member in peer.household))

    def _peers(self, actor: A) -> list[A]:
        """Learners cannot go on without each other. Nor can shards be filled one by one before the run has started."""
        together = actor.role is Role.LEARNER or (actor.role is Role.SHARD and not self.started)
        return list(self._of[actor.role]) if together else [actor]

    def hung(self, now: float) -> list[tuple[A, float]]:
        """Mark the actors that have fallen silent. Returns those that are past their hang limit, with that limit."""
        found = []
        for actor in self._actors:
            if actor.node is None or actor.state is ActorState.FAILED:
                continue
            usual = 4 * max(actor.delays, default=0)
            if actor.state is ActorState.READY and actor.silence(now) > max(usual, SILENT_SECONDS):
                self._move(actor, Transition.FALL_SILENT)
            if actor.unanswered and actor.silence(now) > (limit := self.limit(actor)):
                found.append((actor, limit))
        return found

    def limit(self, actor: A) -> float:
        """The seconds of silence after which an actor counts as hung."""
        if starting := self.awaited_start(actor):
            return self._start_limit(self.env_counts[starting.role])
        limit = self._hang_seconds
        if any(map(self._is_starting, actor.household)):
            limit += START_SECONDS
        if actor.role is Role.INGEST and not actor.running:
            limit += EXPORT_SECONDS
        if actor.role is Role.EVALUATOR:  # it seeds its envs for each round, at which EnvPool builds them again
            limit += REBUILDS * actor.start_seconds
        return limit

    def awaited_start(self, actor: A) -> A | None:
        """The actor whose envs are starting, if it is this one or holds this one up."""
        return next((other for other in self.falls_with(actor) if other.starts_envs), None)

    def decide(self, now: float) -> list[tuple[Action, A]]:
        if self._changed:
            while self._groups and not (self._on_cluster and self._in(ActorState.PLACING, self._actors)):
                self.respawn([actor for actor in self._groups.popleft() if actor.state is ActorState.QUEUED], now)
            self._create()
            self._announce()
            self._load()
            self._changed = False
        decisions, self._decisions = self._decisions, []
        return decisions

    def _is_starting(self, actor: A) -> bool:
        compiling = actor.role in (Role.SHARD, Role.LEARNER) and actor.started > self._last_update
        return compiling or not actor.running

    def _announce(self) -> None:
        """A silent shard is left out only while another can serve, as they may all be slow."""
        others = self._in(ActorState.READY, self._own_shards)
        for actor in (*self._shards, *self._of[Role.LABELLER]):
            serves = actor.state is ActorState.READY if actor.role is Role.SHARD and others else actor.running
            if serves != (actor in self.serving):
                self.serving ^= {actor}
                self._decisions.append((Action.ANNOUNCE, actor))

    def _create(self) -> None:
        """Learners and workers are given handles to the shards and labellers, which must be able to answer by then."""
        labelling = all(labeller.running for labeller in self._of[Role.LABELLER])
        # Nor do workers use up the budget before ingest has first listened.
        listened = all(ingest.running or ingest.replaced for ingest in self._of[Role.INGEST])
        may = {Role.LEARNER: self.loaded, Role.WORKER: self.loaded and labelling and listened}
        for actor in self._in(ActorState.PLACED, self._actors):
            if may.get(actor.role, True) and all(other.running for other in self._called_nearby(actor)):
                self._move(actor, Transition.CREATE, Action.CREATE)

    @staticmethod
    def _called_nearby(actor: A) -> list[A]:
        """The actors in its own process that it calls, and an evaluator, which may reset their env as it is created."""
        of_worker = [Role.SHARD, Role.LEARNER, Role.EVALUATOR]
        called = {Role.LEARNER: [Role.SHARD], Role.WORKER: of_worker}.get(actor.role, [])
        return [other for other in actor.household if other.role in called]

    def _load(self) -> None:
        if self.loaded:
            for shard in self._in(ActorState.CREATED, self._shards):
                self._move(shard, Transition.LOAD, Action.RELOAD_SHARD)
        for group, action in ((self._shards, Action.LOAD_SHARDS), (self._learners, Action.JOIN_LEARNERS)):
            if self._in(ActorState.CREATED, group) == group:
                for actor in group:
                    self._move(actor, Transition.LOAD)
                self._decisions.append((action, group[0]))

    def _move(self, actor: A, transition: Transition, action: Action | None = None) -> None:
        actor.move(transition)
        self._changed = True
        if action:
            self._decisions.append((action, actor))

    @staticmethod
    def _in(state: ActorState, actors: Sequence[A]) -> list[A]:
        return [actor for actor in actors if actor.state is state]
