"""A run goes through random kills, NaNs, resumes, moved folders and torn files, and is held to the test's own books."""

import contextlib
import multiprocessing
import random
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from distreplay.core.errors import InputError
from distreplay.core.weights import read_weights
from distreplay.datasets import read_dataset
from distreplay.replay.journal.segment import SegmentName
from tests.support.life_parts import tear
from tests.support.life_process import live
from tests.support.runs import settings, summary

OPTIONS = (
    "env.id=tests.support.life_parts:Numbered env.kwargs.pause=0.0005 workers.envs=1 learner.slack=4 replay.shards=2 "
    "replay.priority.alpha=0.6 replay.capacity=50000 run.env_steps=1e6 eval.every_steps=40 runtime.mode=serial "
    "checkpoint.every_seconds=0.4 agent.lr=0.01"
)
EXIT_STATUS = {"kill": -signal.SIGKILL, "nan": 1, "stop": 75, "rename": 75, "remove": 75}
CHANGES = ["replay.shards=1", "replay.shards=3", "checkpoint.keep=1", "checkpoint.keep=3", "replay.capacity=60000"]


def steps_in(path):
    """Each step by its observation, which no other has."""
    if not path.exists():
        return set()
    try:
        steps = [obs.tobytes().hex() for episode in read_dataset(path) for obs in episode.obs[:-1]]
    except InputError as error:
        assert "holds no Minari dataset" in str(error)
        return set()
    assert len(set(steps)) == len(steps)
    return set(steps)


class Life:
    def __init__(self, folder, seed):
        self.rng = random.Random(seed)
        self.books = folder / "books"
        self.books.mkdir()
        self.run = folder / "runs/the run"
        self.command = ["train", "pendulum_sac", *settings(self.run, OPTIONS), "--resume"]
        self.torn_steps = set()  # that were in a segment when the test tore it
        self.removed_steps = set()  # that were set aside in a folder which the test then removed
        self.best_is_torn = False
        self.history = []
        self.forks = multiprocessing.get_context("forkserver")
        self.forks.set_forkserver_preload([live.__module__])

    def read(self, name):
        return (self.books / name).read_text().split() if (self.books / name).exists() else []

    def start(self, fate):
        when = self.rng.choice([self.rng.randrange(30), self.rng.randrange(300)]) if fate == "kill" else 25
        change = [self.rng.choice(CHANGES)] if self.command[0] == "resume" and self.rng.random() < 0.3 else []
        self.history.append((fate, when, change))
        aside = self.steps_aside() | self.steps_in_doubt() - steps_in(self.run) if fate == "remove" else set()
        process = self.forks.Process(target=live, args=([*self.command, *change], self.books, self.run, fate, when))
        process.start()
        process.join(120)
        process.kill()
        output = (self.books / "output").read_text()
        assert process.exitcode == EXIT_STATUS[fate], output
        self.removed_steps |= aside
        if fate != "kill":
            self.command = shlex.split(re.findall(r"Go on with: distreplay (.*)", output)[-1])
            self.run = Path(self.command[-1])
            self.best_is_torn = False
        if (advice := re.search(r"create the file (.*)\.", output)) and self.rng.random() < 0.5:
            self.history.append("goes back")
            Path(advice[1]).touch()

    def tear_a_file(self):
        kinds = ["chunks/rows-*", "chunks/priorities-*", "*/manifest.json", "*/replay.json", "*/learner.safetensors"]
        patterns = [*(f"checkpoints/{kind}" for kind in kinds), "best.safetensors", "eval.csv", "id", "summary.json"]
        if not (paths := sorted(self.run.glob(self.rng.choice(patterns)))):
            return
        path, before = self.rng.choice(paths), steps_in(self.run) | self.steps_in_doubt()
        self.history.append(path.relative_to(self.run))
        tear(path, self.rng.choice(["cut", "flip"]), self.rng.random())
        self.best_is_torn = path.name == "best.safetensors"
        lost = before - steps_in(self.run) - self.steps_in_doubt()
        name = SegmentName.parse(path.name)
        assert len(lost) <= (name.steps if name else 0)
        self.torn_steps |= lost

    def steps_aside(self):
        return set().union(*map(steps_in, self.run.glob("aside/steps-*")))

    def steps_in_doubt(self):
        """Those that the run would have if the user deleted the markers that NaNs have left."""
        if not list(self.run.glob("checkpoints/*/diverged")):
            return set()
        copy = shutil.copytree(
            self.run / "checkpoints", self.books / "copy/checkpoints", ignore=lambda *_: ["diverged"]
        )
        steps = steps_in(copy.parent)
        shutil.rmtree(copy)
        return steps

    def check(self, counted):
        acknowledged, stored, aside = set(self.read("acknowledged")), steps_in(self.run), self.steps_aside()
        assert not acknowledged - stored - aside - self.steps_in_doubt() - self.torn_steps - self.removed_steps
        if counted:
            done = summary(self.run)
            assert done["replay_size"] == len(stored) == done["env_steps"] - done["lost_steps"]
            assert done["lost_steps"] >= len(acknowledged - stored) and done["set_aside_steps"] >= len(aside - stored)
        if (scores := self.read("scores")) and not self.best_is_torn:
            assert read_weights(self.run / "best.safetensors")[1]["score"]["eval_return"] >= max(map(float, scores))

    @contextlib.contextmanager
    def telling(self):
        try:
            yield
        except BaseException as error:
            error.add_note(f"after {self.history}")
            raise


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 13))])
def test_no_acknowledged_step_and_no_best_policy_is_lost(seed, tmp_path):
    life = Life(tmp_path, seed)
    fates = [*EXIT_STATUS, "kill", "kill", "kill", "nan"]
    life.rng.shuffle(fates)
    with life.telling():
        for fate in (*fates, "stop"):
            life.start(fate)
            life.check(counted=EXIT_STATUS[fate] == 75)
            if fate != "kill" or "eval at" in (life.books / "output").read_text():  # the last tear has been mended
                life.tear_a_file()
                life.check(counted=False)
