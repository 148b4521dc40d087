"""The states of an actor, and the transitions between them."""

from collections import deque
from enum import Enum, auto
from typing import Any

from distreplay.runtime.roles import Role


class ActorState(Enum):
    QUEUED = auto()  # not asked for yet, as others must get their places first
    PLACING = auto()  # waiting for a process
    PLACED = auto()  # waiting for the actors that it will call
    CREATING = auto()  # building its envs, networks or arrays
    CREATED = auto()  # a shard waits to be loaded, and a learner for the other learners
    LOADING = auto()  # a shard reads the checkpoint, and a learner joins the others
    READY = auto()
    SILENT = auto()  # it was ready, and is taking much longer to answer than it usually does
    FAILED = auto()  # it raised an error or died too often, and is not replaced


class Transition(Enum):
    """A change of state. Its value is the new state, followed by the states that allow the change."""

    SPAWN = ActorState.PLACING, *(state for state in ActorState if state is not ActorState.FAILED)
    PLACE = ActorState.PLACED, ActorState.PLACING
    CREATE = ActorState.CREATING, ActorState.PLACED
    AWAIT_LOAD = ActorState.CREATED, ActorState.CREATING
    LOAD = ActorState.LOADING, ActorState.CREATED
    START = ActorState.READY, ActorState.CREATING, ActorState.LOADING
    FALL_SILENT = ActorState.SILENT, ActorState.READY
    WAKE = ActorState.READY, ActorState.SILENT
    FAIL = ActorState.FAILED, *ActorState


class Actor:
    """One position in a run, such as "worker 3", which successive processes fill."""

    def __init__(self, role: Role, index: int = 0, alone: bool = False) -> None:
        self.role, self.index = role, index
        self.name = str(role) if alone else f"{role} {index}"
        self.state = ActorState.QUEUED
        self.owner: Any = self  # the actor whose process it is in
        self.guests: list[Any] = []  # the other actors in its own process
        self.node: str | None = None  # None until it has a process
        self.replaced = False  # whether an earlier process has filled this position
        self.born = self.started = 0.0  # when its process was asked for, and when it became ready
        self.has_stepped = False  # whether the envs of its present process have taken a step
        self.start_seconds = 0.0  # that they have taken so far to get there
        self.unanswered = 0  # calls
        self.heard = 0.0  # when it last answered, or was called while idle
        self.delays: deque[float] = deque(maxlen=20)  # how long its latest answers took
        self.deaths: list[str | None] = []  # the node of each that came in quick succession

    def move_in(self, owner: "Actor") -> None:
        """Live in the owner's process from now on, and so start and die with it."""
        self.owner = owner
        owner.guests.append(self)

    @property
    def is_guest(self) -> bool:
        return self.owner is not self

    @property
    def household(self) -> list[Any]:
        """All actors in its process, the owner first."""
        return [self.owner, *self.owner.guests]

    def move(self, transition: Transition) -> None:
        target, *sources = transition.value
        assert self.state in sources, f"{self.name} cannot {transition.name} while it is {self.state.name}."
        self.state = target

    @property
    def running(self) -> bool:
        return self.state in (ActorState.READY, ActorState.SILENT)

    @property
    def callable(self) -> bool:
        """Whether the actor's object has been created, so that its methods can be called."""
        return self.running or self.state in (ActorState.CREATING, ActorState.CREATED, ActorState.LOADING)

    @property
    def starts_envs(self) -> bool:
        """Whether it is busy building its envs, or with their first reset or step, in which a simulator may compile."""
        has_envs = self.role in (Role.WORKER, Role.EVALUATOR)
        return has_envs and self.callable and self.unanswered > 0 and not self.has_stepped

    def silence(self, now: float) -> float:
        return now - self.heard if self.unanswered else 0.0
