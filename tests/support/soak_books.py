"""The soak's books: what its env made, what was acknowledged, and what the checkpoints held.

It reads checkpoints from the documented format, with none of distreplay's code.
"""

import contextlib
import json
from collections import Counter, defaultdict

import numpy as np

AT_RISK_SECONDS = 3.0
UNSEEN = -2


def numbers_of(rows):
    """The number of each row's step, or -1 for a row that is no step."""
    stream, step = rows["info/number"].astype(np.int64).T
    return np.where(rows["flags"] & 1, stream << 24 | step, -1)


class Books:
    def __init__(self, run, records, shards):
        self.run, self.records = run, records
        self.stored = [np.empty(0, np.int64) for _ in range(shards)]  # by position, all that a checkpoint has held
        self.held = []  # the positions of each shard in the newest checkpoint
        self.episodes = defaultdict(list)  # by process id: when each ended, and its numbers
        self.acknowledged = []
        self.confirmed = {}  # by process id and shard: when the newest episode that is acknowledged had ended
        self.deaths = {}  # by a worker's process id: when, with what, and since when a shard had been down
        self.workers = set()
        self._ended, self._offsets, self._manifest = {}, Counter(), None

    def update(self):
        self._read_records()
        for manifest in sorted(self.run.glob("checkpoints/[0-9]*/manifest.json"))[-1:]:
            if manifest != self._manifest:
                with contextlib.suppress(FileNotFoundError):  # the run removed it meanwhile
                    self._read_checkpoint(json.loads(manifest.with_name("replay.json").read_text()))
                    self._manifest = manifest

    def newest_saved(self, pid):
        """When the newest of a process's episodes that a checkpoint has held had ended, or 0."""
        episodes = self.episodes[pid]
        saved = np.isin([numbers[-1] for _, numbers in episodes], np.concatenate(self.stored))
        return max((ended for (ended, _), is_saved in zip(episodes, saved, strict=True) if is_saved), default=0)

    def balance(self, capacity):
        """Check every step's fate, and count them."""
        self.update()
        for stored, held in zip(self.stored, self.held, strict=True):
            assert len(stored) == held.stop and UNSEEN not in stored, "Some rows were in no checkpoint."
            assert len(held) == min(held.stop, capacity), "Rows were evicted too early."
        numbers = np.concatenate(self.stored)
        stored = set(numbers[numbers >= 0].tolist())
        assert len(stored) == np.count_nonzero(numbers >= 0), "A step is stored twice."
        assert len(set(self.acknowledged)) == len(self.acknowledged), "A step was acknowledged twice."
        assert not (lost := set(self.acknowledged) - stored), f"{len(lost)} acknowledged steps are lost."
        counts = Counter({"steps stored, each once": len(stored), "steps acknowledged": len(self.acknowledged)})
        counts["steps evicted in their turn"] = sum(
            int(np.count_nonzero(rows[: held.start] >= 0)) for rows, held in zip(self.stored, self.held, strict=True)
        )
        oldest = 0.0
        for pid in self.workers:
            for ended, episode in self.episodes[pid]:
                if missing := len(set(episode) - stored):
                    assert pid in self.deaths, f"Worker {pid} was never killed, and lost {missing} steps."
                    died, victim, down_since = self.deaths[pid]
                    assert (down_since or died) - ended < AT_RISK_SECONDS, f"A step {died - ended:.1f} s old is lost."
                    counts[f"finished steps lost with a {victim}{' while a shard was down' * bool(down_since)}"] += (
                        missing
                    )
                    oldest = max(oldest, 0 if down_since else died - ended)
        counts["ms from the oldest lost episode's end to its kill, with no shard down"] = round(oldest * 1000)
        return counts

    def _read_records(self):
        for path in self.records.iterdir():
            if path.stat().st_size == self._offsets[path]:
                continue
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                lines = [line for line in file.read().splitlines(keepends=True) if line.endswith(b"\n")]
            self._offsets[path] += sum(map(len, lines))
            pid = int(path.name.partition("-")[0])
            for line in map(json.loads, lines):
                if "episode" in line:
                    self.episodes[pid].append((line["at"], line["episode"]))
                    self._ended[line["episode"][-1]] = line["at"]
                else:
                    self.acknowledged += line["acknowledged"]
                    self.confirmed[pid, line["shard"]] = self._ended.get(line["acknowledged"][-1], 0)

    def _read_checkpoint(self, replay):
        dtype = np.dtype([(name, kind, tuple(shape)) for name, kind, shape in replay["row"]])
        for shard, store in enumerate(replay["stores"]):
            assert store["head"] >= len(self.stored[shard]), "A shard went back."
            grown = np.full(store["head"] - len(self.stored[shard]), UNSEEN)
            stored = self.stored[shard] = np.concatenate((self.stored[shard], grown))
            assert sum(chunk["rows"] for chunk in store["chunks"]) >= store["head"] - store["tail"], "Rows are missing."
            for chunk in store["chunks"]:
                with np.load(self.run / "checkpoints/chunks" / chunk["file"]) as segment:
                    now = numbers_of(segment["rows"].view(dtype).ravel())
                then = stored[chunk["start"] : chunk["start"] + len(now)]
                assert ((then == now) | (then == UNSEEN)).all(), "A stored step has changed."
                then[:] = now
        self.held = [range(store["tail"], store["head"]) for store in replay["stores"]]
