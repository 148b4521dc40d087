"""Reading what the shards hold, with no draw."""

from __future__ import annotations

from typing import Any

import numpy as np

from distreplay.errors import InputError
from distreplay.replay.client.sampler import scatter
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.spec import Spec
from distreplay.replay.storage.rows import Columns
from distreplay.replay.storage.shard import DrawRequest, Shard, Totals


def transitions(client: ShardClient, spec: Spec, keys: np.ndarray) -> Columns:
    """Fetch the transitions that start at `keys`, with their priorities and their probability of being drawn."""
    if keys.ndim != 1:
        raise InputError(f"keys must have shape (N,), not {keys.shape}.")
    routes = client.route(keys) or {0: keys}
    with client.lock:
        calls = client.broadcast(Shard.totals, DrawRequest(spec.priority_name()))
        replies = [client.handles[shard].call(Shard.get, keys[mine]) for shard, mine in routes.items()]
        columns = scatter([reply.result() for reply in replies], list(routes.values()))
        masses = [totals.mass for totals in client.receive_all(calls, Totals())]
    own, demos = sum(masses[: client.shards]), sum(masses[client.shards :])
    share = spec.demo_share if own and demos else float(bool(demos))
    for shard, mine in routes.items():
        part, mass = (share, demos) if shard == client.demos else (1 - share, own)
        columns["probability"][mine] *= part / mass if mass else 0
    return columns


def stats(client: ShardClient, capacity: int) -> dict[str, Any]:
    with client.lock:
        each = client.ask(Shard.stats)
    totals = {name: sum(shard[name] for shard in each) for name in each[0] if name != "age_sum"}
    demos = sum(shard["size"] for shard in each[client.shards :])
    return {**totals, "capacity": capacity, "demonstrations": demos, "shards": each[: client.shards]}
