import os
import signal
from contextlib import closing
from pathlib import Path

import pytest

# Test files run two at a time, and torch's idle threads would spin on the other's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime before distreplay does
os.environ["DISTREPLAY_BUILDS_END_WITH_RUN"] = "1"  # so that no test leaves a compiler at work

pytest.register_assert_rewrite("tests.support")

LONGEST = "test_compiled_agents test_failures test_on_ray test_compiled test_cluster test_package test_journal"


def pytest_collection_modifyitems(items):
    """Long files go first, so that the two processes end together."""
    items.sort(key=lambda item: item.path.stem not in LONGEST.split())


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def hears_hangups():
    """Undo `nohup` for the processes that a test starts. They would inherit an ignored SIGHUP, but not a handler."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.fixture(scope="module")
def ray_session():
    """One private Ray with a 100 MB object store for a file's tests. Its actors are forks, which start at once."""
    from distreplay.runtime.ray.forkserver import ForkServer
    from distreplay.runtime.ray.local_cluster import LocalCluster

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]))
        with closing(ForkServer()) as forks, closing(LocalCluster(8, 100_000_000, forks.executable)):
            yield
