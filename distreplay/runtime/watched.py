"""Handles for the threads that save shards. They must not wait for ever on an actor that has gone silent."""

from collections import deque
from collections.abc import Callable
from typing import Any, Concatenate, Generic

from distreplay.core.errors import ActorLost
from distreplay.core.rpc import ActorHandle, P, Reply, T, Target
from distreplay.replay.storage.shard import Shard

BLOCKS_AHEAD = 8  # of a save; each takes a segment's room in Ray's object store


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


class ReadAhead:
    """The handle of a shard in a learner's process, for one save at a time. It keeps several `export` calls under way.

    A call there waits for the learner's turn to end. One block for each such wait is less than fast envs make.
    """

    def __init__(self, handle: ActorHandle[Shard]) -> None:
        self._handle = handle
        self.remote = handle.remote
        self._save: tuple[Any, ...] = ()
        self._asked: deque[Reply[Any]] = deque()

    def call(self, method: Callable[Concatenate[Shard, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]:
        if method.__name__ != Shard.export.__name__:
            return self._handle.call(method, *args, **kwargs)
        if args != self._save:
            self._save = args
            self._asked.clear()
        while len(self._asked) < BLOCKS_AHEAD:  # one that comes after the save's last block gives None
            self._asked.append(self._handle.call(method, *args, **kwargs))
        return self._asked.popleft()
