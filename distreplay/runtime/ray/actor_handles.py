"""Ray actors behind the product's own handles, and Ray's errors as the product's own."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, Generic

import ray
from ray.exceptions import RayError, RayTaskError

from distreplay.core.errors import ActorLost, InputError, RunError
from distreplay.core.imports import look_in
from distreplay.core.rpc import ActorHandle, Answered, P, Reply, T, Target
from distreplay.runtime.host import THREAD_VARIABLES, Host, HostHandle, Place
from distreplay.runtime.ray import compat
from distreplay.runtime.ray.small_arrays import inline_small_arrays
from distreplay.runtime.signals import ignore_held_signals

# Up to here an answer is cheaper within the call's reply than through the object store. Ray's own limit is 100 kB.
INLINE_BYTES = 800_000
_TITLES = {"shard": "ReplayShard", "worker": "RolloutWorker"}
_OWNER = "owner"
_hosts: dict[str, Host] = {}  # in this process: that of the Ray actor as `_OWNER`, and its guests by their names


class RayReply(Generic[T]):
    """The pending answer of a call. Another actor that is given it reads the answer straight from the object store."""

    def __init__(self, ref: Any) -> None:
        self._ref = ref
        self._future: Future | None = None

    def wait(self, timeout: float | None = None) -> bool:
        if self._future is not None and (timeout == 0 or self._future.done()):
            return self._future.done()
        return bool(ray.wait([self._ref], timeout=timeout)[0])

    def result(self) -> T:
        try:
            return ray.get(self._ref) if self._future is None else self._future.result()
        except RayTaskError as error:
            if isinstance(error.cause, InputError | RunError):
                raise type(error.cause)(*error.cause.args) from None
            raise RunError(str(error)) from None  # such as an argument that the actor could not unpickle
        except RayError as error:  # it died, could not start or be placed, or its answer went with its node
            lines = str(error).strip().splitlines() or [type(error).__name__]
            raise ActorLost(lines[-1].strip()[:400]) from None

    def then(self, callback: Callable[[], None]) -> None:
        self._future = self._ref.future()
        self._future.add_done_callback(lambda _: callback())


class _Shared(RayReply[T]):
    """A reply that waits for its call to succeed, and then returns `references` to the results in the object store."""

    def __init__(self, done: Any, references: T) -> None:
        super().__init__(done)
        self._references = references

    def result(self) -> T:
        super().result()
        return self._references


class RayHandle(Generic[Target]):
    remote = True

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def locate(self, preload: str | None = None) -> Reply[Place]:
        return RayReply(self._actor.locate.remote(preload))

    def create(self, build: Callable[P, Target], /, *args: P.args, **kwargs: P.kwargs) -> Reply[None]:
        return RayReply(self._actor.create.remote(build, *args, **kwargs))

    def call(self, method: Callable[Concatenate[Target, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]:
        return RayReply(self._actor.apply.remote(inline_small_arrays((method.__name__, args, kwargs))))

    def share(self, method: Callable[[Target], tuple[T, T]]) -> Reply[tuple[Reply[T], Reply[T]]]:
        done, first, second = self._actor.share.options(num_returns=3).remote(method.__name__)
        return _Shared(done, (RayReply(first), RayReply(second)))

    def guest(self, role: str, index: int) -> HostHandle[Any]:
        return _GuestHandle(self._actor, str(role), f"{role} {index}")

    def nearby(self) -> ActorHandle[Target]:
        return _Nearby(_OWNER)

    def close(self) -> None:
        if ray.is_initialized():
            ray.kill(self._actor)


class _GuestHandle(RayHandle[Target]):
    """An actor in another's process. That has one thread, so each caller's calls still keep their order."""

    def __init__(self, actor: Any, role: str, name: str) -> None:
        super().__init__(actor)
        self._role = role
        self._name = name

    def create(self, build: Callable[P, Target], /, *args: P.args, **kwargs: P.kwargs) -> Reply[None]:
        return RayReply(self._actor.create_guest.remote(self._role, self._name, (build, args, kwargs)))

    def call(self, method: Callable[Concatenate[Target, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]:
        call = self._name, method.__name__, args, kwargs
        return RayReply(self._actor.apply_to_guest.remote(inline_small_arrays(call)))

    def nearby(self) -> ActorHandle[Target]:
        return _Nearby(self._name)

    def close(self) -> None:
        """It ends with the process."""


class _Nearby(Generic[Target]):
    """Calls an actor of the process that it is sent to. Each call runs at once, so it also raises at once."""

    remote = False

    def __init__(self, name: str) -> None:
        self._name = name

    def call(self, method: Callable[Concatenate[Target, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]:
        return Answered(_hosts[self._name].call(method.__name__, *args, **kwargs))


class _RayHost(Host):
    def __init__(self, role: str, code: Path | None) -> None:
        super().__init__(role)
        look_in(code)
        ignore_held_signals()
        _hosts[_OWNER] = self

    def locate(self, preload: str | None = None) -> Place:
        node = {"node": ray.get_runtime_context().get_node_id(), "ip": ray.util.get_node_ip_address()}
        return super().locate(preload) | node

    def apply(self, call: tuple[str, tuple[Any, ...], dict[str, Any]]) -> Any:
        """Run a call that came as one argument, as Ray has a cost for each."""
        return inline_small_arrays(self.call(call[0], *call[1], **call[2]))

    def share(self, method: str) -> tuple[Any, ...]:
        return None, *self.call(method)

    def create_guest(self, role: str, name: str, call: tuple[Callable[..., Any], Any, Any]) -> None:
        build, args, kwargs = call
        _hosts[name] = Host(role)
        _hosts[name].create(build, *args, **kwargs)

    def apply_to_guest(self, call: tuple[str, str, tuple[Any, ...], dict[str, Any]]) -> Any:
        name, method, args, kwargs = call
        return inline_small_arrays(_hosts[name].call(method, *args, **kwargs))


def spawn(
    role: str, threads: int = 1, code: Path | None = None, all_gpus: bool = False, **resources: Any
) -> RayHandle[Any]:
    """Start an empty host. Ray never restarts it: its owner decides what a replacement starts from.

    With `all_gpus` it sees the machine's GPUs under the machine's numbers. Ray lists an actor's GPUs in no fixed order.
    """
    variables = dict.fromkeys(THREAD_VARIABLES, str(threads))
    if all_gpus:
        variables[compat.KEEP_GPUS_VARIABLE] = "1"
    options = {"runtime_env": {"env_vars": variables}, "enable_task_events": False, **resources}
    if role == "shard":
        variables[compat.INLINE_LIMIT_VARIABLE] = str(INLINE_BYTES)
        options["scheduling_strategy"] = "SPREAD"
    return RayHandle(_actor_class(role).options(**options).remote(str(role), code))


@cache
def _actor_class(role: str) -> Any:
    """Each role has its own class, as the class's name is what `ps` and Ray's dashboard show."""
    return ray.remote(type(_TITLES.get(role, role.title()), (_RayHost,), {}))
