"""The buffer that users call, with its shards in this process or on Ray. The work is in encode, routing and io."""

import logging
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from distreplay.core.errors import DiskFull, InputError, RunError
from distreplay.core.files import make_folder
from distreplay.core.rpc import ActorHandle, LocalHandle
from distreplay.core.validation import number, whole
from distreplay.replay.batch import Batch, ImageMaker, Sequences, Unpacker, decode_images
from distreplay.replay.encode import check_keys, check_priorities, encode, with_priorities
from distreplay.replay.episode import Episode
from distreplay.replay.io.loading import SavedReplay, holds_journal
from distreplay.replay.io.saving import DATA_FOLDERS, save_replay
from distreplay.replay.io.unpack_episodes import episodes_of, stream
from distreplay.replay.journal.folder import SegmentFolder
from distreplay.replay.options import Hindsight, Prioritized
from distreplay.replay.plan import MAX_BATCH, BufferPlan, disk_folder
from distreplay.replay.routing.prefetch import Batches
from distreplay.replay.routing.sampler import Sampler
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.spec import MAX_STEPS, Spec
from distreplay.replay.storage.drawing import DrawRequest
from distreplay.replay.storage.layout import PIECE
from distreplay.replay.storage.rows import Columns
from distreplay.replay.storage.running_return import RunningReturns
from distreplay.replay.storage.shard import Shard, ShardPlan
from distreplay.replay.writer import Writer

log = logging.getLogger(__name__)


