"""Finding a journal's segments, harming them, and killing the run that writes them."""

from pathlib import Path

import pytest

from distreplay.datasets import read_dataset
from distreplay.replay.journal.segment import SegmentName
from distreplay.runtime.driver.coordinator import Coordinator
from tests.support.runs import ODD, train, wait_for


def segments_in(folder):
    return sorted(folder.glob("chunks/rows-*"), key=lambda path: SegmentName.parse(path.name))


def harm(path, how):
    data = bytearray(path.read_bytes())
    data[data.index(b"\x93NUMPY") + 140] ^= 1
    path.write_bytes(data[: len(data) // 2] if how == "cut" else data)
    if how == "remove":
        path.unlink()


SHORT = (
    f"{ODD} env.max_episode_steps=10 workers.envs=1 learner.slack=4 replay.shards=2 replay.priority.alpha=0.6 "
    "run.log_seconds=0.05"
)


class Killed(BaseException):
    pass


def train_until_killed(folder, steps, overrides="", **options):
    """A serial run that ends with no last save, once the journal has its first `steps` or more."""
    give_work = Coordinator._give_work

    def dying(self, now):
        journal, counters = self._checkpointer.journal, self._counters
        if counters.env_steps >= steps:
            journal.hurry()
            added = counters.stored + counters.preloaded

            def acknowledged():
                return sum(writer._confirmed["size"] + writer._confirmed["evicted"] for writer in journal._writers)

            wait_for(lambda: acknowledged() == added, 30)
            raise Killed(counters.env_steps, counters.stored)
        give_work(self, now)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed) as killed:
        patch.setattr(Coordinator, "_give_work", dying)
        train(folder, f"{SHORT} run.env_steps=1000 {overrides}", **options)
    Path(folder, "summary.json").unlink(missing_ok=True)
    return killed.value.args


def steps_of(run):
    steps = [(one.id, one.start + t, one.action[t].tobytes()) for one in read_dataset(run) for t in range(len(one))]
    assert len({step[:2] for step in steps}) == len(steps)
    return set(steps)
