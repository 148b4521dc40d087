"""What every actor is: a host that creates one object when it is told to, and then passes calls on to it."""

import os
import pkgutil
import socket
import threading
from collections.abc import Callable
from typing import Any, Concatenate, Generic, Protocol, TypeVar

from distreplay.core.errors import explained
from distreplay.core.rpc import ActorHandle, Answered, P, Reply, T, Target
from distreplay.core.variables import safe_to_show

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")

Place = dict[str, Any]  # `host` and `pid`, and on Ray `node` and `ip`
Hosted = TypeVar("Hosted")


class HostHandle(ActorHandle[Hosted], Protocol[Hosted]):
    """The handle that an actor's owner has. The serial runtime and Ray each implement it."""

    def locate(self, preload: str | None = None) -> Reply[Place]: ...

    def create(self, build: Callable[P, Hosted], /, *args: P.args, **kwargs: P.kwargs) -> Reply[None]: ...

    def share(self, method: Callable[[Hosted], tuple[T, T]]) -> Reply[tuple[Reply[T], Reply[T]]]:
        """Call a method whose two results are for other actors to read. The caller gets only references to them."""

    def guest(self, role: str, index: int) -> "HostHandle[Any]":
        """Return the handle of a further actor in this one's process. Calls to all that are there take turns."""

    def nearby(self) -> ActorHandle[Hosted]:
        """Return a handle for the actors in the same process, whose calls go straight to the object."""

    def close(self) -> None:
        """End the actor, and any guests."""


class Host:
    """Any error leaves it as an `InputError` or a `RunError`, which can cross processes whatever the user raised."""

    def __init__(self, role: str) -> None:
        self._who = f"The {role}"
        self.target: Any = None

    def locate(self, preload: str | None = None) -> Place:
        """Say where this is. `preload` is a name to import, so that all actors import their code at the same time."""
        if preload:
            self._run(pkgutil.resolve_name, preload)
        return {"host": socket.gethostname(), "pid": os.getpid()}

    def create(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.target = self._run(build, *args, **kwargs)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(getattr(self.target, method), *args, **kwargs)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            clear = explained(error, self._who)
            if replacement := safe_to_show(clear):  # only this process knows what its own variables hold
                raise replacement from None
            if clear is error:
                raise
            raise clear from error


class SerialHandle(Generic[Target]):
    """An actor in this process. Each call runs at once, so it also raises at once.

    Calls take turns, as the journal's threads make them too.
    """

    remote = False

    def __init__(self, role: str) -> None:
        self._host, self._lock = Host(role), threading.Lock()

    def locate(self, preload: str | None = None) -> Reply[Place]:
        return Answered(self._host.locate(preload))

    def create(self, build: Callable[P, Target], /, *args: P.args, **kwargs: P.kwargs) -> Reply[None]:
        self._host.create(build, *args, **kwargs)
        return Answered(None)

    def call(self, method: Callable[Concatenate[Target, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]:
        with self._lock:
            return Answered(self._host.call(method.__name__, *args, **kwargs))

    def share(self, method: Callable[[Target], tuple[T, T]]) -> Reply[tuple[Reply[T], Reply[T]]]:
        first, second = self._host.call(method.__name__)
        return Answered((Answered(first), Answered(second)))

    def guest(self, role: str, index: int) -> HostHandle[Any]:
        return SerialHandle(role)

    def nearby(self) -> ActorHandle[Target]:
        return self

    def close(self) -> None:
        self._host.target = None
