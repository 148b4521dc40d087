"""Drawing from many shards as from one buffer."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

import numpy as np

from distreplay.errors import InputError, RunError
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.rows import MIN_RELATIVE_PROB, RELATIVE_PROB, Columns
from distreplay.replay.storage.shard import DrawRequest, Shard, Totals

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Sampler:
    """Makes exact draws over all shards. It waits for every shard that is up, however slow."""

    def __init__(self, client: ShardClient, plan: BufferPlan, rng: np.random.Generator) -> None:
        self.client, self.plan, self.spec, self.rng = client, plan, plan.spec, rng
        self._attempts = itertools.count(secrets.randbits(62) + 1)  # other clients of the shards count from elsewhere

    def may_fail_midway(self, request: DrawRequest) -> bool:
        """Return whether a draw can be refused after it has changed a shard, so that it needs an `attempt`."""
        return request.length > 1 or self.plan.hindsight is not None

    def attempt(self, draw: Callable[[*Args, int], T], *args: *Args) -> T:
        """Return `draw(*args, attempt)`. If that raises, undo what its calls under that attempt's id have changed."""
        attempt, random_state = next(self._attempts), self.rng.bit_generator.state
        try:
            return draw(*args, attempt)
        except Exception:
            with self.client.lock, contextlib.suppress(InputError, RunError):  # the shards may be closed or lost
                self.rng.bit_generator.state = random_state
                self.client.broadcast(Shard.undo, attempt)
            raise

    def draw(self, request: DrawRequest, size: int) -> Columns:
        """Draw `size` transitions or windows independently. Raises if there is nothing to draw."""
        with self.client.lock:
            if self.may_fail_midway(request):
                return self.attempt(self._draw, request, size)
            return self._draw(request, size, 0)

    def episodes(self, by: str | None, count: int) -> Columns:
        """Draw whole episodes without repeats. `probability` is the chance of being the first drawn from a store."""
        with self.client.lock:
            while (columns := self.attempt(_try_episodes, self.client, self.plan, by, count)) is None:
                pass
        return columns

    def get(self, keys: np.ndarray) -> Columns:
        """Fetch the transitions that start at `keys`, with their priorities and their probability of being drawn."""
        if keys.ndim != 1:
            raise InputError(f"keys must have shape (N,), not {keys.shape}.")
        self.plan.check_draw(len(keys))
        client, spec = self.client, self.spec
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

    def _draw(self, request: DrawRequest, size: int, attempt: int) -> Columns:
        client, columns = self.client, None
        if len(client.handles) == 1:
            reply = client.handles[0].call(Shard.draw, request, size, client.take_updates()[0], attempt)
            columns, totals = reply.result()
            if columns is not None:
                if client.remote:  # Ray's arrays are read-only, and pin its object store
                    columns = {name: array.copy() for name, array in columns.items()}
                columns[RELATIVE_PROB] = columns["probability"]
                columns[MIN_RELATIVE_PROB] = np.array([totals.min_weight / totals.mass])
        while columns is None:
            by_shard = client.receive_all(client.broadcast(Shard.totals, request, attempt), Totals())
            if not any(totals.mass for totals in by_shard):
                raise InputError(self._why_empty(request, by_shard))
            columns, _ = Bundle(self, request, by_shard, size, 1, attempt).merge()
        return columns

    def _why_empty(self, request: DrawRequest, by_shard: list[Totals]) -> str:
        if any(totals.size for totals in by_shard):
            return "Every priority in the buffer is zero, so nothing can be drawn."
        if not (longest := max(self.client.ask(Shard.longest), default=0)):
            return "The buffer is empty. Add an episode first."
        return f"No window of {request.length} steps fits: the longest episode held has {longest}."


