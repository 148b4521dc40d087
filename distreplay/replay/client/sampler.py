"""Drawing from many shards as from one buffer."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from distreplay.errors import InputError, RunError
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.rows import FRAMES, MIN_RELATIVE_PROB, RELATIVE_PROB, Columns, pool_frames
from distreplay.replay.storage.shard import DrawRequest, Shard, Totals

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Split(NamedTuple):
    """How many rows each shard is to give for `batches` batches of `size` rows."""

    size: int
    batches: int
    demos: int  # rows of each batch
    shares: np.ndarray  # by shard: its part of the mass, or 1 for the demonstrations
    counts: np.ndarray  # by shard


class Sampler:
    """Makes exact draws over all shards. It waits for every shard that is up, however slow."""

    def __init__(self, client: ShardClient, plan: BufferPlan, rng: np.random.Generator) -> None:
        self.client, self.plan, self.spec, self.rng = client, plan, plan.spec, rng
        self._attempts = itertools.count(secrets.randbits(62) + 1)  # other clients of the shards count from elsewhere
        self._last: tuple[DrawRequest, list[Totals]] | None = None  # the last draw from remote shards
        self._hit_rate = 1.0  # of late: how often the last draw's totals gave the next one's split

    def may_fail_midway(self, request: DrawRequest) -> bool:
        """Return whether a draw can be refused after it has changed a shard, so that it needs an `attempt`."""
        return request.unit != 1 or self.plan.hindsight is not None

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
            if self.may_fail_midway(request) or self._last:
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

    def split(self, by_shard: list[Totals], size: int, batches: int = 1) -> Split:
        """Split the rows of some batches among the shards by a multinomial draw on their masses."""
        client = self.client
        masses = np.array([totals.mass * client.is_up(i) for i, totals in enumerate(by_shard)])
        main, demos = masses[: client.shards], 0
        if masses[client.shards :].any():  # an empty store leaves its share to the other
            demos = round(size * self.spec.demo_share) if main.any() else size
        shares, counts = np.ones(len(masses)), np.full(len(masses), demos * batches)
        if total := main.sum():
            shares[: client.shards] = main / total
            counts[: client.shards] = self.rng.multinomial((size - demos) * batches, shares[: client.shards])
        else:
            shares[: client.shards] = counts[: client.shards] = 0
        return Split(size, batches, demos, shares, counts)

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
            columns, by_shard = self._try_draw(request, size, attempt)
            if columns is None and not any(totals.mass for totals in by_shard):
                raise InputError(self._why_empty(request, by_shard))
        return columns

    def _try_draw(self, request: DrawRequest, size: int, attempt: int) -> tuple[Columns | None, list[Totals]]:
        """Split the rows by the shards' present totals, and fetch them.

        To save a round of calls, it first asks for the split that the same random numbers give with the last draw's
        totals. The answers bring the present ones. If those give another split, the rows are dropped unseen.
        """
        client, state = self.client, self.rng.bit_generator.state
        last, self._last, guess, bundle = self._last, None, None, None
        if last and last[0] == request:
            guess = self.split(last[1], size)
            self.rng.bit_generator.state = state
        if guess and self._hit_rate > 0.5:
            bundle = Bundle(self, request, guess, attempt)
            by_shard = bundle.totals()
        else:
            by_shard = client.receive_all(client.broadcast(Shard.totals, request, attempt), Totals())
        if not any(totals.mass for totals in by_shard):
            return None, by_shard
        split = self.split(by_shard, size)
        hit = guess is not None and np.array_equal(guess.counts, split.counts)
        self._hit_rate += 0.1 * (hit - self._hit_rate) if guess else 0
        if bundle and hit:
            bundle.split = split
        else:
            if bundle:
                client.broadcast(Shard.undo, attempt)
            bundle = Bundle(self, request, split, attempt)
        columns, by_shard = bundle.merge()
        if client.remote and request.unit == 1:  # an undone draw of windows would drop the trees that it built
            self._last = request, by_shard
        return columns, by_shard

    def _why_empty(self, request: DrawRequest, by_shard: list[Totals]) -> str:
        if any(totals.size for totals in by_shard):
            return "Every priority in the buffer is zero, so nothing can be drawn."
        if not (longest := max(self.client.ask(Shard.longest), default=0)):
            return "The buffer is empty. Add an episode first."
        if request.sequences:
            return "The start of every sequence has been evicted. Raise the capacity."
        return f"No window of {request.length} steps fits: the longest episode held has {longest}."


class Bundle:
    """A request for the rows of a `Split`, sent as one call to each shard.

    The rows are shuffled when they come, which makes them independent draws from all shards together.
    """

    def __init__(self, sampler: Sampler, request: DrawRequest, split: Split, attempt: int) -> None:
        client = self._client = sampler.client
        self.split, self._rng = split, sampler.rng
        self._answers: list[tuple[Columns | None, Totals]] = []
        # A shard with nothing to give is asked too: its answer says when that changes.
        self.calls = [
            client.send(shard, Shard.draw, request, int(count), updates, attempt)
            for shard, (count, updates) in enumerate(zip(split.counts, client.take_updates(), strict=True))
        ]

    def totals(self) -> list[Totals]:
        """Wait for the answers, and return each shard's totals at the time that it drew."""
        self._answers = self._answers or self._client.receive_all(self.calls, (None, Totals()))
        return [totals for _, totals in self._answers]

    def merge(self) -> tuple[Columns | None, list[Totals]]:
        """Return the rows, batch after batch (None if a shard could not give its part), and the shards' new totals."""
        client, by_shard = self._client, self.totals()
        size, batches, demos, shares, counts = self.split
        parts = {shard: part for shard, (part, _) in enumerate(self._answers) if part is not None}
        asked: list[int] = np.flatnonzero(counts).tolist()
        if not asked or len(parts) < len(asked):
            return None, by_shard

        own = size - demos
        held = sum(totals.size for totals in by_shard[: client.shards])
        sizes = [held] * client.shards + [totals.size for totals in by_shard[client.shards :]]
        for shard in asked:
            within = parts[shard]["probability"] * shares[shard]
            of_batch = (demos if shard == client.demos else own) / size
            parts[shard] = {**parts[shard], "probability": within * of_batch, RELATIVE_PROB: within * sizes[shard]}
        if len(asked) == 1 and batches > 1:  # one shard's rows are independent draws as they come
            columns = {name: array.copy() for name, array in parts[asked[0]].items()}
        else:
            grid = np.arange(batches * size).reshape(batches, size)
            order = np.concatenate((self._rng.permutation(grid[:, :own].ravel()), grid[:, own:].ravel()))
            columns = scatter([parts[shard] for shard in asked], np.split(order, np.cumsum(counts[asked])[:-1]))
        possible = zip(by_shard, shares, sizes, strict=True)
        rarest = min(r.min_weight / r.mass * share * n for r, share, n in possible if r.mass and share)
        columns[MIN_RELATIVE_PROB] = np.full(batches * size, rarest)
        return columns, by_shard


def scatter(parts: Sequence[Columns], places: Sequence[np.ndarray]) -> Columns:
    """Put each part's rows at its places, in new arrays."""
    order = np.empty(sum(map(len, places)), np.int64)
    order[np.concatenate(places)] = np.arange(len(order))
    columns = {}
    if FRAMES in parts[0]:
        parts, columns[FRAMES] = pool_frames(parts)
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
