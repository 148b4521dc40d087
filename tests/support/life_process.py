"""One start of a run in a process of its own, which meets a given fate and keeps books for the test."""

import contextlib
import itertools
import os
import signal
import sys
import threading

import pytest
import torch._dynamo  # noqa: F401  (Adam imports it, and each fork would pay for that)

from distreplay.cli import main
from distreplay.replay.storage.layout import IS_STEP
from distreplay.replay.storage.shard import Shard
from distreplay.runtime import launch  # noqa: F401
from distreplay.runtime.driver import checkpointer, learner_copies
from distreplay.runtime.driver.score_book import ScoreBook
from distreplay.runtime.driver.training import Training
from tests.support.life_parts import remove_tree, turn_nan_when


def note(path, lines):
    """Append with one write, which a kill does not tear."""
    with open(path, "ab", buffering=0) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())


def live(arguments, books, run, fate, when):
    """Run the command. `when` counts the syncs before a kill, and the leases of steps before any other fate."""
    patch = pytest.MonkeyPatch()
    patch.setattr(checkpointer, "FLUSH_SECONDS", 0.02)
    patch.setattr(learner_copies, "COPY_SECONDS", 0.05)
    patch.setattr(learner_copies, "MOST_SHARE", 1)
    keep_books(patch, books)
    if fate == "kill":
        kill_at_sync(patch, when)
    elif fate == "nan":
        due = threading.Event()
        turn_nan_when(patch, lambda _: due.is_set())
        act_at_lease(patch, when, due.set)
    else:
        act_at_lease(patch, when, lambda: stop(fate, run))
    sys.argv = ["distreplay", *arguments]
    with open(books / "output", "w", buffering=1) as output, contextlib.redirect_stdout(output):
        sys.stderr = output
        main()


def keep_books(patch, books):
    acknowledge, record = Shard.acknowledge, ScoreBook.record

    def acknowledging(self, head, *args, **options):
        if head > self.store.tail:
            rows = self.read(self.store.tail, head, 10**9).rows
            note(books / "acknowledged", [obs.tobytes().hex() for obs in rows["obs/obs"][rows["flags"] & IS_STEP > 0]])
        return acknowledge(self, head, *args, **options)

    def recording(self, step, score):
        record(self, step, score)
        note(books / "scores", [score.mean_return])

    acknowledging.__name__ = "acknowledge"
    patch.setattr(Shard, "acknowledge", acknowledging)
    patch.setattr(ScoreBook, "record", recording)


def kill_at_sync(patch, number):
    syncs = itertools.count()
    patch.setattr(os, "fsync", lambda _: next(syncs) >= number and os.kill(os.getpid(), signal.SIGKILL))


def act_at_lease(patch, number, act):
    leases, collected = itertools.count(), Training._collected

    def counting(self, worker, result):
        collected(self, worker, result)
        if next(leases) == number:
            act()

    patch.setattr(Training, "_collected", counting)


def stop(fate, run):
    if fate in ("rename", "remove"):
        moved = run.rename(run.with_name(f"moved {os.getpid()}"))
        if fate == "remove":
            remove_tree(moved)
    os.kill(os.getpid(), signal.SIGTERM)
