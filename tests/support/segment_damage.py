"""Damages one segment of a stored buffer at a time, and judges what the readers make of it."""

import io
import json
import re
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np

from distreplay import ReplayBuffer
from distreplay.core.errors import CorruptError, InputError
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.journal.segment import check_segment, read_segment

STORED = Path(__file__).parents[1] / "checkpoint/stored"
SAMPLES = [f"format-2/buffers/{name}" for name in ("options", "frames", "frames-zstd", "journal")]
SAMPLES.append("0.2.0/buffers/options")
EXTREMES = 0, 1, 2, 7, 2**15, 2**16 - 1, 2**30, 2**31 - 1, 2**31, 2**32 - 1
VALUES = None, -1, 2**62, 1.5, "text", [], {}, [[]], True


def accident(data, others, rng):
    """Return a file as a disk or a copy may leave it."""
    data = bytearray(data)
    at = rng.randrange(len(data))
    kind = rng.randrange(8)
    if kind == 0:
        for _ in range(rng.choice([1, 1, 2, 8])):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    elif kind == 1:
        del data[rng.choice([0, at]) :]
    elif kind == 2:
        data[at : at + 512] = bytes(len(data[at : at + 512]))
    elif kind == 3:
        data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
    elif kind == 4:
        data[at:] = rng.choice(others)[at:]
    elif kind == 5:
        data = rng.choice([b"", data]) + rng.choice(others)
    else:  # a field of one of the zip's headers, which no CRC covers
        headers = [found.start() for found in re.finditer(rb"PK[\1\3\5]", data)] or [0]
        at = rng.choice(headers) + rng.randrange(46)
        width = rng.choice([1, 2, 4])
        data[at : at + width] = struct.pack("<I", rng.choice(EXTREMES))[:width]
    return bytes(data)


def forgery(data, rng):
    """Return a zip whose CRCs are right, with one member that is not as a segment has it."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice(list(members))
    member = bytearray(members[name])
    kind = rng.randrange(6)
    if kind == 0:
        del members[name]
        if rng.random() < 0.5:
            members[rng.choice(["other.npy", "priorities/other.npy", "../rows.npy"])] = member
    elif kind == 1:
        members[name] = accident(member, [member], rng)
    elif name.endswith(".json"):
        about = json.loads(member)
        part = rng.choice([about, about.get("state", about)])
        part[rng.choice(list(part))] = rng.choice(VALUES)
        members[name] = json.dumps(about)
    elif kind == 2:
        members[name] = re.sub(rb"\(\d+", b"(%d" % rng.choice([-1, 10**12, *EXTREMES]), member, count=1)
    elif kind == 3:
        members[name] = re.sub(rb"'[<|]\w\d'", rng.choice([b"'|O8'", b"'>f8'", b"'<U9'", b"[[[[["]), member, count=1)
    else:
        at = rng.randrange(0, len(member), 4)
        member[at : at + 4] = struct.pack("<I", rng.choice(EXTREMES))
        members[name] = member
    forged = io.BytesIO()
    with zipfile.ZipFile(forged, "w", rng.choice([zipfile.ZIP_STORED] * 20 + [zipfile.ZIP_DEFLATED])) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return forged.getvalue()


def steps_of(replay):
    """Each step's values, by its lasting identity."""
    keys = replay.keys()
    if not len(keys):
        return {}
    batch = replay.get(keys)
    return {
        (batch.episode[i], batch.step[i]): (_row(batch.obs, i), _row(batch.action, i), _row(batch.reward, i))
        for i in range(len(keys))
    }


def _row(tree, index):
    if isinstance(tree, dict):
        tree = tuple(tree.values())
    return [_row(part, index) for part in tree] if isinstance(tree, tuple) else tree[index].tobytes()


class Target:
    """A copy of a stored buffer."""

    def __init__(self, sample, scratch):
        self.folder = shutil.copytree(STORED / sample, scratch / sample)
        saved = SavedReplay(self.folder)
        saved.check_files()
        self._chunks = saved.data
        self._dtype = saved.layout.stored.dtype
        self._entries = [entry for store in saved.stores for entry in store["chunks"]]
        self._files = [(self._chunks / entry["file"]).read_bytes() for entry in self._entries]
        self._read = [self._read_alone(entry) for entry in self._entries]
        self._steps = steps_of(ReplayBuffer.load(self.folder))
        self._skips_damage = saved.has_journal

    def try_one(self, rng, load):
        """Damage a segment, read it, with `load` open the whole buffer, and restore it. Returns what came of that.

        After an accident, whatever is not refused must be right. A forgery has no right value, so it may be anything
        but a crash or an error that is not an InputError.
        """
        index = rng.randrange(len(self._entries))
        entry = self._entries[index]
        sound = self._files[index]
        forged = "sha256" not in entry and rng.random() < 0.3
        path = self._chunks / entry["file"]
        path.write_bytes(forgery(sound, rng) if forged else accident(sound, self._files, rng))
        read = self._read_alone(entry)
        if not forged:
            assert read in ((None, None), self._read[index])
        if load or (forged and None not in read):
            self._load(forged, whole=None not in read)
        path.write_bytes(sound)
        return f"{'forgery' if forged else 'accident'}, {'refused' if None in read else 'read'}"

    def _read_alone(self, entry):
        def unless_refused(read):
            try:
                return read()
            except CorruptError as error:
                assert entry["file"] in str(error)
                return None

        about = unless_refused(lambda: check_segment(self._chunks, entry))
        block = unless_refused(lambda: read_segment(self._chunks, entry, self._dtype))
        if block is None:
            return about, None
        priorities = {name: values.tolist() for name, values in block.priorities.items()}
        return about, (block.rows.tobytes(), block.frames.tobytes(), priorities)

    def _load(self, forged, whole):
        for skip_damaged in False, True:
            try:
                replay = ReplayBuffer.load(self.folder, skip_damaged=skip_damaged)
                with np.errstate(all="ignore"):
                    steps = steps_of(replay)
                    if forged and steps:
                        replay.sample(8)
            except InputError:
                assert forged or not (whole or skip_damaged)
                continue
            if forged:
                continue
            assert whole or skip_damaged or self._skips_damage
            # An episode that is cut off at the gap has shorter n-step returns.
            assert all(self._steps[step][:2] == values[:2] for step, values in steps.items())
            assert not whole or steps == self._steps