class ReplayBuffer:
    """Holds the newest `capacity` observations: an episode of T steps takes T+1.

    docs/replay.md describes the further `options`: storage, compress, frame_stack, extra, info, masks,
    derived, reward_clip, further_priorities, window, sequences, whole_episodes and demo_share.
    Bad input raises `ValueError` and leaves the buffer as it was.
    """

    _segments: SegmentFolder | None = None  # where it was last saved or loaded
    _damaged: Sequence[str] = ()  # the files there that the load left out, which a save would delete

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
        disk: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        spec = Spec.of(observation_space, action_space, priority=priority, n_step=n_step, gamma=gamma, **options)
        self._create(BufferPlan(spec, hindsight, capacity, shards, disk_folder(disk)), seed)

    @classmethod
    def attach(cls, plan: BufferPlan, router: ShardRouter, seed: Any = None) -> Self:
        """Make a buffer that uses existing shards through `router`."""
        self = cls.__new__(cls)
        self._connect(plan, router, seed)
        return self

    # Adding

    def add(self, episode: Episode, priorities: Any = None, *, demo: bool = False) -> None:
        """Add an episode. `priorities` is |δ| for each step, or a dict of those by name. The default is the maximum."""
        self.add_all([episode], [priorities], demo=demo)

    def add_all(
        self, episodes: Sequence[Episode], priorities: Sequence[Any] | None = None, *, demo: bool = False
    ) -> None:
        """Add several episodes to one shard in one call: all of them, or none."""
        if priorities is not None and len(priorities) != len(episodes):
            raise InputError(f"There are {len(episodes)} episodes, but priorities for {len(priorities)}.")
        with self._lock, _Rollback(self):
            self.add_rows([self._encode(episode, demo) for episode in episodes], priorities, demo=demo)

    def encode(self, episode: Episode, demo: bool = False, *, alone: bool = False) -> np.ndarray:
        """Check an episode and pack it for `add_rows`. With `alone`, one whose start is gone is not a piece."""
        with self._lock, _Rollback(self):
            return self._encode(episode, demo, alone)

    def add_rows(
        self, packed: Sequence[np.ndarray], priorities: Sequence[Any] | None = None, *, demo: bool = False
    ) -> None:
        """Add episodes that `encode` has packed, as `add_all` does."""
        if demo and self.router.demos is None:
            raise InputError("This buffer keeps no demonstrations. Make it with a demo_share, such as 0.5.")
        if not packed:
            return
        for rows in packed:
            self.plan.layout.check_rows(rows)
        given = [None] * len(packed) if priorities is None else priorities
        with self._lock:
            block = self.plan.layout.pack(with_priorities(self.spec, packed, given, self.router.max_priorities))
            self._running_returns.carry_into(block.rows)
            self.router.push(self.router.shards if demo else self.router.next_shard(), block)

    def writer(
        self, env: Any = None, *, piece_steps: int | None = None, prepare: Callable[[Episode], Episode] | None = None
    ) -> Writer:
        """Return a writer, which takes single steps. Given a vector env, it follows its size and autoreset mode.

        `prepare`, such as a `Labeller`, gets each episode before it is added.
        """
        if not hasattr(env, "num_envs"):
            return Writer(self, piece_steps=piece_steps, prepare=prepare)
        mode = env.metadata.get("autoreset_mode", "NextStep")
        return Writer(self, env.num_envs, getattr(mode, "value", mode), piece_steps, prepare)

    def new_episode_id(self) -> int:
        with self._lock:
            self._next_id += 1
            return self._next_id - 1

    # Setting aside. An episode is named by its id, as in `batch.episode`.

    def set_aside(self, episodes: Iterable[int]) -> int:
        """Stop drawing from some episodes, and leave them out of `episodes()`. Returns how many steps they have.

        They stay in the buffer, and in its saves and journal, until their turn to be evicted.
        """
        return self._tell_shards(Shard.set_aside, episodes)

    def put_back(self, episodes: Iterable[int]) -> int:
        """Undo `set_aside`. Returns how many steps the episodes have."""
        return self._tell_shards(Shard.put_back, episodes)

    def episodes_aside(self) -> list[int]:
        """Return the ids of the episodes that are set aside, and of which steps are still held."""
        with self._lock:
            return sorted({episode for of_shard in self.router.ask(Shard.episodes_aside) for episode in of_shard})

    # Drawing. `by` names a further priority; `uniform` ignores priorities.

    def sample(self, batch_size: int, beta: float = 0.4, *, uniform: bool = False, by: str | None = None) -> Batch:
        """Draw n-step transitions independently."""
        return self.draw(DrawRequest(self.spec.priority_name(by, uniform)), batch_size, beta)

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
        """Draw windows of `length` consecutive steps of one episode, independently."""
        whole("length", length, most=MAX_STEPS)
        return self.draw(DrawRequest(self.spec.priority_name(by, uniform), int(length), ends_only), batch_size, beta)

    def sample_sequences(
        self, batch_size: int, beta: float = 0.4, *, uniform: bool = False, by: str | None = None
    ) -> Sequences:
        """Draw the sequences that the option `sequences` describes, independently."""
        request = DrawRequest(self.spec.priority_name(by, uniform), self.spec.sequence_steps, sequences=True)
        return self.draw(request, batch_size, beta)

    def sample_episodes(
        self, count: int, beta: float = 0.4, *, uniform: bool = False, by: str | None = None
    ) -> Sequences:
        """Draw whole episodes without repeats, padded to the longest of them."""
        name = self.spec.priority_name(by, uniform)
        _check_draw(count, beta)
        return self._unpack(self._sampler.episodes(name, count), name, beta)

    def draw(self, request: DrawRequest, size: int, beta: float) -> Any:
        """Draw the transitions or windows that `request` describes, as `sample` and `sample_windows` do."""
        _check_draw(size, beta)
        self.plan.check_draw(size, request.length, request.ends_only)
        return self._unpack(self._sampler.draw(request, size), request.by, beta)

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
        sequences: bool = False,
        on_device: bool = False,
        images: ImageMaker = decode_images,
    ) -> Batches:
        """Iterate for ever over batches, windows of a `length`, or `sequences`. It waits while there are none.

        Any add or update shows within `max_staleness` batches. A function `beta` is called for each batch.
        Without `decode`, floats that are stored as bytes come as bytes.
        With `on_device`, a shard beside a learner gives the observations that it mirrors as tensors, never decoded.
        `images` makes the images from the frames of any other shard.
        """
        _check_draw(batch_size, 0 if callable(beta) else beta)
        whole("max_staleness", max_staleness, least=0)
        whole("length", length, most=MAX_STEPS, optional=True)
        if ends_only and length is None:
            raise InputError("ends_only is for windows. Give a length too.")
        if sequences and length is not None:
            raise InputError("Sequences have the length that the buffer was made with. Give no other.")
        steps = self.spec.sequence_steps if sequences else int(length or 0)
        request = DrawRequest(
            self.spec.priority_name(by, uniform), steps, ends_only, sequences=sequences, on_device=on_device
        )
        if request.unit >= self.capacity and not self.spec.demo_share:  # it would wait for ever
            raise InputError(f"No window of {length:,} steps fits in capacity={self.capacity:,}. Lower the length.")
        self.plan.check_draw(batch_size, request.length, ends_only, decode)

        def finish(columns: Columns) -> Any:
            now = beta() if callable(beta) else beta
            _check_draw(batch_size, now)
            return self._unpack(columns, request.by, now, decode, images)

        return Batches(self._sampler, request, batch_size, max_staleness, finish)

    def update_priorities(self, keys: Any, priorities: Any, *, by: str | None = None) -> None:
        """Set |δ| for drawn steps. A key whose step is gone is counted and dropped; padding (-1) is passed over."""
        name = self.spec.priority_name(by)
        if name is None:
            raise InputError("This buffer is uniform. Make it with priority=Prioritized() to set priorities.")
        keys = check_keys(keys)
        values = check_priorities(priorities, keys.shape, self.spec.priorities[name])
        with self._lock:
            self.router.update(name, keys.ravel(), values)

    # Reading

    def get(self, keys: Any) -> Batch:
        """Return the transitions that start at `keys`, under their own goals and with a weight of 1."""
        return self._unpack(self._sampler.get(check_keys(keys)), None, 0)

    def get_priorities(self, keys: Any, *, by: str | None = None) -> np.ndarray:
        """Return the stored priority, |δ| + eps, of each key."""
        if (name := self.spec.priority_name(by)) is None:
            raise InputError("This buffer is uniform, and has no priorities.")
        return self._sampler.get(check_keys(keys))[f"priority/{name}"]

    def keys(self) -> np.ndarray:
        """Return the keys of all steps that can be drawn."""
        with self._lock:
            return np.concatenate(self.router.ask(Shard.keys))

    def episodes(self) -> Iterator[Episode]:
        """Yield every episode that is held and not set aside, demonstrations last.

        One whose start was evicted has a `start` above 0. If a person took any step, all have `is_intervention`.
        """
        marks = self.stats()["interventions"] > 0
        return episodes_of(map(stream, self.router.handles), self.plan.layout, marks)

    def stats(self) -> dict[str, Any]:
        """Return sizes and counters over all shards, and under `shards` for each."""
        with self._lock:
            each = self.router.ask(Shard.stats)
        totals = {name: sum(shard[name] for shard in each) for name in each[0] if name != "age_sum"}
        return {**totals, "capacity": self.capacity, "shards": each[: self.router.shards]}

    def __len__(self) -> int:
        with self._lock:
            return sum(totals.size for totals in self.router.ask(Shard.totals, DrawRequest()))

    # Saving

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the rows that `folder` lacks. An earlier save there is replaced only once the new one is whole."""
        folder = Path(folder).expanduser().resolve()
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. A buffer is saved as a folder.")
        if holds_journal(folder):
            raise InputError(f"{folder} is a journal, which only the buffer that opens it may write. Save elsewhere.")
        with self._lock:
            len(self)  # this sends waiting updates, and finds a closed buffer out before any folder is made
            chunks = make_folder(folder / DATA_FOLDERS[0])
            if self._segments is None or self._segments.path != chunks:
                self._segments = SegmentFolder(chunks)
            elif self._damaged:
                self._segments.copy_aside(self._damaged)
            self._damaged = ()
            save_replay(self._segments, self.router.handles, self._description())

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        hindsight: Hindsight | None = None,
        capacity: int | None = None,
        shards: int | None = None,
        seed: int | None = None,
        skip_damaged: bool = False,
        **options: Any,
    ) -> Self:
        """Open what either kind of buffer saved. Functions are not saved, so pass `hindsight` again.

        `options` may change how steps are drawn, `compress` and `disk`, but not what is stored. Without a `seed`,
        the saved random state goes on. With `skip_damaged`, a damaged file costs only its own steps and a warning.
        """
        saved = SavedReplay(Path(folder).expanduser())
        shards = cls._shards_to_load(saved) if shards is None else shards
        saved.check_files(skip_damaged)  # first, as the plan must suit the steps that only a journal has
        plan = saved.plan(hindsight, saved.capacity if capacity is None else capacity, shards, options)
        self = cls.__new__(cls)
        self._segments = SegmentFolder(saved.data)
        self._damaged = saved.damaged
        try:
            self._create_from(saved, plan, seed, self._segments)
        except BaseException:
            self.close()
            raise
        return self

    def state(self) -> dict[str, Any]:
        """Return this buffer's random state and whose turn it is to get a push, as JSON values."""
        return {"rng": self._rng.bit_generator.state, "turn": self.router.turn}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self.router.turn = state["turn"] % self.router.shards

    def close(self) -> None:
        """Release the shards. This does nothing for a local buffer, whose memory is freed with it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a local buffer as an independent copy, and one on Ray as another user of the same shards."""
        self.router.flush()
        self.router.settle(everything=True, durable=False)
        state = None if self.router.remote else self.state()
        return _reattach, (type(self), self.plan, self.router.handles, state)

    # Inside

    @classmethod
    def _shards_to_load(cls, saved: SavedReplay) -> int:
        return 1

    def _start(self, plan: BufferPlan, shards: list[ShardPlan]) -> list[ActorHandle[Shard]]:
        plan.check_memory()
        return [LocalHandle(Shard(shard)) for shard in shards]

    def _create(self, plan: BufferPlan, seed: int | None, past: list[int] | None = None) -> None:
        whole("seed", seed, least=0, optional=True)
        if plan.disk and not plan.layout.frames:
            log.warning("disk has no effect, as no part of the observation is stored as a frame. See compress.")
        mine, theirs = np.random.SeedSequence(seed).spawn(2)
        self._connect(plan, ShardRouter(self._start(plan, plan.shard_plans(theirs, past)), plan.shards), mine)
        if past is None:
            self._next_id = 0

    def _create_from(self, saved: SavedReplay, plan: BufferPlan, seed: int | None, segments: SegmentFolder) -> None:
        self._create(plan, seed, [entry["incarnation"] for entry in saved.stores])
        if seed is not None:
            for entry in saved.stores:
                entry["rng"] = None
        elif "client" in saved.manifest:
            self.load_state(saved.manifest["client"])
        for shard, entry in saved.restore(self.router.handles, plan).items():
            segments.adopt(shard, entry)

    def _tell_shards(self, method: Callable[[Shard, list[int]], int], episodes: Iterable[int]) -> int:
        """Change some episodes in every shard, after this buffer's adds. It returns once any journal has that."""
        if not isinstance(episodes, Iterable):
            raise InputError(f"Give a list of the episodes' ids, not {episodes!r}.")
        ids = list(episodes)
        whole("An episode's id", *ids, least=-(2**63), most=2**63 - 1)
        with self._lock:
            self.router.settle(everything=True, durable=False)
            steps = sum(self.router.ask(method, [int(episode) for episode in ids]))
            self.router.await_journal()
        return steps

    def _description(self) -> dict[str, Any]:
        return {**self.plan.describe(), "client": self.state()}

    def _connect(self, plan: BufferPlan, router: ShardRouter, seed: Any) -> None:
        self.plan = plan
        self.router = router
        self.spec = plan.spec
        self.hindsight = plan.hindsight
        self.capacity = plan.capacity
        self.shard_capacity = plan.shard_capacity
        self._rng = np.random.default_rng(seed)
        self._unpack = Unpacker(plan.layout, plan.hindsight)
        self._running_returns = RunningReturns(plan.spec)
        self._sampler = Sampler(router, plan, self._rng)
        self._lock = router.lock
        self._next_id = secrets.randbits(62)  # other users of the shards, or a saved buffer, hold ids of their own

    def _encode(self, episode: Episode, demo: bool, alone: bool = False) -> np.ndarray:
        if not isinstance(episode, Episode):
            raise InputError(f"A buffer takes an Episode, not a {type(episode).__name__}.")
        episode_id = self.new_episode_id() if episode.id is None else episode.id
        rows = encode(self.plan.layout, episode, episode_id, self._rng, alone)
        if rows["flags"][0] & PIECE and (option := self.spec.needs_whole(self.hindsight)):
            raise InputError(f"{option} needs whole episodes, but this is a piece of one.")
        if not demo:
            self.plan.check_length(len(rows) - 1)
        return rows


class _Rollback:
    """A context manager that restores a buffer's next episode id, turn and random state if an add is refused."""

    def __init__(self, replay: ReplayBuffer) -> None:
        self._replay = replay
        self._next_id = replay._next_id
        self._turn = replay.router.turn
        self._random_state = replay._rng.bit_generator.state if replay.spec.masks else None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # After an interrupt or a lost shard the episodes may have been sent, so their ids stay taken.
        if isinstance(error, DiskFull) or (isinstance(error, Exception) and not isinstance(error, RunError)):
            self._replay._next_id = self._next_id
            self._replay.router.turn = self._turn
            if self._random_state:
                self._replay._rng.bit_generator.state = self._random_state


def _reattach(cls: type[ReplayBuffer], plan: BufferPlan, handles: list[ActorHandle[Shard]], state: Any) -> ReplayBuffer:
    replay = cls.attach(plan, ShardRouter(handles, plan.shards))
    if state:
        replay.load_state(state)
    return replay


def _check_draw(size: Any, beta: Any) -> None:
    if type(size) is int and type(beta) is float and 0 < size <= MAX_BATCH and 0 <= beta <= 1:
        return
    whole("The batch size", size, most=MAX_BATCH)
    number("beta", beta, least=0, most=1)
