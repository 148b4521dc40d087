"""The buffer's methods. They are the same whether its shards are in this process or on Ray."""

from __future__ import annotations

import dataclasses
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from distreplay.checks import number, whole
from distreplay.errors import InputError
from distreplay.replay.batch import Batch, Sequences, Unpacker
from distreplay.replay.client.prefetch import Batches
from distreplay.replay.client.sampler import RAREST, RELATIVE, Bundle, draw_episodes, scatter
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.encode import check_priorities, encode, from_torch
from distreplay.replay.episode import Episode
from distreplay.replay.io.loading import SavedReplay, join
from distreplay.replay.io.saving import ChunkPool, files_of, write_replay_manifest
from distreplay.replay.io.unpack_episodes import episodes_of, stream
from distreplay.replay.options import Hindsight, Prioritized
from distreplay.replay.plan import BufferPlan
from distreplay.replay.spec import MAIN, Spec
from distreplay.replay.storage.layout import PIECE
from distreplay.replay.storage.rows import Columns
from distreplay.replay.storage.shard import Report, Request, Shard, ShardPlan
from distreplay.replay.writer import Writer
from distreplay.rpc import ActorHandle, LocalHandle

MAX_BATCH = 2**24
_LOAD_OPTIONS = ("n_step", "gamma", "reward_clip", "derived", "window", "whole_episodes", "demo_share")


