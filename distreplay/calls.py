"""Calling an object that may be in this process or in another. Only the runtime knows which."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Reply(Protocol):
    def wait(self, timeout: float | None = None) -> bool:
        """Whether the answer has come, within `timeout` seconds."""

    def result(self) -> Any:
        """The answer. Raises what the call raised, or `ActorLost`."""

    def then(self, callback: Callable[[], None]) -> None:
        """Call back, on any thread, once the answer has come."""


class Link(Protocol):
    """Calls through one link run in the order in which they were made."""

    remote: bool

    def call(self, method: str, *args: Any) -> Reply: ...

    def close(self) -> None:
        """End the object's process."""


class Answered:
    __slots__ = ("_value",)

    def __init__(self, value: Any) -> None:
        self._value = value

    def wait(self, timeout: float | None = None) -> bool:
        return True

    def result(self) -> Any:
        return self._value

    def then(self, callback: Callable[[], None]) -> None:
        callback()


class LocalLink:
    """Runs each call at once, so it also raises at once."""

    remote = False

    def __init__(self, target: Any) -> None:
        self.target = target

    def call(self, method: str, *args: Any) -> Reply:
        return Answered(getattr(self.target, method)(*args))

    def close(self) -> None:
        pass
