"""A handle for a background thread, which must not wait for ever on an actor that has gone silent."""

from collections.abc import Callable
from typing import Concatenate, Generic

from distreplay.core.errors import ActorLost
from distreplay.core.rpc import ActorHandle, P, Reply, T, Target


class WatchedHandle(Generic[Target]):
    """Each call waits for its answer, and raises `ActorLost` once `wanted` returns False."""

    def __init__(self, handle: ActorHandle[Target], wanted: Callable[[], bool]) -> None:
        self._handle, self._wanted, self.remote = handle, wanted, handle.remote

    def call(self, method: Callable[Concatenate[Target, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]:
        reply = self._handle.call(method, *args, **kwargs)
        while self._wanted():
            if reply.wait(0.2):
                return reply
        raise ActorLost("The shard does not answer.")
