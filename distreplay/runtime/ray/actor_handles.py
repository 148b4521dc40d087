"""Links to Ray actors."""

from __future__ import annotations

import re
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray import exceptions

from distreplay.errors import ActorLost, InputError, NodeLost, RunError
from distreplay.runtime.host import THREAD_VARIABLES, Host

# Up to here an answer is cheaper within the call's reply than through the object store. Ray's own limit is 100 kB.
INLINE_BYTES = 800_000
_LOST = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.WorkerCrashedError,
    exceptions.OutOfMemoryError,
)
_ON_NODE = re.compile("its node has died|node was (terminated|preempted)")
_TITLES = {
    "shard": "ReplayShard",
    "worker": "RolloutWorker",
}


class RayReply:
    def __init__(self, ref: Any) -> None:
        self.ref = ref
        self._future: Future | None = None

    def wait(self, timeout: float | None = None) -> bool:
        if self._future is not None and (timeout == 0 or self._future.done()):
            return self._future.done()
        return bool(ray.wait([self.ref], timeout=timeout)[0])

    def result(self) -> Any:
        try:
            return ray.get(self.ref) if self._future is None else self._future.result()
        except exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError):
                raise type(error.cause)(*error.cause.args) from None
            if isinstance(error.cause, _LOST):
                raise ActorLost(_cause(error.cause)) from None
            raise RunError(error.traceback_str) from None
        except _LOST as error:
            raise (NodeLost if _ON_NODE.search(str(error)) else ActorLost)(_cause(error)) from None

    def then(self, callback: Callable[[], None]) -> None:
        self._future = self.ref.future()
        self._future.add_done_callback(lambda _: callback())


class RayLink:
    remote = True

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call(self, method: Any, *args: Any) -> RayReply:
        return RayReply(self._actor.call.remote(getattr(method, "__name__", method), *args))

    def close(self) -> None:
        if ray.is_initialized():
            ray.kill(self._actor)


def put(value: Any) -> RayReply:
    return RayReply(ray.put(value))


def spawn(
    role: str, threads: int = 1, code: Path | None = None, python: str | None = None, **resources: Any
) -> RayLink:
    """An empty `Host`. Ray never restarts it: whoever made it decides what its replacement starts from."""
    variables = dict.fromkeys(THREAD_VARIABLES, str(threads))
    if role == "shard":
        variables["RAY_max_direct_call_object_size"] = str(INLINE_BYTES)
    runtime_env = {"env_vars": variables, **({"py_executable": python} if python else {})}
    options = {"runtime_env": runtime_env, "enable_task_events": False, **resources}
    if role == "shard":
        options["scheduling_strategy"] = "SPREAD"
    return RayLink(_actor_class(role).options(**options).remote(role, True, code))


@cache
def _actor_class(role: str) -> Any:
    """A class for each role, as its name is what `ps` and Ray's dashboard show."""
    return ray.remote(type(_TITLES.get(role, role.title()), (Host,), {}))


def _cause(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1][:400] if lines else type(error).__name__
