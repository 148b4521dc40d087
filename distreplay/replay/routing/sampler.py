"""Drawing from many shards as from one buffer."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from distreplay.core.errors import InputError, RunError
from distreplay.replay.plan import BufferPlan
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.drawing import DrawRequest, Totals
from distreplay.replay.storage.mirror import join_gathered
from distreplay.replay.storage.pool import PoolTotals
from distreplay.replay.storage.rows import FRAMES, MIN_RELATIVE_PROB, ON_DEVICE, RELATIVE_PROB, Columns, pool_frames
from distreplay.replay.storage.shard import Shard

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Share(NamedTuple):
    """How one share of each batch is split among the shards."""

    rows: int  # of each batch
    parts: list[float]  # by shard: its part of the share's mass
    counts: list[int]  # by shard: its rows for all the batches


class Split(NamedTuple):
    """How many rows each shard is to give for `batches` batches of `size` rows."""

    size: int
    batches: int
    own: Share
    demos: Share

    @property
    def counts(self) -> list[tuple[int, int]]:
        """By shard: its rows for the own share, and for the demonstrations'."""
        return list(zip(self.own.counts, self.demos.counts, strict=True))


class Sampler:
    """Makes exact draws over all shards. It waits for every shard that is up, however slow."""

    def __init__(self, router: ShardRouter, plan: BufferPlan, rng: np.random.Generator) -> None:
        self.router = router
        self.plan = plan
        self.spec = plan.spec
        self.rng = rng
        self._attempts = itertools.count(secrets.randbits(62) + 1)  # other routers of the shards count from elsewhere
        self._last: tuple[DrawRequest, list[Totals]] | None = None  # the last draw from remote shards
        self._hit_rate = 1.0  # of late: how often the last draw's totals gave the next one's split
        self.marked = 0  # the attempt that all draws since `mark` belong to
        self._marked_random: dict[str, Any] = {}

    def mark(self) -> None:
        """Start one attempt for all the draws that follow. Their shards must be in this process."""
        self.marked = next(self._attempts)
        self._marked_random = dict(self.rng.bit_generator.state)

    def take_back(self) -> None:
        """Undo the draws since `mark`, so that the next ones give the same rows."""
        with self.router.lock:
            self.rng.bit_generator.state = self._marked_random
            self.router.broadcast(Shard.undo, self.marked)

    def may_fail_midway(self, request: DrawRequest) -> bool:
        """Return whether a draw can be refused after it has changed a shard, so that it needs an `attempt`."""
        return request.unit != 1 or self.plan.hindsight is not None

    def attempt(self, draw: Callable[[*Args, int], T], *args: *Args) -> T:
        """Return `draw(*args, attempt)`. If that raises, undo what its calls under that attempt's id have changed."""
        attempt = self.marked or next(self._attempts)
        random_state = self.rng.bit_generator.state if len(self.router.handles) > 1 else None  # one needs no split
        try:
            return draw(*args, attempt)
        except Exception:
            with self.router.lock, contextlib.suppress(InputError, RunError):  # the shards may be closed or lost
                if random_state:
                    self.rng.bit_generator.state = random_state
                self.router.broadcast(Shard.undo, attempt)
            raise

    def draw(self, request: DrawRequest, size: int) -> Columns:
        """Draw `size` transitions or windows independently. Raises if there is nothing to draw."""
        with self.router.lock:
            if self.may_fail_midway(request) or self._last:
                return self.attempt(self._draw, request, size)
            return self._draw(request, size, 0)

    def episodes(self, by: str | None, count: int) -> Columns:
        """Draw whole episodes without repeats. `probability` is the chance of being the first drawn from a store."""
        with self.router.lock:
            while (columns := self.attempt(_try_episodes, self.router, self.plan, by, count)) is None:
                pass
        return columns

    def get(self, keys: np.ndarray) -> Columns:
        """Fetch the transitions that start at `keys`, with their priorities and their probability of being drawn."""
        if keys.ndim != 1:
            raise InputError(f"keys must have shape (N,), not {keys.shape}.")
        self.plan.check_draw(len(keys))
        router = self.router
        spec = self.spec
        routes = router.route(keys) or {0: keys}
        with router.lock:
            calls = router.broadcast(Shard.totals, DrawRequest(spec.priority_name()))
            replies = [router.handles[shard].call(Shard.get, keys[mine]) for shard, mine in routes.items()]
            columns = scatter([reply.result() for reply in replies], list(routes.values()))
            by_shard = router.receive_all(calls, Totals())
        own = sum(totals.own.mass for totals in by_shard)
        demos = sum(totals.demos.mass for totals in by_shard)
        share = spec.demo_share if own and demos else float(bool(demos))
        of_own = (1 - share) / own if own else 0
        of_demos = share / demos if demos else 0
        columns["probability"] *= np.where(columns.pop("demo"), of_demos, of_own)
        return columns

    def split(self, by_shard: list[Totals], size: int, batches: int = 1) -> Split:
        """Split the rows of some batches among the shards by a multinomial draw on their masses."""
        up = [totals if self.router.is_up(shard) else Totals() for shard, totals in enumerate(by_shard)]
        own = [totals.own.mass for totals in up[: self.router.shards]]
        demos = [totals.demos.mass for totals in up]
        demo_rows = 0
        if any(demos):  # an empty pool leaves its share to the other
            demo_rows = round(size * self.spec.demo_share) if any(own) else size
        stores = len(up)
        own_share = self._share(own, size - demo_rows, batches, stores)
        return Split(size, batches, own_share, self._share(demos, demo_rows, batches, stores))

    def thin(self, split: Split, by_shard: list[Totals]) -> Split:
        """Return how many rows of a split to keep, so that they are a draw by newer masses. It may have no batch.

        This is rejection sampling: a row is kept with a chance in proportion to its shard's new part over its old one.
        """
        new = self.split(by_shard, split.size, 0)
        if new.own.rows != split.own.rows:
            return new
        shares = new.own, new.demos
        accepted = self._accepted(split.own, new.own), self._accepted(split.demos, new.demos)
        batches = min(sum(counts) // share.rows for share, counts in zip(shares, accepted, strict=True) if share.rows)
        own, demos = (
            share._replace(counts=self.rng.multivariate_hypergeometric(counts, share.rows * batches).tolist())
            for share, counts in zip(shares, accepted, strict=True)
        )
        return Split(split.size, batches, own, demos)

    def draw_from_only_shard(self, request: DrawRequest, size: int, attempt: int) -> tuple[Columns | None, Totals]:
        """With one shard there is nothing to split or shuffle. Gives None if it has nothing to draw."""
        router = self.router
        reply = router.handles[0].call(Shard.draw, request, size, router.take_updates()[0], attempt)
        columns, totals = reply.result()
        if columns is None:
            return None, totals
        if router.remote:  # Ray's arrays are read-only, and pin its object store
            columns = {name: array.copy() for name, array in columns.items()}
        if request.by is not None:
            own = totals.own
            columns[RELATIVE_PROB] = columns["probability"] * own.size
            columns[MIN_RELATIVE_PROB] = np.array([own.min_weight / own.mass * own.size])
        return columns, totals

    def _share(self, masses: list[float], rows: int, batches: int, stores: int) -> Share:
        """`masses` are those of the first of the `stores`."""
        if not (total := sum(masses)):
            return Share(rows, [0.0] * stores, [0] * stores)
        parts = [mass / total for mass in masses]
        counts = self.rng.multinomial(rows * batches, parts).tolist()
        others = stores - len(masses)
        return Share(rows, parts + [0.0] * others, counts + [0] * others)

    def _accepted(self, old: Share, new: Share) -> list[int]:
        """Return by shard how many of its rows pass. None does if a shard that had no mass has some now."""
        before = np.array(old.parts)
        now = np.array(new.parts)
        if not now.any() or now[before == 0].any():
            return [0] * len(now)
        gains = now / before.clip(np.finfo(float).tiny)
        return self.rng.binomial(old.counts, gains / gains.max()).tolist()

    def _draw(self, request: DrawRequest, size: int, attempt: int) -> Columns:
        columns = None
        if len(self.router.handles) == 1:
            columns, _ = self.draw_from_only_shard(request, size, attempt)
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
        router = self.router
        state = self.rng.bit_generator.state
        last = self._last
        self._last = None
        guess = None
        bundle = None
        if last and last[0] == request:
            guess = self.split(last[1], size)
            self.rng.bit_generator.state = state
        if guess and self._hit_rate > 0.5:
            bundle = Bundle(self, request, guess, attempt)
            by_shard = bundle.totals()
        else:
            by_shard = router.receive_all(router.broadcast(Shard.totals, request, attempt), Totals())
        if not any(totals.mass for totals in by_shard):
            return None, by_shard
        split = self.split(by_shard, size)
        hit = guess is not None and guess.counts == split.counts
        self._hit_rate += 0.1 * (hit - self._hit_rate) if guess else 0
        if bundle and hit:
            bundle.split = split
        else:
            if bundle:
                router.broadcast(Shard.undo, attempt)
            bundle = Bundle(self, request, split, attempt)
        columns, by_shard = bundle.merge()
        if router.remote and request.unit == 1:  # an undone draw of windows would drop the trees that it built
            self._last = request, by_shard
        return columns, by_shard

    def _why_empty(self, request: DrawRequest, by_shard: list[Totals]) -> str:
        if any(totals.size for totals in by_shard):
            return "Every priority in the buffer is zero, so nothing can be drawn."
        if not (longest := max(self.router.ask(Shard.longest), default=0)):
            return "The buffer is empty. Add an episode first."
        if request.sequences:
            return "The start of every sequence has been evicted. Raise the capacity."
        return f"No window of {request.length} steps fits: the longest episode held has {longest}."


class Bundle:
    """A request for the rows of a `Split`, sent as one call to each shard.

    The rows are shuffled when they come, which makes them independent draws from all shards together.
    """

    def __init__(self, sampler: Sampler, request: DrawRequest, split: Split, attempt: int) -> None:
        router = self._router = sampler.router
        self.split = split
        self._asked = split.counts
        self._sampler = sampler
        self._rng = sampler.rng
        self._layout = sampler.plan.layout
        self._answers: list[tuple[Columns | None, Totals]] = []
        # A shard with nothing to give is asked too: its answer says when that changes.
        self.calls = [
            router.send(shard, Shard.draw, request, own, updates, attempt, demos)
            for shard, ((own, demos), updates) in enumerate(zip(self._asked, router.take_updates(), strict=True))
        ]

    def totals(self) -> list[Totals]:
        """Wait for the answers, and return each shard's totals at the time that it drew."""
        self._answers = self._answers or self._router.receive_all(self.calls, (None, Totals()))
        return [totals for _, totals in self._answers]

    def thin(self) -> None:
        """Wait for the answers, and cut the split down to a draw by the masses that came with them."""
        self.split = self._sampler.thin(self.split, self.totals())

    def merge(self) -> tuple[Columns | None, list[Totals]]:
        """Return the rows, batch after batch (None if a shard could not give its part), and the shards' new totals.

        Rows that were thinned out come after the last batch.
        """
        by_shard = self.totals()
        size, batches, own, demos = self.split
        drawn = {shard: part for shard, (part, _) in enumerate(self._answers) if part is not None}
        if not (drawn and batches) or len(drawn) < sum(map(any, self._asked)):
            return None, by_shard

        own_pools = [totals.own for totals in by_shard]
        demo_pools = [totals.demos for totals in by_shard]
        own_steps = sum(pool.size for pool in own_pools)
        demo_steps = sum(pool.size for pool in demo_pools)
        parts = []
        for shard, part in drawn.items():
            counts = self._asked[shard]
            within = part["probability"] * _by_share(counts, own.parts[shard], demos.parts[shard])
            probability = within * _by_share(counts, own.rows / size, demos.rows / size)
            relative = within * _by_share(counts, own_steps, demo_steps)
            parts.append({**part, "probability": probability, RELATIVE_PROB: relative})
        is_one_batch = len(parts) == 1 and len(parts[0]["probability"]) == size
        if is_one_batch and ON_DEVICE in parts[0]:  # it has its own share first
            columns = parts[0]
        elif len(parts) == 1 and batches > 1 and size in (own.rows, demos.rows):  # independent draws as they come
            columns = {name: array.copy() for name, array in parts[0].items()}
        elif any(ON_DEVICE in part for part in parts):
            places = self._places(list(drawn))
            parts, gathered = join_gathered(parts, places, self._layout)
            columns = {**scatter(parts, places), ON_DEVICE: gathered}
        else:
            columns = scatter(parts, self._places(list(drawn)))
        rarest = min(_rarest(own_pools, own, own_steps), _rarest(demo_pools, demos, demo_steps))
        columns[MIN_RELATIVE_PROB] = np.full(batches * size, rarest)
        return columns, by_shard

    def _places(self, shards: list[int]) -> list[np.ndarray]:
        """Return where the rows of these shards go. Each batch has its own share first, and then the other."""
        size, batches, own, demos = self.split
        grid = np.arange(batches * size).reshape(batches, size)
        own_places = grid[:, : own.rows].ravel()
        if max(own.counts) < len(own_places):
            own_places = self._rng.permutation(own_places)
        demo_places = grid[:, own.rows :].ravel()
        if max(demos.counts) < len(demo_places):
            demo_places = self._rng.permutation(demo_places)
        spare_places = np.arange(grid.size, sum(map(sum, self._asked)))
        places = []
        for shard in shards:
            own_count = own.counts[shard]
            demo_count = demos.counts[shard]
            own_spare = self._asked[shard][0] - own_count
            spare = sum(self._asked[shard]) - own_count - demo_count
            of_own = own_places[:own_count], spare_places[:own_spare]
            of_demos = demo_places[:demo_count], spare_places[own_spare:spare]
            places.append(np.concatenate(of_own + of_demos))
            own_places = own_places[own_count:]
            demo_places = demo_places[demo_count:]
            spare_places = spare_places[spare:]
        return places


def _by_share(counts: tuple[int, int], own: float, demos: float) -> float | np.ndarray:
    """Return a factor for one shard's rows, of which `counts` are for the own share and for the demonstrations'."""
    if all(counts):
        return np.array([own, demos]).repeat(counts)
    return own if counts[0] else demos


def _rarest(pools: list[PoolTotals], share: Share, steps: int) -> float:
    """Return the smallest N·P that a row of a share could have, where N is the `steps` of its pools."""
    drawn_from = [(pool, part) for pool, part in zip(pools, share.parts, strict=True) if pool.mass and part]
    return min((pool.min_weight / pool.mass * part * steps for pool, part in drawn_from), default=np.inf)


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


def _try_episodes(router: ShardRouter, plan: BufferPlan, by: str | None, count: int, attempt: int) -> Columns | None:
    """Pick episodes from every shard's candidates, and fetch them. Returns None if one was evicted in between."""
    answers = router.receive_all(router.broadcast(Shard.sample_without_replacement, by, count, attempt), None)
    stores = [[pool for answer in answers if answer and (pool := answer[share])] for share in (0, 1)]
    own, demos = (sum(len(entries["key"]) for entries, _ in store) for store in stores)
    if own + demos < count:
        raise InputError(f"{count} different episodes were asked for, but only {own + demos} whole ones can be drawn.")
    from_demos = min(max(round(count * plan.spec.demo_share), count - own), demos)
    winners = []
    rarest = np.inf
    for store, wanted in zip(stores, (count - from_demos, from_demos), strict=True):
        if wanted:
            merged = {name: np.concatenate([entries[name] for entries, _ in store]) for name in store[0][0]}
            first = np.argsort(merged["sort_key"])[:wanted]
            mass = sum(totals.mass for _, totals in store)
            size = sum(totals.size for _, totals in store)
            chance = merged["weight"][first] / mass
            rarest = min(rarest, min(totals.min_weight for _, totals in store) / mass * size)
            winners.append((merged["key"][first], merged["length"][first], chance, chance * size))
    keys, lengths, chance, relative = (np.concatenate(column) for column in zip(*winners, strict=True))
    routes = router.route(keys)
    longest = int(lengths.max())
    plan.check_draw(count, longest)
    calls = [router.send(shard, Shard.episodes, keys[mine], longest, attempt) for shard, mine in routes.items()]
    parts = [part for part in router.receive_all(calls, None) if part]
    if len(parts) < len(calls):
        return None
    columns = scatter(parts, list(routes.values()))
    return {**columns, "probability": chance, RELATIVE_PROB: relative, MIN_RELATIVE_PROB: np.array([rarest])}
