"""The process that builds a library, with a stand-in for the compiler that works until a test lets it end."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from distreplay.learning.compiled import library as libraries
from distreplay.learning.compiled.library import END_WITH_RUN, CannotCompile, Library
from distreplay.learning.compiled.update import WARM_UP, CompiledUpdate, StillCompiling
from distreplay.runtime.ray.local_cluster import kill
from tests.support.agents import changed
from tests.support.runs import SMALL
from tests.support.updates import batches, make_case

COMPILER = """
import os, pathlib, time
from distreplay.learning.compiled import builder

def build(programs, library):
    folder = pathlib.Path(os.environ["XDG_CACHE_HOME"])
    library.write_bytes(bytes(99_999))
    (folder / f"{os.getpid()}.pid").touch()
    while not (folder / "go").exists():
        time.sleep(0.01)
    assert programs != ["bad"], "no good"

builder._build = build
builder.run()
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Builders:
    def __init__(self, folder):
        self.folder = folder

    def started(self):
        return [int(path.stem) for path in self.folder.glob("*.pid")]

    def at_work(self):
        found = []
        for process in psutil.process_iter(["status"]):
            if process.pid in self.started() and process.info["status"] != psutil.STATUS_ZOMBIE:
                found.append(process)
        return found

    def finish(self):
        (self.folder / "go").touch()

    def cached(self):
        """The names in the cache, once every builder has ended and its scratch folder is gone."""
        until(lambda: not self.at_work() and not any(self.folder.glob("distreplay-build-*")))
        return [path.name for path in self.folder.glob("distreplay/updates/*")]


@pytest.fixture
def builders(tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "BUILDER", ("-c", COMPILER))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv(END_WITH_RUN)
    builders = Builders(tmp_path)
    yield builders
    kill(builders.at_work())


def left_by_its_run(builders):
    """Start a build, and end its run as Ray's would end. Returns the library's path."""
    library = Library(["{}"])
    library.build()
    (process,) = until(builders.at_work)
    assert process not in psutil.Process().children(recursive=True)
    return library.path


def test_a_build_outlives_its_run_and_the_next_run_waits_for_the_same_one(builders):
    path = left_by_its_run(builders)
    later = Library(["{}"])
    later.build()
    assert later.building and not later.ready() and not path.exists()
    builders.finish()
    until(later.ready)
    assert builders.cached() == [path.name] and len(builders.started()) == 1


@pytest.mark.parametrize("why", ["forbidden", "too long", "cache deleted"])
def test_a_build_that_is_left_ends_and_leaves_nothing(why, builders, monkeypatch):
    if why == "forbidden":
        monkeypatch.setenv(END_WITH_RUN, "1")
    if why == "too long":
        monkeypatch.setattr(libraries, "LINGER_SECONDS", 0.1)
    path = left_by_its_run(builders)
    if why == "cache deleted":
        shutil.rmtree(path.parent)
    assert builders.cached() == []


def test_a_killed_builder_is_reported_and_another_run_takes_over(builders):
    first, second = Library(["{}"]), Library(["{}"])
    first.build()
    second.build()
    kill(until(builders.at_work))
    with pytest.raises(CannotCompile, match="the compiler was killed"):
        until(first.ready)
    builders.finish()
    until(lambda: second.build() or second.ready())
    assert builders.cached() == [second.path.name]


def test_a_failed_build_says_why_and_caches_nothing(builders):
    builders.finish()
    library = Library(["bad"])
    library.build()
    with pytest.raises(CannotCompile, match="AssertionError: no good"):
        until(library.ready)
    assert builders.cached() == []


@pytest.mark.parametrize("cache", ["/proc/no-such-folder", "/dev/null"])
def test_a_cache_that_cannot_be_made_is_named_and_not_waited_for(cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", cache)
    with pytest.raises(CannotCompile, match=f"cannot be made.*{cache}"):
        Library(["{}"]).build()


def test_a_library_that_is_deleted_or_damaged_is_built_again_once(builders):
    builders.finish()
    runs = [Library(["{}"]), Library(["{}"])]
    path = runs[0].path
    damages = [path.unlink, lambda: os.truncate(path, 64_000), lambda: path.write_bytes(b"\1" + path.read_bytes()[1:])]
    for count, damage in enumerate([*damages, lambda: None], 1):
        assert not any(library.ready() for library in runs)
        until(lambda: sum(library.build() or library.ready() for library in runs) == 2)
        assert path.read_bytes().startswith(bytes(99_999))
        assert path.name in builders.cached() and len(builders.started()) == count
        damage()


def test_waiting_makes_no_update(builders):
    case = make_case("clipped", hidden=(5,))
    step = CompiledUpdate(case.agent, wait=True, patience=0.01)
    for _ in range(WARM_UP):
        step(batches(case)[0])
    before = case.agent.state()
    for _ in range(2):
        with pytest.raises(StillCompiling):
            step(batches(case)[0])
    assert not changed(before, case.agent.state())
    until(builders.at_work)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 75), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)]
)
def test_a_serial_run_that_waits_for_a_build_saves_and_stops_on_a_signal(number, status, builders, tmp_path):
    script = (
        "import runpy; from distreplay.learning.compiled import library; "
        f"library.BUILDER = '-c', {COMPILER!r}; runpy.run_module('distreplay', run_name='__main__')"
    )
    words = ["train", "pendulum_sac", *SMALL.split(), "runtime.mode=serial", "learner.compile=true"]
    line = [sys.executable, "-c", script, *words, f"run.dir={tmp_path / 'run'}"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            until(builders.at_work)
            run.send_signal(number)
            said = run.communicate(timeout=120)[0]
        finally:
            run.kill()
    assert run.returncode == status and f"and {WARM_UP} updates" in said and "Go on with" in said, said
    builders.finish()
    assert [name[-3:] for name in builders.cached()] == [".so"]
