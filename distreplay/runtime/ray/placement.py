"""What each role asks Ray for, and whether some nodes can give it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distreplay.config.sections import RoleResources
from distreplay.core.errors import InputError
from distreplay.core.machine import format_bytes
from distreplay.runtime.process_needs import ProcessNeeds

# Labels of nodes.
MARKET = "ray.io/market-type"
AUTOSCALING = "distreplay/autoscaling"
_WAYS_OUT = {
    "learner": "Lower learner.count or learner.threads, or change runtime.resources.learner",
    "shard": "Lower replay.capacity or replay.shards, or change runtime.resources.shard",
    "worker": "Lower workers.count or workers.threads, or change runtime.resources.worker",
}


@dataclass(frozen=True)
class Node:
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Demand:
    """The resources and node labels that one actor asks Ray for."""

    resources: dict[str, float]  # by Ray's names
    labels: dict[str, str]  # as Ray's selectors: x, !x, in(x,y) or !in(x,y)

    def options(self) -> dict[str, Any]:
        custom = dict(self.resources)
        named = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
        memory = {"memory": int(custom.pop("memory"))} if "memory" in custom else {}
        return {**named, **memory, "resources": custom, "label_selector": dict(self.labels)}

    def allows(self, node: Node) -> bool:
        for key, wanted in self.labels.items():
            listed = re.fullmatch(r"!?in\((.*)\)", wanted)
            values = [value.strip() for value in listed[1].split(",")] if listed else [wanted.removeprefix("!")]
            if (node.labels.get(key) in values) == wanted.startswith("!"):
                return False
        return True

    def __str__(self) -> str:
        where = ", ".join(f"{key}={value}" for key, value in self.labels.items())
        return (_amounts(self.resources) or "no resources") + (f", on a node with {where}" if where else "")


def nodes_of(table: Sequence[Mapping[str, Any]]) -> list[Node]:
    """Return the live nodes of the table that `ray.nodes()` gives."""
    return [Node(row["Resources"], row.get("Labels", {})) for row in table if row["Alive"]]


def scales_up(nodes: Sequence[Node]) -> bool:
    return any(node.labels.get(AUTOSCALING) == "true" for node in nodes)


def demands(needs: ProcessNeeds, nodes: Sequence[Node], on_cluster: bool = True) -> dict[str, Demand]:
    """Return what one actor of each role asks for. On one machine that is only GPUs, as the actors share its cores."""
    config = needs.config
    gpus = needs.gpu_shares(sum(node.resources.get("GPU", 0) for node in nodes), on_cluster)
    found = {}
    for role in needs.counts:
        if role == "ingest":  # it must fit on the driver's node, which often offers Ray nothing
            found[role] = Demand({}, {})
            continue
        own: RoleResources = getattr(config.runtime.resources, role)
        resources = {"GPU": gpus.get(role, 0) if own.gpus is None else own.gpus}
        labels = {}
        if on_cluster:
            memory = needs.reserved_bytes(role)
            resources["CPU"] = needs.threads(role) if own.cpus is None else own.cpus
            resources["memory"] = memory if own.memory is None else own.memory
            resources |= own.custom
            labels = ({MARKET: "!spot"} if role in ("shard", "learner") else {}) if own.labels is None else own.labels
        found[role] = Demand({name: amount for name, amount in resources.items() if amount}, dict(labels))
    return found


def compare(needs: ProcessNeeds, nodes: Sequence[Node], address: str) -> str | None:
    """Return None if the run fits. If not, say what a cluster that scales up still lacks, and refuse any other."""
    if (found := _shortfall(needs, nodes, f"the cluster at {address}")) is None:
        return None
    if needs.config.runtime.wait_for_nodes or scales_up(nodes):
        return found[0]
    raise InputError(
        f"{found[0]} {found[1]}, or add nodes. If the cluster scales up, set runtime.wait_for_nodes=true, or label "
        f"its head {AUTOSCALING}=true."
    )


def require_gpus(needs: ProcessNeeds, nodes: Sequence[Node]) -> None:
    """Refuse a run on one machine that needs more GPUs than it has."""
    device = needs.config.learner.device
    wanted = demands(needs, nodes, on_cluster=False)
    if needs.labels_on_gpu and device.partition(":")[2] not in ("", "0"):
        raise InputError(f"learner.device is {device}, but with reward.device=cuda Ray deals the GPUs out. Write cuda.")
    if needs.acts_on_gpu and ":" in device and device != "cuda:0":
        raise InputError(
            f"learner.device is {device}, but with workers.device=cuda Ray deals the GPUs out. Write cuda."
        )
    if (need := _total(needs, wanted, "GPU")) > (has := sum(node.resources.get("GPU", 0) for node in nodes)) + 1e-6:
        raise InputError(
            f"This run needs {_amounts({'GPU': need})}, but this machine has {has:g}. Lower learner.count, or set "
            f"{'workers' if needs.acts_on_gpu else 'reward'}.device=cpu."
        )


def _total(needs: ProcessNeeds, wanted: Mapping[str, Demand], name: str) -> float:
    amounts = {role: demand.resources.get(name, 0) for role, demand in wanted.items()}
    if name == "GPU":
        return needs.gpus_for(amounts)
    return sum(amounts[role] * count for role, count in needs.processes.items())


def _shortfall(needs: ProcessNeeds, nodes: Sequence[Node], where: str) -> tuple[str, str] | None:
    """Place the actors in the order in which they start. If they do not fit, return why and what to change."""
    wanted = demands(needs, nodes)
    for name in ("GPU", "CPU"):
        need = _total(needs, wanted, name)
        if need > (has := sum(node.resources.get(name, 0) for node in nodes)) + 1e-6:
            way_out = "Lower workers.count or replay.shards"
            if name == "GPU":
                section = "workers" if needs.acts_on_gpu else "learner" if needs.needs_gpu else "reward"
                way_out = f"Set {section}.device=cpu"
            return f"This run needs {_amounts({name: need})}, but {where} has {has:g}.", way_out
    free = [dict(node.resources) for node in nodes]
    for role, count in needs.processes.items():
        demand = wanted[role]
        allowed = [left for left, node in zip(free, nodes, strict=True) if demand.allows(node)]
        for placed in range(count):
            fits = (left for left in allowed if all(left.get(k, 0) + 1e-6 >= v for k, v in demand.resources.items()))
            if (left := min(fits, key=lambda left: left.get("GPU", 0), default=None)) is None:
                has_each = "; ".join(_amounts({k: n.resources.get(k, 0) for k in demand.resources}) for n in nodes[:8])
                return (
                    f"This run needs {count} × {role} with {demand}, but {where} has room for {placed}. Its nodes "
                    f"have: {has_each}."
                ), _way_out(needs, role)
            left.update({name: left[name] - amount for name, amount in demand.resources.items()})
    return None


def _way_out(needs: ProcessNeeds, role: str) -> str:
    if role == "learner" and needs.config.replay.on_learner:
        return "Lower replay.capacity, learner.count or learner.threads, or change runtime.resources.learner"
    return _WAYS_OUT.get(role, f"Change runtime.resources.{role}")


def _amounts(resources: Mapping[str, float]) -> str:
    def one(name: str, amount: float) -> str:
        if name == "memory":
            return f"{format_bytes(amount)} of memory"
        return f"{amount:g} {name}{'s' * (name in ('CPU', 'GPU') and amount != 1)}"

    return ", ".join(one(name, amount) for name, amount in resources.items())
