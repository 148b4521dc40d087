"""Typed calls to an object that may be in this process or in another. Only the runtime knows which."""

from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Answer = TypeVar("Answer", covariant=True)
Target = TypeVar("Target", covariant=True)


class Reply(Protocol[Answer]):
    """The answer to one call, which may not have come yet."""

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the answer has come, waiting up to `timeout` seconds for it."""

    def result(self) -> Answer:
        """Wait for the answer. Raises what the call raised, or `ActorLost`."""

    def then(self, callback: Callable[[], None]) -> None:
        """Call back, on any thread, once the answer has come."""


class ActorHandle(Protocol[Target]):
    """Calls an object's methods, in order: `shard.call(Shard.push, block)`."""

    remote: bool

    def call(self, method: Callable[Concatenate[Target, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]: ...


class Answered(Generic[T]):
    """A reply that is already there."""

    __slots__ = ("_value",)

    def __init__(self, value: T) -> None:
        self._value = value

    def wait(self, timeout: float | None = None) -> bool:
        return True

    def result(self) -> T:
        return self._value

    def then(self, callback: Callable[[], None]) -> None:
        callback()


class LocalHandle(Generic[Target]):
    """Runs each call at once in this process, so it also raises at once."""

    remote = False

    def __init__(self, target: Target) -> None:
        self.target = target

    def call(self, method: Callable[Concatenate[Target, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]:
        return Answered(getattr(self.target, method.__name__)(*args, **kwargs))
