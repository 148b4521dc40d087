"""Reading a buffer's content back as episodes."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from distreplay.core.errors import RunError
from distreplay.core.rpc import ActorHandle
from distreplay.replay.episode import INTERVENTION, Episode
from distreplay.replay.io.loading import segments
from distreplay.replay.journal.log import SEGMENT_BYTES
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.layout import CONTINUES, INTERVENED, IS_STEP, PIECE, TERMINATED, Layout
from distreplay.replay.storage.rows import observe
from distreplay.replay.storage.shard import Shard
from distreplay.replay.storage.store import as_words

Run = dict[str, np.ndarray]  # by field, T+1 rows of observations and T of the rest


def stream(handle: ActorHandle[Shard]) -> Iterator[Block]:
    """Yield the rows that a shard holds, oldest first. Those of episodes that are set aside are no steps."""
    held = handle.call(Shard.snapshot).result()
    start = held["tail"]
    stop = held["head"]
    while start < stop:
        if (block := handle.call(Shard.read, start, stop, SEGMENT_BYTES).result()) is None:
            raise RunError("Steps were evicted while the buffer's episodes were being read. Stop adding first.")
        start += len(block.rows)
        yield from without_aside([Block(block.rows, {}, block.frames)], held["aside"])


def without_aside(blocks: Iterable[Block], aside: Collection[int]) -> Iterator[Block]:
    """Yield the same rows, but with no steps among those of the episodes with these ids."""
    for block in blocks:
        if (left_out := np.isin(block.rows["episode"], list(aside))).any():
            block = block._replace(rows=block.rows.copy())
            block.rows["flags"][left_out] &= ~IS_STEP
        yield block


def episodes_of(stores: Iterable[Iterator[Block]], layout: Layout, marks: bool) -> Iterator[Episode]:
    """Yield each unbroken run of steps as an episode. Those stored in pieces are joined, and come last.

    With `marks`, each has `is_intervention` in its info.
    """
    pieces = []  # with their frames still compressed
    for blocks in stores:
        for segment in segments(blocks, layout.spec.history):
            if segment.rows["flags"][0] & PIECE:
                pieces.append(segment)
            else:
                yield _episode([_run(segment, layout)], layout, marks)
    chain: list[Run] = []
    for run in (_run(piece, layout) for piece in sorted(pieces, key=_first_step)):
        if chain and (run["episode"][0] != chain[-1]["episode"][0] or run["step"][0] != chain[-1]["step"][-1] + 1):
            yield _episode(chain, layout, marks)
            chain = []
        chain.append(run)
    if chain:
        yield _episode(chain, layout, marks)


def with_context(segment: Block, layout: Layout) -> Episode:
    """Return all the rows of a segment as an episode, also those that it repeats from other pieces."""
    return _episode([_run(segment, layout, np.arange(len(segment.rows) - 1))], layout, marks=False)


def _first_step(segment: Block) -> tuple[int, int]:
    row = segment.rows[np.argmax(segment.rows["flags"] & IS_STEP)]
    return row["episode"], row["step"]


def _run(segment: Block, layout: Layout, owned: np.ndarray | None = None) -> Run:
    """Read the steps at the indices `owned`, which by default are those that can be drawn."""
    rows = layout.unpack(segment)
    if owned is None:
        owned = np.flatnonzero(rows["flags"] & IS_STEP)
    slots = np.append(owned, owned[-1] + 1)
    run = {name: rows[name][owned] for name in ("episode", "step", "reward", "flags", "ahead")}
    for name, field in layout.fields.items():
        run[name] = field.decode(observe(as_words(rows), field, slots if name.startswith("obs/") else owned))
    return run


def _episode(chain: list[Run], layout: Layout, marks: bool) -> Episode:
    whole = {}
    for name in chain[0]:
        stop = -1 if name.startswith("obs/") else None
        whole[name] = np.concatenate([*(run[name][:stop] for run in chain[:-1]), chain[-1][name]])
    flags = int(whole["flags"][-1])
    is_last = whole["ahead"][-1] == 1
    extra, info = ({f.name.partition("/")[2]: whole[f.name] for f in layout.group(g)} for g in ("extra", "info"))
    if marks:
        info.setdefault(INTERVENTION, whole["flags"] & INTERVENED != 0)
    return Episode(
        obs=layout.spec.stored.nest(whole, "obs/"),
        action=layout.spec.action.nest(whole, "action/"),
        reward=whole["reward"],
        terminated=bool(is_last and flags & TERMINATED),
        extra=extra,
        info=info,
        id=int(whole["episode"][0]),
        start=int(whole["step"][0]),
        continues=bool(flags & CONTINUES or not is_last),
    )
