"""Reading a piece: its sound records become the tensors of a message, and the steps that damage has cost are named."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.client.pieces import Piece
from distreplay.client.protocol import RunDescription
from distreplay.client.records import are_sound
from distreplay.client.stamp import UNKNOWN
from distreplay.core.errors import CorruptError
from distreplay.core.files import retried


@dataclass(frozen=True)
class Stretch:
    """Steps that follow each other without a gap. A piece with no damage is one stretch."""

    first: int  # the actor's number of its first own step
    steps: int  # its own
    before: int  # steps that it repeats before those
    start: int  # the step in its episode of its first record, as the run is told
    continues: bool
    records: np.ndarray

    @property
    def stop(self) -> int:
        return self.first + self.steps

    def tensors(self, scored: bool = True, taken_back: bool = False) -> dict[str, np.ndarray]:
        """The stretch as it goes into a message. The arrays are views of the records."""
        records = self.records
        last = records[-1]
        found: dict[str, Any] = {}
        for name in records.dtype.names or ():
            group = name.partition("/")[0]
            if group == "obs":
                found[name] = records[name]
            elif group in ("action", "info", "memory", "reward", "intervened"):
                found[name] = records[name][1:]
        found["start"] = self.start
        found["before"] = self.before
        found["after"] = len(records) - 1 - self.before - self.steps
        found["continues"] = self.continues
        found["terminated"] = last["terminated"] and not self.continues
        if taken_back or last["rerecord"]:
            found["rerecord"] = True
        elif scored and (last["terminated"] or last["truncated"]) and not self.continues:
            found |= _score(last)
        return {name: np.asarray(values) for name, values in found.items()}


@dataclass(frozen=True)
class Reading:
    stretches: list[Stretch]
    lost: list[range]  # the steps of the piece, by their place in the episode, that are in no stretch
    damaged: bool  # whether any record is bad or missing


def read_piece(path: Path, piece: Piece, dtype: np.dtype, run: RunDescription) -> Reading:
    """A bad record costs its own step and the next, which acted on its observation, and `run.history` more.

    Raises `Unreadable` if the system cannot read the file, which is not damage.
    """
    try:
        data = retried(path, lambda: _read(path, piece.size))
    except CorruptError:  # it is missing
        data = np.empty(0, np.uint8)
    records = data[: len(data) - len(data) % dtype.itemsize].view(dtype)
    sound = are_sound(records, piece.salt, piece.start)
    edges = np.flatnonzero(np.diff(sound, prepend=False, append=False)).reshape(-1, 2).tolist()
    stretches = [stretch for begin, end in edges if (stretch := _stretch(records, begin, end, piece, run))]
    begins = [piece.first, *(stretch.stop for stretch in stretches)]
    ends = [*(stretch.first for stretch in stretches), piece.stop]
    zero = piece.episode_first
    lost = [range(begin - zero, end - zero) for begin, end in zip(begins, ends, strict=True) if begin < end]
    return Reading(stretches, lost, bool(lost) or not sound.all() or records.nbytes < piece.size)


def _read(path: Path, size: int) -> np.ndarray:
    data = np.empty(size, np.uint8)
    with path.open("rb") as file:
        return data[: file.readinto(data.data)]


def _stretch(records: np.ndarray, begin: int, end: int, piece: Piece, run: RunDescription) -> Stretch | None:
    """The piece's own steps among the sound records from `begin` to `end`. Step i leads from record i to the next."""
    own_begin = max(begin, piece.before)
    own_end = min(end - 1, piece.before + piece.steps)
    start = piece.start + begin
    continues = piece.continues and end == len(records)
    if run.piece_steps is None:  # each stretch goes as an episode of its own
        if run.stacks and piece.start + own_begin:  # which would have to begin with a stack of one frame
            return None
        begin = own_begin
        start = 0
        continues = False
    elif begin:
        own_begin = max(own_begin, begin + run.history)
    if own_begin >= own_end:
        return None
    return Stretch(
        first=piece.first + own_begin - piece.before,
        steps=own_end - own_begin,
        before=own_begin - begin,
        start=start,
        continues=continues,
        records=records[begin : end if continues else own_end + 1],
    )


def _score(last: np.void) -> dict[str, Any]:
    """The tensors that describe an episode, from its last record."""
    found = {"return": last["return"], "length": last["step"], "assisted": last["assisted"]}
    if not np.isnan(last["success"]):
        found["success"] = bool(last["success"])
    if last["policy_id"] != UNKNOWN:
        found["policy_id"] = last["policy_id"]
        found["policy_updates"] = last["policy_updates"]
    return found
