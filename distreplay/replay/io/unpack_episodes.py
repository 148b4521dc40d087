"""Reading a buffer's content back as episodes."""

from collections.abc import Iterable, Iterator

import numpy as np

from distreplay.errors import RunError
from distreplay.replay.episode import Episode
from distreplay.replay.io.loading import segments
from distreplay.replay.journal.log import SEGMENT_BYTES
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.layout import CONTINUES, IS_STEP, PIECE, TERMINATED, Layout
from distreplay.replay.storage.rows import observe
from distreplay.replay.storage.shard import Shard
from distreplay.replay.storage.store import as_words
from distreplay.rpc import ActorHandle

Run = dict[str, np.ndarray]  # by field, T+1 rows of observations and T of the rest


def stream(handle: ActorHandle[Shard]) -> Iterator[Block]:
    """Yield the rows that a shard holds, oldest first."""
    held = handle.call(Shard.snapshot).result()
    start, stop = held["tail"], held["head"]
    while start < stop:
        if (block := handle.call(Shard.read, start, stop, SEGMENT_BYTES).result()) is None:
            raise RunError("Steps were evicted while the buffer's episodes were being read. Stop adding first.")
        start += len(block.rows)
        yield Block(block.rows, {}, block.frames)


def episodes_of(stores: Iterable[Iterator[Block]], layout: Layout) -> Iterator[Episode]:
    """Yield each unbroken run of steps as an episode. Those stored in pieces are joined, and come last."""
    pieces = []  # with their frames still compressed
    for blocks in stores:
        for segment in segments(blocks, layout.spec.history):
            if segment.rows["flags"][0] & PIECE:
                pieces.append(segment)
            else:
                yield _episode([_run(segment, layout)], layout)
    chain: list[Run] = []
    for run in (_run(piece, layout) for piece in sorted(pieces, key=_first_step)):
        if chain and (run["episode"][0] != chain[-1]["episode"][0] or run["step"][0] != chain[-1]["step"][-1] + 1):
            yield _episode(chain, layout)
            chain = []
        chain.append(run)
    if chain:
        yield _episode(chain, layout)


def _first_step(segment: Block) -> tuple[int, int]:
    row = segment.rows[np.argmax(segment.rows["flags"] & IS_STEP)]
    return row["episode"], row["step"]


def _run(segment: Block, layout: Layout) -> Run:
    rows = layout.unpack(segment)
    owned = np.flatnonzero(rows["flags"] & IS_STEP)
    slots = np.append(owned, owned[-1] + 1)
    run = {name: rows[name][owned] for name in ("episode", "step", "reward", "flags", "ahead")}
    for name, field in layout.fields.items():
        run[name] = field.decode(observe(as_words(rows), field, slots if name.startswith("obs/") else owned))
    return run


def _episode(chain: list[Run], layout: Layout) -> Episode:
    whole = {}
    for name in chain[0]:
        stop = -1 if name.startswith("obs/") else None
        whole[name] = np.concatenate([*(run[name][:stop] for run in chain[:-1]), chain[-1][name]])
    flags, is_last = int(whole["flags"][-1]), whole["ahead"][-1] == 1
    extra, info = ({f.name.partition("/")[2]: whole[f.name] for f in layout.group(g)} for g in ("extra", "info"))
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
