"""Which of a cluster's nodes the driver can reach. Ray takes up to a minute to give one up."""

import socket
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

PROBE_SECONDS = 3.0


class NodeHealth:
    """`table` is `ray.nodes`. With none there is one machine, which cannot be lost."""

    def __init__(self, table: Callable[[], Sequence[Mapping[str, Any]]] | None = None) -> None:
        self._table = table
        self._probes = ThreadPoolExecutor(64, "probe")
        self._again: dict[str, Future[bool]] = {}
        self.away: frozenset[str] = frozenset()  # unreachable, but alive for all that Ray knows
        self._dead = 0
        self._noticed = 0.0
        self._alive()

    def lost(self, ids: Collection[str]) -> set[str]:
        """Those of the nodes that are dead or cannot be reached. It waits for at most one probe's time."""
        if not ids or self._table is None:
            return set()
        alive = self._alive()
        asked = {node: self._probes.submit(_answers, alive[node]) for node in set(ids) - self.away if node in alive}
        self.away |= {node for node, probe in asked.items() if not probe.result()}
        return {node for node in ids if node in self.away or node not in alive}

    def any_died_since(self, moment: float) -> bool:
        """As far as the driver has noticed, which may be later than the death."""
        self._alive()
        return self._noticed > moment

    def look_again(self) -> None:
        """Forget the nodes that have come back, or that Ray has given up. It never waits for a probe."""
        alive = self._alive() if self.away else {}
        for node in self.away:
            probe = self._again.get(node)
            if node not in alive or (probe and probe.done() and probe.result()):
                self.away -= {node}
                self._again.pop(node, None)
            elif probe is None or probe.done():
                self._again[node] = self._probes.submit(_answers, alive[node])

    def _alive(self) -> dict[str, tuple[str, int]]:
        rows = self._table() if self._table else ()
        if (dead := sum(not row["Alive"] for row in rows)) > self._dead:
            self._dead = dead
            self._noticed = time.monotonic()
        return {row["NodeID"]: (row["NodeManagerAddress"], row["NodeManagerPort"]) for row in rows if row["Alive"]}


def _answers(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, PROBE_SECONDS).close()
    except OSError:
        return False
    return True