class ReplayBuffer:
    """Holds the newest `capacity` observations: an episode of T steps takes T+1.

    docs/replay.md describes the further `options`: storage, frame_stack, extra, info, masks, derived,
    reward_clip, further_priorities, window, whole_episodes and demo_share.
    Bad input raises `ValueError` and leaves the buffer as it was.
    """

    _pool: ChunkPool | None = None  # where it was last saved or loaded

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        capacity: int = 1_000_000,
        *,
        priority: Prioritized | None = None,
        hindsight: Hindsight | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int | None = None,
        shards: int = 1,
        **options: Any,
    ) -> None:
        spec = Spec.of(observation_space, action_space, priority=priority, n_step=n_step, gamma=gamma, **options)
        self._create(BufferPlan(spec, hindsight, capacity, shards), seed)

    @classmethod
    def attach(cls, plan: BufferPlan, client: ShardClient, seed: Any = None) -> Self:
        """One more client of shards that exist."""
        self = cls.__new__(cls)
        self._connect(plan, client, seed)
        return self

    # Adding

    def add(self, episode: Episode, priorities: Any = None, *, demo: bool = False) -> None:
        """`priorities` is |δ| for each step, or a dict of those by priority; left out, the present maximum."""
        self.add_all([episode], [priorities], demo=demo)

    def add_all(
        self, episodes: Sequence[Episode], priorities: Sequence[Any] | None = None, *, demo: bool = False
    ) -> None:
        """Add several episodes to one shard in one call: all of them, or none."""
        if priorities is not None and len(priorities) != len(episodes):
            raise InputError(f"There are {len(episodes)} episodes, but priorities for {len(priorities)}.")
        with self._lock:
            self.add_rows([self.encode(episode, demo) for episode in episodes], priorities, demo=demo)

    def encode(self, episode: Episode, demo: bool = False) -> np.ndarray:
        """Check an episode and pack it for `add_rows`."""
        if not isinstance(episode, Episode):
            raise InputError(f"A buffer takes an Episode, not a {type(episode).__name__}.")
        rows = encode(self.plan.layout, episode, self.new_episode_id() if episode.id is None else episode.id, self._rng)
        if rows["flags"][0] & PIECE and (option := self.spec.needs_whole(self.hindsight)):
            raise InputError(f"{option} needs whole episodes, but this is a piece of one.")
        if not demo:
            self.check_length(len(rows) - 1)
        return rows

    def add_rows(
        self, packed: Sequence[np.ndarray], priorities: Sequence[Any] | None = None, *, demo: bool = False
    ) -> None:
        if demo and self.client.demos is None:
            raise InputError("This buffer keeps no demonstrations. Make it with a demo_share, such as 0.5.")
        if not packed:
            return
        listed = [None] * len(packed) if priorities is None else priorities
        given = [self._first_priorities(values, len(rows) - 1) for rows, values in zip(packed, listed, strict=True)]
        with self._lock:
            if any(len(values) < len(self.spec.priorities) for values in given):
                maxima = self.client.max_priorities()
                for name in self.spec.priorities:
                    top = max(of_shard.get(name, 0.0) for of_shard in maxima) or 1.0
                    for rows, values in zip(packed, given, strict=True):
                        values.setdefault(name, np.full(len(rows), top))
            block = join(list(zip(packed, given, strict=True))) if len(packed) > 1 else (packed[0], given[0])
            self.client.push(self.client.shards if demo else self.client.next_shard(), *block)

    def writer(
        self, env: Any = None, *, piece_steps: int | None = None, prepare: Callable[[Episode], Episode] | None = None
    ) -> Writer:
        """Takes single steps. Pass a vector env, so that it knows their number and how they reset.

        `prepare`, such as a `Labeller`, gets each episode before it is added.
        """
        if not hasattr(env, "num_envs"):
            return Writer(self, piece_steps=piece_steps, prepare=prepare)
        mode = env.metadata.get("autoreset_mode", "NextStep")
        return Writer(self, env.num_envs, getattr(mode, "value", mode), piece_steps, prepare)

    def new_episode_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def check_length(self, steps: int, at_least: bool = False) -> None:
        if steps >= self.shard_capacity and (option := self.spec.needs_whole(self.hindsight)):
            raise InputError(
                f"An episode of {'at least ' * at_least}{steps:,} steps takes {steps + 1:,} observations, but a "
                f"shard holds {self.shard_capacity:,}, and {option} needs whole episodes. Raise the capacity, or "
                "limit the episodes' length."
            )

    # Drawing. `by` names a further priority; `uniform` ignores priorities.

    def sample(self, batch_size: int, beta: float = 0.4, *, uniform: bool = False, by: str | None = None) -> Batch:
        """Independent draws of n-step transitions."""
        return self._draw(Request(self._by(by, uniform)), batch_size, beta)

    def sample_windows(
        self,
        batch_size: int,
        length: int,
        beta: float = 0.4,
        *,
        ends_only: bool = False,
        uniform: bool = False,
        by: str | None = None,
    ) -> Sequences:
        """Independent draws of `length` consecutive steps of one episode."""
        whole("length", length)
        return self._draw(Request(self._by(by, uniform), int(length), ends_only), batch_size, beta)

    def sample_episodes(
        self, count: int, beta: float = 0.4, *, uniform: bool = False, by: str | None = None
    ) -> Sequences:
        """Whole episodes without repeats, padded to the longest of them."""
        name = self._by(by, uniform)
        _check_draw(count, beta)
        with self._lock:
            while (columns := draw_episodes(self.client, name, count, self.spec.demo_share)) is None:
                pass
        return self._unpack(columns, name, beta)

    def batches(
        self,
        batch_size: int,
        beta: float | Callable[[], float] = 0.4,
        *,
        length: int | None = None,
        ends_only: bool = False,
        uniform: bool = False,
        by: str | None = None,
        max_staleness: int = 256,
        decode: bool = True,
    ) -> Batches:
        """Batches for ever, or windows with a `length`. It waits while there is nothing to draw.

        Any add or update shows within `max_staleness` batches. A function `beta` is called for each batch.
        Without `decode`, floats that are stored as bytes come as bytes.
        """
        _check_draw(batch_size, 0 if callable(beta) else beta)
        whole("max_staleness", max_staleness, least=0)
        whole("length", 1 if length is None else length)
        if ends_only and length is None:
            raise InputError("ends_only is for windows. Give a length too.")
        request = Request(self._by(by, uniform), int(length or 0), ends_only)

        def finish(columns: Columns) -> Any:
            now = beta() if callable(beta) else beta
            _check_draw(batch_size, now)
            return self._unpack(columns, request.by, now, decode)

        row = sum(field.size * max(field.stack, 1) for field in self.plan.layout.fields.values()) + 32
        size = batch_size * row * ((length or 1) + 1)
        share = self.spec.demo_share
        return Batches(self.client, self._lock, request, batch_size, max_staleness, size, share, self._rng, finish)

    def update_priorities(self, keys: Any, priorities: Any, *, by: str | None = None) -> None:
        """Set |δ| for drawn steps. A key whose step is gone is counted and dropped; padding (-1) is passed over."""
        name = self._by(by, False)
        if name is None:
            raise InputError("This buffer is uniform. Make it with priority=Prioritized() to set priorities.")
        keys = _keys(keys)
        values = check_priorities(priorities, keys.shape, self.spec.priorities[name])
        with self._lock:
            self.client.update(name, keys.ravel(), values)

    # Reading

    def get(self, keys: Any) -> Batch:
        """The transitions that start at `keys`, under their own goals and with a weight of 1."""
        with self._lock:
            columns = self._get(keys)
            masses = [report.mass for report in self._reports(Request(self._by(None, False)))]
        own, demos = sum(masses[: self.client.shards]), sum(masses[self.client.shards :])
        share = self.spec.demo_share if own and demos else float(bool(demos))
        for shard, mine in self.client.route(columns["key"]).items():
            part, mass = (share, demos) if shard == self.client.demos else (1 - share, own)
            columns["probability"][mine] *= part / mass if mass else 0
        return self._unpack(columns, None, 0)

    def get_priorities(self, keys: Any, *, by: str | None = None) -> np.ndarray:
        """p = |δ| + eps."""
        if (name := self._by(by, False)) is None:
            raise InputError("This buffer is uniform, and has no priorities.")
        with self._lock:
            return self._get(keys)[f"priority/{name}"]

    def keys(self) -> np.ndarray:
        """Of all steps that can be drawn."""
        with self._lock:
            return np.concatenate(self.client.ask(Shard.keys))

    def episodes(self) -> Iterator[Episode]:
        """All that is held, demonstrations last. An episode whose start was evicted has a `start` above 0."""
        return episodes_of((stream(handle, self.plan.layout) for handle in self.client.handles), self.plan.layout)

    def stats(self) -> dict[str, Any]:
        """Sizes and counters over all shards, and under `shards` for each."""
        with self._lock:
            each = self.client.ask(Shard.stats)
        shards = each[: self.client.shards]
        totals = {name: sum(stats[name] for stats in each) for name in each[0] if name != "age_sum"}
        demos = sum(stats["size"] for stats in each[self.client.shards :])
        return {**totals, "capacity": self.capacity, "demonstrations": demos, "shards": shards}

    def __len__(self) -> int:
        with self._lock:
            return sum(report.size for report in self.client.ask(Shard.report, Request()))

    # Saving

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Replaces a buffer saved there only once the new one is whole, and writes only the rows it lacks."""
        folder = Path(folder).expanduser().resolve()
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. A buffer is saved as a folder.")
        with self._lock:
            if self._pool is None or self._pool.folder != folder / "chunks":
                self._pool = ChunkPool(folder / "chunks")
            self.client.flush()
            entries = self._pool.save(self.client.handles, self.plan.layout)
            write_replay_manifest(folder, {**self.plan.describe(), "client": self.state()}, entries, "chunks")
            self._pool.keep_only({file["file"] for file in files_of(entries)})

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        hindsight: Hindsight | None = None,
        capacity: int | None = None,
        shards: int | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Self:
        """Open what either kind of buffer saved. Functions are not saved, so pass `hindsight` again.

        `options` may change how steps are drawn, but not what is stored. Without a `seed`, the saved random
        state goes on.
        """
        saved = SavedReplay(Path(folder).expanduser())
        if saved.manifest["hindsight"] and hindsight is None:
            raise InputError(f"{folder} was saved with hindsight. Functions are not saved: pass hindsight=… again.")
        if unknown := [name for name in options if name not in (*_LOAD_OPTIONS, "priority")]:
            raise InputError(f"load can change priority, {', '.join(_LOAD_OPTIONS)}; but not {unknown[0]}.")
        if "priority" in options:
            priorities = {**saved.spec.priorities, MAIN: options.pop("priority")}
            options["priorities"] = {name: value for name, value in priorities.items() if value is not None}
        spec = dataclasses.replace(saved.spec, **options)
        shards = cls._shards_to_load(saved) if shards is None else shards
        plan = BufferPlan(spec, hindsight, saved.capacity if capacity is None else capacity, shards)
        saved.check(spec, hindsight, plan.capacity)
        saved.verify()
        self = cls.__new__(cls)
        self._create(plan, seed, [entry["incarnation"] for entry in saved.stores])
        try:
            if seed is not None:
                for entry in saved.stores:
                    entry["rng"] = None
            elif "client" in saved.manifest:
                self.load_state(saved.manifest["client"])
            self._pool = ChunkPool(saved.data)
            self._pool.known = saved.restore(self.client.handles, spec, plan.capacity, plan.shards)
        except BaseException:
            self.close()
            raise
        return self

    def state(self) -> dict[str, Any]:
        """This client's own state, as JSON."""
        return {"rng": self._rng.bit_generator.state, "turn": self.client.turn}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state, self.client.turn = state["rng"], state["turn"] % self.client.shards

    def close(self) -> None:
        """Nothing to do for shards in this process."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a local buffer is a buffer of its own; of one on Ray, another client of the same shards."""
        self.client.flush()
        self.client.settle(everything=True)
        state = None if self.client.remote else self.state()
        return _reattach, (type(self), self.plan, self.client.handles, state)

    # Inside

    @classmethod
    def _shards_to_load(cls, saved: SavedReplay) -> int:
        return 1

    def _start(self, plan: BufferPlan, shards: list[ShardPlan]) -> list[ActorHandle]:
        plan.check_memory()
        return [LocalHandle(Shard(shard)) for shard in shards]

    def _create(self, plan: BufferPlan, seed: int | None, past: list[int] | None = None) -> None:
        whole("seed", 0 if seed is None else seed, least=0)
        mine, theirs = np.random.SeedSequence(seed).spawn(2)
        self._connect(plan, ShardClient(self._start(plan, plan.shard_plans(theirs, past)), plan.shards), mine)
        if past is None:
            self._next_id = 0

    def _connect(self, plan: BufferPlan, client: ShardClient, seed: Any) -> None:
        self.plan, self.client = plan, client
        self.spec, self.hindsight = plan.spec, plan.hindsight
        self.capacity, self.shard_capacity = plan.capacity, plan.shard_capacity
        self._rng = np.random.default_rng(seed)
        self._unpack = Unpacker(plan.layout, plan.hindsight)
        self._lock = threading.RLock()
        self._next_id = secrets.randbits(62)  # other clients, or a saved buffer, hold ids of their own

    def _by(self, name: str | None, uniform: bool) -> str | None:
        if name is not None and (uniform or name not in self.spec.priorities):
            known = "the draw is uniform" if uniform else f"the buffer has {list(self.spec.priorities)}"
            raise InputError(f"The priority {name!r} was named, but {known}.")
        return None if uniform else name or (MAIN if MAIN in self.spec.priorities else None)

    def _first_priorities(self, given: Any, steps: int) -> dict[str, np.ndarray]:
        named = given if isinstance(given, Mapping) else {} if given is None else {MAIN: given}
        for name in named:
            if name not in self.spec.priorities:
                raise InputError(
                    f"Priorities were given for {name!r}, but the buffer has {list(self.spec.priorities)}. "
                    "Make it with priority=Prioritized()."
                )
        return {n: check_priorities(v, (steps,), self.spec.priorities[n], spare=1) for n, v in named.items()}

    def _reports(self, request: Request) -> list[Report]:
        return [self.client.receive(call, Report()) for call in self.client.broadcast(Shard.report, request)]

    def _draw(self, request: Request, size: int, beta: float) -> Any:
        _check_draw(size, beta)
        client, columns = self.client, None
        with self._lock:
            if len(client.handles) == 1:
                columns, report = client.handles[0].call(Shard.draw, request, size, client.take_updates()[0]).result()
                if columns is not None:
                    if client.remote:  # Ray's arrays are read-only, and pin its object store
                        columns = {name: array.copy() for name, array in columns.items()}
                    columns[RELATIVE] = columns["probability"]
                    columns[RAREST] = np.array([report.least / report.mass])
            while columns is None:
                reports = self._reports(request)
                if not any(report.mass for report in reports):
                    raise InputError(self._why_empty(request, reports))
                columns, _ = Bundle(client, request, reports, size, 1, self.spec.demo_share, self._rng).merge()
        return self._unpack(columns, request.by, beta)

    def _why_empty(self, request: Request, reports: list[Report]) -> str:
        if any(report.size for report in reports):
            return "Every priority in the buffer is zero, so nothing can be drawn."
        if not len(self):
            return "The buffer is empty. Add an episode first."
        longest = max(self.client.ask(Shard.longest))
        return f"No window of {request.length} steps fits: the longest episode held has {longest}."

    def _get(self, keys: Any) -> Columns:
        keys = _keys(keys)
        if keys.ndim != 1:
            raise InputError(f"keys must have shape (N,), not {keys.shape}.")
        self.client.flush()
        routes = self.client.route(keys) or {0: keys}
        sent = [self.client.handles[shard].call(Shard.get, keys[mine]) for shard, mine in routes.items()]
        return scatter([reply.result() for reply in sent], list(routes.values()))


def _reattach(cls: type[ReplayBuffer], plan: BufferPlan, handles: list[ActorHandle], state: Any) -> ReplayBuffer:
    replay = cls.attach(plan, ShardClient(handles, plan.shards))
    if state:
        replay.load_state(state)
    return replay


def _check_draw(size: Any, beta: Any) -> None:
    if type(size) is int and type(beta) is float and 0 < size <= MAX_BATCH and 0 <= beta <= 1:
        return
    whole("The batch size", size)
    number("The batch size", size, most=MAX_BATCH)
    number("beta", beta, least=0, most=1)


def _keys(keys: Any) -> np.ndarray:
    """A copy, since an update may be sent after the caller has changed its array."""
    array = np.asarray(from_torch(keys))
    if array.size and (array.dtype.kind not in "iu" or array.itemsize != 8):
        raise InputError(f"keys must be the int64 values of batch.key, not {array.dtype} values.")
    return array.astype(np.int64)
