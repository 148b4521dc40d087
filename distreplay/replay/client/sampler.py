"""Drawing from many shards as from one buffer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distreplay.errors import InputError
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.storage.rows import Columns
from distreplay.replay.storage.shard import Report, Request, Shard

# Two columns carry the weights' ingredients: N·P within the row's own store (demonstrations keep their set
# share of the loss), and the smallest N·P that any row could have had.
RELATIVE, RAREST = "relative", "rarest"


class Bundle:
    """`batches` batches of `size`, asked of the shards in one call each.

    The rows are split among the shards by a multinomial draw on the masses in `reports`, and then shuffled,
    which makes them independent draws from all shards together.
    """

    def __init__(
        self,
        client: ShardClient,
        request: Request,
        reports: Sequence[Report],
        size: int,
        batches: int,
        demo_share: float,
        rng: np.random.Generator,
    ) -> None:
        self._client, self._size, self._batches, self._rng = client, size, batches, rng
        masses = np.array([report.mass * client.is_up(i) for i, report in enumerate(reports)])
        main = masses[: client.shards]
        self._demos = demo_rows(size, demo_share, bool(main.any()), bool(masses[client.shards :].any()))
        self._shares = np.ones(len(masses))
        self._shares[: client.shards] = main / main.sum() if main.any() else 0
        self._counts = np.full(len(masses), self._demos * batches)
        rows = (size - self._demos) * batches
        self._counts[: client.shards] = rng.multinomial(rows, self._shares[: client.shards]) if main.any() else 0
        # A shard with nothing to give is asked too: its answer says when that changes.
        self.calls = [
            client.send(shard, Shard.draw, request, int(count), updates)
            for shard, (count, updates) in enumerate(zip(self._counts, client.take_updates(), strict=True))
        ]

    def merge(self) -> tuple[Columns | None, list[Report]]:
        """The rows, batch after batch, or None if some could not be drawn; and the shards' new reports."""
        client, size = self._client, self._size
        answers = [client.receive(call, (None, Report())) for call in self.calls]
        parts = {shard: part for shard, (part, _) in enumerate(answers) if part is not None}
        reports = [report for _, report in answers]
        asked = np.flatnonzero(self._counts)
        if not len(asked) or len(parts) < len(asked):
            return None, reports

        grid = np.arange(self._batches * size).reshape(self._batches, size)
        own = size - self._demos
        order = np.concatenate((self._rng.permutation(grid[:, :own].ravel()), grid[:, own:].ravel()))
        places = np.split(order, np.cumsum(self._counts[asked])[:-1])
        held = sum(report.size for report in reports[: client.shards])
        sizes = [held] * client.shards + [report.size for report in reports[client.shards :]]
        for shard in asked:
            within = parts[shard]["probability"] * self._shares[shard]
            of_batch = (self._demos if shard == client.demos else own) / size
            parts[shard] = {**parts[shard], "probability": within * of_batch, RELATIVE: within * sizes[shard]}
        columns = scatter([parts[shard] for shard in asked], places)
        possible = zip(reports, self._shares, sizes, strict=True)
        rarest = min(r.least / r.mass * share * n for r, share, n in possible if r.mass and share)
        columns[RAREST] = np.full(grid.size, rarest)
        return columns, reports


def demo_rows(size: int, share: float, has_own: bool, has_demos: bool) -> int:
    """How many rows of a batch are demonstrations. An empty store leaves its share to the other."""
    if not has_demos:
        return 0
    return round(size * share) if has_own else size


def scatter(parts: Sequence[Columns], places: Sequence[np.ndarray]) -> Columns:
    """Put each part's rows at its places, in new arrays."""
    order = np.empty(sum(map(len, places)), np.int64)
    order[np.concatenate(places)] = np.arange(len(order))
    columns = {}
    for name, first in parts[0].items():
        if first[:1].nbytes < 512:  # `take` moves short rows several times faster than an assignment does
            columns[name] = np.concatenate([part[name] for part in parts]).take(order, 0)
        else:
            columns[name] = np.empty((len(order), *first.shape[1:]), first.dtype)
            for part, place in zip(parts, places, strict=True):
                columns[name][place] = part[name]
    return columns


def draw_episodes(client: ShardClient, by: str | None, count: int, demo_share: float) -> Columns | None:
    """Whole episodes without repeats; None if one was evicted while they were fetched.

    `probability` is an episode's chance of being the first drawn from its store.
    """
    answers = [client.receive(call, None) for call in client.broadcast(Shard.race, by, count)]
    stores = [[a for a in group if a] for group in (answers[: client.shards], answers[client.shards :])]
    own, demos = (sum(len(entries["key"]) for entries, _ in store) for store in stores)
    if own + demos < count:
        raise InputError(f"{count} different episodes were asked for, but only {own + demos} whole ones can be drawn.")
    from_demos = min(max(round(count * demo_share), count - own), demos)
    winners, rarest = [], np.inf
    for store, wanted in zip(stores, (count - from_demos, from_demos), strict=True):
        if wanted:
            merged = {name: np.concatenate([entries[name] for entries, _ in store]) for name in store[0][0]}
            first = np.argsort(merged["clock"])[:wanted]
            mass, size = (sum(report[i] for _, report in store) for i in (0, 1))
            chance = merged["weight"][first] / mass
            rarest = min(rarest, min(report.least for _, report in store) / mass * size)
            winners.append((merged["key"][first], merged["length"][first], chance, chance * size))
    keys, lengths, chance, relative = (np.concatenate(column) for column in zip(*winners, strict=True))
    routes = client.route(keys)
    calls = [client.send(shard, Shard.episodes, keys[mine], int(lengths.max())) for shard, mine in routes.items()]
    parts = [part for call in calls if (part := client.receive(call, None))]
    if len(parts) < len(calls):
        return None
    return {
        **scatter(parts, list(routes.values())),
        "probability": chance,
        RELATIVE: relative,
        RAREST: np.array([rarest]),
    }