class Bundle:
    """A request for `batches` batches of `size` rows, sent as one call to each shard.

    The rows are split among the shards by a multinomial draw on the masses in `by_shard`, and then shuffled,
    which makes them independent draws from all shards together.
    """

    def __init__(
        self, sampler: Sampler, request: DrawRequest, by_shard: list[Totals], size: int, batches: int, attempt: int
    ) -> None:
        client, rng = sampler.client, sampler.rng
        self._client, self._size, self._batches, self._rng = client, size, batches, rng
        masses = np.array([totals.mass * client.is_up(i) for i, totals in enumerate(by_shard)])
        main = masses[: client.shards]
        self._demos = 0  # rows of each batch. An empty store leaves its share to the other.
        if masses[client.shards :].any():
            self._demos = round(size * sampler.spec.demo_share) if main.any() else size
        self._shares = np.ones(len(masses))
        self._shares[: client.shards] = main / main.sum() if main.any() else 0
        self._counts = np.full(len(masses), self._demos * batches)
        rows = (size - self._demos) * batches
        self._counts[: client.shards] = rng.multinomial(rows, self._shares[: client.shards]) if main.any() else 0
        # A shard with nothing to give is asked too: its answer says when that changes.
        self.calls = [
            client.send(shard, Shard.draw, request, int(count), updates, attempt)
            for shard, (count, updates) in enumerate(zip(self._counts, client.take_updates(), strict=True))
        ]

    def merge(self) -> tuple[Columns | None, list[Totals]]:
        """Return the rows, batch after batch (None if a shard could not give its part), and the shards' new totals."""
        client, size = self._client, self._size
        answers = client.receive_all(self.calls, (None, Totals()))
        parts = {shard: part for shard, (part, _) in enumerate(answers) if part is not None}
        by_shard = [totals for _, totals in answers]
        asked: list[int] = np.flatnonzero(self._counts).tolist()
        if not asked or len(parts) < len(asked):
            return None, by_shard

        grid = np.arange(self._batches * size).reshape(self._batches, size)
        own = size - self._demos
        order = np.concatenate((self._rng.permutation(grid[:, :own].ravel()), grid[:, own:].ravel()))
        places = np.split(order, np.cumsum(self._counts[asked])[:-1])
        held = sum(totals.size for totals in by_shard[: client.shards])
        sizes = [held] * client.shards + [totals.size for totals in by_shard[client.shards :]]
        for shard in asked:
            within = parts[shard]["probability"] * self._shares[shard]
            of_batch = (self._demos if shard == client.demos else own) / size
            parts[shard] = {**parts[shard], "probability": within * of_batch, RELATIVE_PROB: within * sizes[shard]}
        columns = scatter([parts[shard] for shard in asked], places)
        possible = zip(by_shard, self._shares, sizes, strict=True)
        rarest = min(r.min_weight / r.mass * share * n for r, share, n in possible if r.mass and share)
        columns[MIN_RELATIVE_PROB] = np.full(grid.size, rarest)
        return columns, by_shard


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


def _try_episodes(client: ShardClient, plan: BufferPlan, by: str | None, count: int, attempt: int) -> Columns | None:
    """Pick episodes from every shard's candidates, and fetch them. Returns None if one was evicted in between."""
    answers = client.receive_all(client.broadcast(Shard.sample_without_replacement, by, count, attempt), None)
    stores = [[a for a in group if a] for group in (answers[: client.shards], answers[client.shards :])]
    own, demos = (sum(len(entries["key"]) for entries, _ in store) for store in stores)
    if own + demos < count:
        raise InputError(f"{count} different episodes were asked for, but only {own + demos} whole ones can be drawn.")
    from_demos = min(max(round(count * plan.spec.demo_share), count - own), demos)
    winners, rarest = [], np.inf
    for store, wanted in zip(stores, (count - from_demos, from_demos), strict=True):
        if wanted:
            merged = {name: np.concatenate([entries[name] for entries, _ in store]) for name in store[0][0]}
            first = np.argsort(merged["sort_key"])[:wanted]
            mass, size = sum(totals.mass for _, totals in store), sum(totals.size for _, totals in store)
            chance = merged["weight"][first] / mass
            rarest = min(rarest, min(totals.min_weight for _, totals in store) / mass * size)
            winners.append((merged["key"][first], merged["length"][first], chance, chance * size))
    keys, lengths, chance, relative = (np.concatenate(column) for column in zip(*winners, strict=True))
    routes, longest = client.route(keys), int(lengths.max())
    plan.check_draw(count, longest)
    calls = [client.send(shard, Shard.episodes, keys[mine], longest, attempt) for shard, mine in routes.items()]
    parts = [part for part in client.receive_all(calls, None) if part]
    if len(parts) < len(calls):
        return None
    columns = scatter(parts, list(routes.values()))
    return {**columns, "probability": chance, RELATIVE_PROB: relative, MIN_RELATIVE_PROB: np.array([rarest])}
