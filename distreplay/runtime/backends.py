"""Where a run's actors live: in this process, on an embedded Ray, or on a cluster."""

from __future__ import annotations

import logging
import math
import socket
from typing import Any, Protocol

from distreplay.calls import Answered, Link, Reply
from distreplay.errors import InputError
from distreplay.machine import format_bytes
from distreplay.runtime.embedded import OBJECT_STORE_BYTES, EmbeddedRay, keeping_sigterm_handler
from distreplay.runtime.host import Host
from distreplay.runtime.needs import Needs

SLICE_SECONDS = 0.25


class Backend(Protocol):
    remote: bool
    slice_seconds: float  # how long one call may work before it reports

    def spawn(self, role: str) -> Link: ...

    def forward(self, reply: Reply) -> Any:
        """An argument that stands for a reply's answer."""

    def close(self) -> None: ...


def open_backend(needs: Needs) -> Backend:
    return Serial() if needs.setup.config.runtime.mode == "serial" else OnRay(needs)


class _InProcess:
    remote = False

    def __init__(self, role: str) -> None:
        self.host = Host(role, own_process=False)

    def call(self, method: str, *args: Any) -> Reply:
        return Answered(self.host.call(method, *args))

    def close(self) -> None:
        getattr(self.host.target, "close", lambda: None)()


class Serial:
    """Calls run at once, and none is cut short by the clock: so a run follows from its seed alone."""

    remote = False
    slice_seconds = math.inf

    def spawn(self, role: str) -> Link:
        return _InProcess(role)

    def forward(self, reply: Reply) -> Any:
        return reply.result()

    def close(self) -> None:
        pass


class OnRay:
    remote = True
    slice_seconds = SLICE_SECONDS

    def __init__(self, needs: Needs) -> None:
        self._needs, config = needs, needs.setup.config
        self._address = config.runtime.address
        self._embedded = None
        if self._address is None:
            self._embedded = EmbeddedRay(needs.cpus, OBJECT_STORE_BYTES + config.workers.count * 20_000_000)
        else:
            _connect(self._address)
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        has_gpu = any(node.get("GPU", 0) >= 1 for node in nodes)
        # On this machine, `cuda:N` picks among all its GPUs. A cluster hands the learner one.
        gpus = sum(node.get("GPU", 0) for node in nodes) if self._embedded else 1
        self._gpus: dict[str, float] = {
            "learner": gpus if needs.needs_gpu else int(has_gpu and config.learner.device == "auto")
        }
        if needs.labels_on_gpu:  # the labellers share one GPU: the learner's, unless another is left
            alone = sum(node.get("GPU", 0) for node in nodes) > self._gpus["learner"]
            self._gpus["labeller"] = 1000 // (needs.counts["labeller"] + (not alone)) / 1000
            if not alone:
                self._gpus["learner"] = self._gpus["labeller"]
        if self._address is not None and not config.runtime.wait_for_nodes:
            try:
                self._check_cluster(nodes)
            except InputError:
                self.close()
                raise

    def spawn(self, role: str) -> Link:
        from distreplay.runtime.ray_links import spawn

        threads, replay = self._needs.threads(role), self._needs.setup.replay
        resources: dict[str, Any] = {"num_cpus": threads, "num_gpus": self._gpus.get(role, 0)}
        if role == "shard" and self._address is not None:
            resources["memory"] = replay.bytes // replay.shards
        return spawn(role, threads, **resources)

    def forward(self, reply: Reply) -> Any:
        """Ray fetches it while the receiver is still busy with its call before."""
        return reply.ref  # type: ignore[attr-defined]

    def close(self) -> None:
        import ray

        if self._embedded:
            self._embedded.close()
        else:
            ray.shutdown()

    def _check_cluster(self, nodes: list[dict[str, float]]) -> None:
        needs, replay = self._needs, self._needs.setup.replay
        cpus, shard = [node.get("CPU", 0) for node in nodes], replay.bytes // replay.shards
        widest = max(needs.threads("learner"), needs.threads("worker"))
        memory = [node.get("memory", 0) for node in nodes]
        if sum(cpus) < needs.cpus:
            lack = f"{needs.cpus} CPUs", f"{sum(cpus):g}", "Lower workers.count or replay.shards"
        elif max(cpus) < widest:
            lack = f"{widest} CPUs on one node", f"at most {max(cpus):g} on one", "Lower the threads"
        elif (needs.needs_gpu or needs.labels_on_gpu) and not any(node.get("GPU", 0) >= 1 for node in nodes):
            lack = "1 GPU", "0", f"Set {'learner' if needs.needs_gpu else 'reward'}.device=cpu"
        elif sum(free // max(shard, 1) for free in memory) < replay.stores:
            has = " + ".join(map(format_bytes, memory))
            lack = (
                f"{format_bytes(shard)} of memory for each of {replay.stores} shards",
                has,
                "Lower replay.capacity",
            )
        else:
            return
        raise InputError(
            f"This run needs {lack[0]}, but the cluster at {self._address} has {lack[1]}. {lack[2]}, or add "
            "nodes. If the cluster scales up, set runtime.wait_for_nodes=true."
        )


def _connect(address: str) -> None:
    way_out = "Give the address that `ray start --head` printed, or remove runtime.address for an embedded Ray."
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535 or "/" in host:
            raise InputError(f"runtime.address must be host:port or auto, not {address!r}. {way_out}")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()  # Ray would retry for minutes
        except OSError as error:
            raise InputError(f"runtime.address: nothing answers at {address} ({error}). {way_out}") from None
    import ray

    try:
        with keeping_sigterm_handler():
            ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"runtime.address: cannot join {address}: {error} {way_out}") from None
