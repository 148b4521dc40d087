"""Where a run's actors live: in this process, on an embedded Ray, or on a cluster."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from distreplay.config.schema import Config
from distreplay.errors import InputError
from distreplay.rpc import ActorHandle, Answered, Reply
from distreplay.runtime.checks.needs import Needs
from distreplay.runtime.host import Host
from distreplay.runtime.jobs.packaging import runtime_env
from distreplay.runtime.ray.forkserver import ForkServer
from distreplay.runtime.ray.joining import join, session
from distreplay.runtime.ray.local_cluster import OBJECT_STORE_BYTES, LocalCluster
from distreplay.runtime.ray.node_health import NodeHealth
from distreplay.runtime.ray.placement import compare, demands, nodes_of, require_gpus, scales_up

SLICE_SECONDS = 0.25
TOKEN_BYTES = 1_000_000


class Backend(Protocol):
    remote: bool
    slice_seconds: float  # how long one call may work before it reports
    on_cluster: bool
    nodes: NodeHealth
    learner_device: str
    lack: str | None  # what a cluster that scales up does not have yet

    def spawn(self, role: str, replacement: bool) -> ActorHandle: ...

    def wants(self, role: str) -> str:
        """What an actor that has no place waits for."""

    def publish(self, value: Any) -> Reply:
        """Keep a value for many actors to read."""

    def forward(self, published: Reply) -> Any:
        """An argument that stands for that value."""

    def close(self) -> None: ...


@contextlib.contextmanager
def opener(config: Config) -> Iterator[Callable[[Needs], Backend]]:
    """Gives the function that opens the backend, and closes that afterwards. Enter it early, as it warms up."""
    with contextlib.ExitStack() as stack:
        python = None
        if config.runtime.mode == "ray" and not config.runtime.address and not session() and sys.platform == "linux":
            python = stack.enter_context(contextlib.closing(ForkServer())).executable

        def open_backend(needs: Needs) -> Backend:
            backend: Backend = Serial(needs) if config.runtime.mode == "serial" else OnRay(needs, python)
            stack.callback(backend.close)
            return backend

        yield open_backend


class _InProcess:
    remote = False

    def __init__(self, role: str) -> None:
        self.host = Host(role, own_process=False)

    def call(self, method: str, *args: Any) -> Reply:
        return Answered(self.host.call(getattr(method, "__name__", method), *args))

    def close(self) -> None:
        getattr(self.host.target, "close", lambda: None)()


class Serial:
    """Calls run at once, and none is cut short by the clock: so a run follows from its seed alone."""

    remote = on_cluster = False
    slice_seconds = math.inf

    def __init__(self, needs: Needs) -> None:
        self.nodes, self.learner_device = NodeHealth(), needs.setup.config.learner.device
        self.lack: str | None = None

    def spawn(self, role: str, replacement: bool) -> ActorHandle:
        return _InProcess(role)

    def wants(self, role: str) -> str:
        return "its turn"

    def publish(self, value: Any) -> Reply:
        return Answered(value)

    def forward(self, published: Reply) -> Any:
        return published.result()

    def close(self) -> None:
        pass


class OnRay:
    """On the session that this process has, else on the cluster that the config names, else on an embedded Ray."""

    remote = True
    slice_seconds = SLICE_SECONDS

    def __init__(self, needs: Needs, python: str | None = None) -> None:
        self._needs, self._python, config = needs, python, needs.setup.config
        address, self._embedded = config.runtime.address, None
        self._borrowed = session() is not None
        self._code = config.run.code
        if address and not self._borrowed:
            join(address, shipped := runtime_env(self._code))
            if shipped:  # another node may have other code at the same path
                self._code = None
        elif not self._borrowed:
            self._embedded = LocalCluster(needs.cpus, OBJECT_STORE_BYTES + config.workers.count * 20_000_000)
        import ray

        nodes = nodes_of(ray.nodes())
        self.on_cluster = address is not None or len(nodes) > 1 or scales_up(nodes)
        self.nodes = NodeHealth(ray.nodes if self.on_cluster else None)
        self._demands = demands(needs, nodes, self.on_cluster)
        self.learner_device = config.learner.device
        if "GPU" not in self._demands["learner"].resources and not needs.needs_gpu:
            self.learner_device = "cpu"  # a GPU that Ray has not handed over may be someone else's
        elif self.on_cluster and needs.needs_gpu:
            self.learner_device = "cuda"
        try:
            self.lack = compare(needs, nodes, ray.get_runtime_context().gcs_address) if self.on_cluster else None
            if not self.on_cluster:
                require_gpus(needs, nodes)
        except InputError:
            self.close()
            raise

    def spawn(self, role: str, replacement: bool) -> ActorHandle:
        from distreplay.runtime.ray.actor_handles import spawn

        demand = self._demands[role]
        if replacement and role != "worker" and self.on_cluster:
            # By now the workers may hold every CPU. And Ray hands an actor that asks for nothing to a random node,
            # though that be the lost one.
            demand = replace(demand, resources={"memory": TOKEN_BYTES, **demand.resources, "CPU": 0})
        options = demand.options()
        if self.nodes.away:
            options["label_selector"].setdefault("ray.io/node-id", f"!in({','.join(sorted(self.nodes.away))})")
        return spawn(role, self._needs.threads(role), self._code, self._python, **options)

    def wants(self, role: str) -> str:
        return str(self._demands[role]) if self.on_cluster else "a process"

    def publish(self, value: Any) -> Reply:
        """Each node fetches it once, however many of its actors read it, and it outlives the learner's node."""
        from distreplay.runtime.ray.actor_handles import put

        return put(value)

    def forward(self, published: Reply) -> Any:
        return published.ref  # type: ignore[attr-defined]

    def close(self) -> None:
        if self._embedded:
            self._embedded.close()
        elif not self._borrowed:
            sys.modules["ray"].shutdown()
