"""Where a run's actors live: in this process, on a private Ray, or on a cluster."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

from distreplay.checks.exclusive import Keeper, LocalKeeper
from distreplay.config.schema import Config
from distreplay.core.errors import InputError
from distreplay.core.rpc import Answered, Reply, T
from distreplay.runtime.host import HostHandle, SerialHandle
from distreplay.runtime.jobs.packaging import runtime_env
from distreplay.runtime.needs import Needs
from distreplay.runtime.process_needs import ProcessNeeds
from distreplay.runtime.ray.forkserver import fork_server_for
from distreplay.runtime.ray.joining import join, session
from distreplay.runtime.ray.keeper import RayKeeper, keeping_role
from distreplay.runtime.ray.local_cluster import LocalCluster, object_store_size
from distreplay.runtime.ray.node_health import NodeHealth
from distreplay.runtime.ray.placement import compare, demands, nodes_of, require_gpus, scales_up
from distreplay.runtime.roles import Role

TOKEN_BYTES = 1_000_000  # of memory, so that a replacement asks Ray for something


class Backend(Protocol):
    remote: bool
    on_cluster: bool
    nodes: NodeHealth
    learner_device: str
    lack: str | None  # what a cluster that scales up does not have yet

    def spawn(self, role: Role, replacement: bool) -> HostHandle[Any]: ...

    def put(self, value: T) -> Reply[T]:
        """Store a value on the driver's node, from which each other node fetches it once."""

    def wants(self, role: Role) -> str:
        """Describe the resources that an actor of this role waits for until it is placed."""

    def close(self) -> None: ...


@contextlib.contextmanager
def opener(config: Config) -> Iterator["Opener"]:
    """Yield what opens the backend, and close that afterwards.

    Enter it before the run's checks, so that the fork server imports torch while they run.
    """
    with contextlib.ExitStack() as stack:
        yield Opener(config, stack.enter_context(fork_server_for(config)), stack)


class Opener:
    """`keeper` is the process in which the checks build an exclusive env. For that, Ray starts before them."""

    def __init__(self, config: Config, python: str | None, stack: contextlib.ExitStack) -> None:
        self._python = python
        self._stack = stack
        self._early: OnRay | None = None
        self.keeper: Keeper = LocalKeeper(for_a_run=True)
        if config.env.is_exclusive and config.runtime.mode != "serial":
            self._early = stack.enter_context(contextlib.closing(OnRay(ProcessNeeds(config), python)))
            self.keeper = self._early.start_keeper(keeping_role(config))
        stack.callback(self.keeper.close)

    def open(self, needs: Needs) -> Backend:
        if self._early:
            self._early.fit(needs)
            return self._early
        backend: Backend = Serial(needs) if needs.config.runtime.mode == "serial" else OnRay(needs, self._python)
        self._stack.callback(backend.close)
        return backend


class Serial:
    """All actors in this process, where each call runs at once."""

    remote = on_cluster = False

    def __init__(self, needs: Needs) -> None:
        self.nodes, self.learner_device = NodeHealth(), needs.setup.config.learner.device
        self.lack: str | None = None

    def spawn(self, role: Role, replacement: bool) -> HostHandle[Any]:
        return SerialHandle(role)

    def put(self, value: T) -> Reply[T]:
        return Answered(value)

    def wants(self, role: Role) -> str:
        return "its turn"

    def close(self) -> None:
        pass


class OnRay:
    """Actors on this process's Ray session, else on the cluster that the config names, else on a private Ray."""

    remote = True

    def __init__(self, needs: ProcessNeeds, python: str | None = None) -> None:
        config = needs.config
        self._keeper: RayKeeper | None = None
        address, self._private = config.runtime.address, None
        self._borrowed = session() is not None
        self._code = config.run.code
        if address and not self._borrowed:
            with runtime_env(config) as shipped:
                join(address, shipped)
            if shipped:  # another node may have other code at the same path
                self._code = None
        elif not self._borrowed:
            self._private = LocalCluster(
                needs.cpus, object_store_size(config.workers.count, config.stores_on_learners), python
            )
        import ray

        self._driver_node = ray.get_runtime_context().get_node_id()
        nodes = nodes_of(ray.nodes())
        self.on_cluster = address is not None or len(nodes) > 1 or scales_up(nodes)
        self.nodes = NodeHealth(ray.nodes if self.on_cluster else None)
        try:
            self.fit(needs)
        except InputError:
            self.close()
            raise

    def fit(self, needs: ProcessNeeds) -> None:
        """Work out what each role asks for, and refuse a run that the nodes cannot hold."""
        import ray

        config = needs.config
        nodes = nodes_of(ray.nodes())
        self._needs = needs
        self._demands = demands(needs, nodes, self.on_cluster)
        self.learner_device = config.learner.device
        if "GPU" not in self._demands["learner"].resources and not needs.needs_gpu:
            self.learner_device = "cpu"  # a GPU that Ray has not handed over may be someone else's
        elif self.on_cluster and needs.needs_gpu:
            self.learner_device = "cuda"
        self.lack = compare(needs, nodes, ray.get_runtime_context().gcs_address) if self.on_cluster else None
        if not self.on_cluster:
            require_gpus(needs, nodes)

    def start_keeper(self, role: Role) -> RayKeeper:
        """Start the process of a role's first actor ahead of the run."""
        self._keeper = RayKeeper(role, self.spawn(role, replacement=False))
        return self._keeper

    def spawn(self, role: Role, replacement: bool) -> HostHandle[Any]:
        from distreplay.runtime.ray.actor_handles import spawn

        if self._keeper and role is self._keeper.role and (kept := self._keeper.hand_over()):
            return kept
        demand = self._demands[role]
        if role is Role.INGEST:  # `ingest.host`, the certificate and the run's folder are of the driver's machine
            demand = replace(demand, labels={"ray.io/node-id": self._driver_node})
        elif replacement and role is not Role.WORKER and self.on_cluster:
            # By now the workers may hold every CPU. And Ray hands an actor that asks for nothing to a random node,
            # though that be the lost one.
            demand = replace(demand, resources={"memory": TOKEN_BYTES, **demand.resources, "CPU": 0})
        options = demand.options()
        if self.nodes.away:
            options["label_selector"].setdefault("ray.io/node-id", f"!in({','.join(sorted(self.nodes.away))})")
        numbered = role is Role.LEARNER and ":" in self.learner_device
        return spawn(role, self._needs.threads(role), self._code, all_gpus=numbered, **options)

    def put(self, value: T) -> Reply[T]:
        from distreplay.runtime.ray.actor_handles import RayReply

        return RayReply(sys.modules["ray"].put(value))

    def wants(self, role: Role) -> str:
        return str(self._demands[role]) if self.on_cluster else "a process"

    def close(self) -> None:
        if self._private:
            self._private.close()
        elif not self._borrowed:
            sys.modules["ray"].shutdown()
