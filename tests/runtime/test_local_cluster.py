"""What a private Ray still does without Ray's dashboard agent and setup script."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

from distreplay.config.schema import load_config
from distreplay.runtime.ray.forkserver import fork_server_for
from tests.support.runs import gone, wait_for

pytestmark = pytest.mark.usefixtures("ray_session")


@ray.remote
def variable(name):
    return os.environ.get(name)


def test_a_runtime_envs_variables_are_set_and_expanded():
    for written, value in (("a 'b' \"c\" = d", "a 'b' \"c\" = d"), ("${RAY_AUTH_MODE}/x", "token/x")):
        task = variable.options(runtime_env={"env_vars": {"MINE": written}})
        assert ray.get(task.remote("MINE"), timeout=60) == value


def test_a_runtime_env_may_have_a_folder(tmp_path):
    (tmp_path / "note.txt").write_text("here")
    script = f"""
        import pathlib, ray
        ray.init("{ray.get_runtime_context().gcs_address}", runtime_env={{"working_dir": "{tmp_path}"}})
        assert ray.get(ray.remote(lambda: pathlib.Path("note.txt").read_text()).remote()) == "here"
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=100)


def test_what_an_actor_prints_reaches_the_driver(capsys):
    ray.get(ray.remote(lambda: print("from afar")).remote(), timeout=60)
    wait_for(lambda: "from afar" in capsys.readouterr().out, 30)


def test_objects_spill_to_disk_and_come_back():
    """The processes that do this have no runtime env."""
    held = [ray.put(np.full(30_000_000, number, np.uint8)) for number in range(5)]
    assert [ray.get(one, timeout=60)[-1] for one in held] == list(range(5))
    folder = Path(ray._private.worker._global_node.get_session_dir_path())
    assert any(path.is_file() for path in folder.glob("ray_spilled_objects*/*"))


def test_the_raylet_is_content_with_its_agent():
    """It blocks SIGTERM, so it would run on for a while after it had decided to exit."""
    assert ray.get(variable.remote("RAY_AUTH_MODE"), timeout=60) == "token"
    raylet = next(child for child in psutil.Process().children() if child.name() == "raylet")
    assert any("idle_agent.py" in " ".join(child.cmdline()) for child in raylet.children())
    log = Path(ray._private.worker._global_node.get_logs_dir_path(), "raylet.out").read_text()
    assert "Monitor agent" in log and "agent failed" not in log


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server")
def test_nested_uses_share_one_fork_server(monkeypatch):
    config, before = load_config("pendulum_sac"), psutil.Process().children()
    with fork_server_for(config) as none:
        assert none is None, "this process has a Ray already"
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    for _ in range(2):
        with fork_server_for(config) as outer, fork_server_for(config) as inner:
            assert outer and inner == outer and len(psutil.Process().children()) == len(before) + 1
        assert psutil.Process().children() == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server")
def test_forks_end_with_a_driver_that_is_killed(tmp_path):
    """Ray's log monitor is a fork, and would wait for its cluster for good."""
    (tmp_path / "sleeper.py").write_text("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(100)\n")
    script = f"""
        import shlex, subprocess
        from distreplay.runtime.ray.forkserver import ForkServer
        server = ForkServer()
        subprocess.run([*shlex.split(server.executable), "{tmp_path / "sleeper.py"}"])
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE) as driver:
        fork = psutil.Process(int(driver.stdout.readline()))
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert fork in family
    wait_for(lambda: gone(family), 10)
