"""A spool's files of records. A file's name says all that is needed to send it, so no other file can cost it."""

import itertools
import re
import secrets
import time
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

STEPS = ".steps"
TAKE_BACK = ".back"
_NAME = re.compile(
    r"([A-Za-z0-9-]{1,64})_([0-9]{12})_([0-9]{1,9})_([0-9]{1,12})_([0-9a-f]{8})_([0-9a-z-]{1,32})_([0-9a-f]{12})"
    r"(\.steps|\.back)"
)


@dataclass(eq=False, kw_only=True)
class Piece:
    """An episode or a part of a long one; or an empty file, which takes back the episode that ends before `first`.

    Each start of a client is an actor with a new name, which numbers its steps from 0.
    """

    actor: str
    first: int  # how many steps the actor took before this piece's own
    before: int  # steps that it repeats before those
    start: int  # the step in its episode of its first record
    salt: int  # of its episode, for the records' checks
    run: str
    layout: str  # the name of its records' dtype
    kind: str = STEPS
    # What follows is not in the name.
    steps: int = 0  # its own
    size: int = 0
    continues: bool = False
    done: int = 0  # the actor's number up to which the run has stored or refused its steps
    damaged: bool = False

    @property
    def name(self) -> str:
        place = f"{self.actor}_{self.first:012d}_{self.before}_{self.start}"
        return f"{place}_{self.salt:08x}_{self.run}_{self.layout}{self.kind}"

    @property
    def stop(self) -> int:
        return self.first + self.steps

    @property
    def episode_first(self) -> int:
        """The actor's number of the episode's first step."""
        return self.first - self.before - self.start

    def renamed_for_later(self) -> "Piece":
        """The piece under an actor of its own, so that the later ones do not make the run take it for a repeat."""
        return replace(self, actor=new_actor(), first=0)


def parse(path: Path) -> Piece | None:
    """The piece that a file's name stands for, or None if no client names a file so."""
    found = _NAME.fullmatch(path.name)
    if not found:
        return None
    actor, first, before, start, salt, run, layout, kind = found.groups()
    piece = Piece(
        actor=actor,
        first=int(first),
        before=int(before),
        start=int(start),
        salt=int(salt, 16),
        run=run,
        layout=layout,
        kind=kind,
    )
    return piece if piece.name == path.name else None


def new_actor() -> str:
    return f"{max(int(time.time()), 0)}-{secrets.token_hex(6)}"


def episode_salt(actor: str, episode_first: int) -> int:
    return zlib.crc32(f"{actor} {episode_first}".encode())


def put_in_order(pieces: list[Piece], dtypes: dict[str, np.dtype], lookahead: int) -> list[Piece]:
    """Work out from their names and sizes which steps are each piece's own. Those that have none are left out.

    A piece's own steps end where those of the next begin. If its file is shorter than that, it has lost some.
    """
    of_steps = sorted((piece for piece in pieces if piece.kind == STEPS), key=lambda piece: (piece.actor, piece.first))
    for piece in of_steps:
        records = -(-piece.size // dtypes[piece.layout].itemsize)  # one that is cut short counts
        piece.steps = records - 1 - piece.before
    kept = [piece for piece in pieces if piece.kind == TAKE_BACK]
    for _, group in itertools.groupby(of_steps, lambda piece: piece.actor):
        own = list(group)
        if len(own) > 1 and _is_unfinished_copy(own[-1], own[-2], dtypes[own[-1].layout].itemsize, lookahead):
            own.pop()
        for piece, following in itertools.pairwise(own):
            piece.steps = following.first - piece.first
            piece.continues = following.salt == piece.salt
        kept += [piece for piece in own if piece.steps > 0]
    return sorted(kept, key=lambda piece: (piece.actor, piece.first, piece.kind == STEPS))


def _is_unfinished_copy(last: Piece, earlier: Piece, record_bytes: int, lookahead: int) -> bool:
    """Whether the client died while it began `last` with the records that `earlier` ends in."""
    copied = last.size // record_bytes - 1 - last.before
    return last.salt == earlier.salt and copied < min(lookahead, earlier.stop - last.first)
