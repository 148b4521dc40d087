"""Every private, patched or undocumented name of Ray's that distreplay uses. Importing this does not import Ray.

tests/runtime/test_ray_compat.py checks each name against the installed Ray.
"""

import contextlib
import logging
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

INLINE_LIMIT_VARIABLE = "RAY_max_direct_call_object_size"  # larger results go through the object store
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set in the driver of a Ray job
KEEP_GPUS_VARIABLE = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"  # Ray leaves CUDA_VISIBLE_DEVICES as it is
LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # hide the GPUs from an actor that asks for none
}
# Ray's head asks the cloud metadata addresses where it runs, unless this file is in its HOME.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
SYSTEM_CONFIG = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "worker_maximum_startup_concurrency": 8,
    # Nothing reads a local cluster's metrics and task events.
    "enable_metrics_collection": False,
    "event_stats": False,
    "enable_timeline": False,
    "task_events_report_interval_ms": 0,
}
WORKER_FLAG, AGENT_FLAG = "--python_worker_command=", "--dashboard_agent_command="  # of the raylet
AGENT_PORT_FLAGS = (
    "--metrics-agent-port=",
    "--metrics_export_port=",
    "--dashboard_agent_listen_port=",
)  # -1: none
LOG_MONITOR = "log_monitor.py"
NODES_ENDPOINT, LOG_LIST_ENDPOINT, LOG_FILE_ENDPOINT = "/api/v0/nodes", "/api/v0/logs", "/api/v0/logs/file"
JOB_CLIENT_LOGGERS = ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk")

# Prints the Ray and Python versions of the cluster at argv[1] as JSON. It exits with TOKEN_REFUSED instead, or
# afterwards with NOT_A_NODE if none of the cluster's nodes runs on this machine.
TOKEN_REFUSED, NOT_A_NODE = 77, 78
VERSIONS_SCRIPT = f"""
import json, sys, ray
from ray._common.usage.usage_lib import get_cluster_metadata
try:
    print(json.dumps(get_cluster_metadata(client := ray._raylet.GcsClient(sys.argv[1]))))
except ray.exceptions.AuthenticationError:
    sys.exit({TOKEN_REFUSED})
try:
    if any(node.is_head_node for node in client.get_all_node_info().values()):  # or else it is still starting
        ray._private.services.get_node_to_connect_for_driver(client, timeout_seconds=5)
except RuntimeError:
    sys.exit({NOT_A_NODE})
"""


def loopback_only() -> contextlib.AbstractContextManager:
    """Make the Ray in this process use loopback. It reads the variable for that only when it is imported."""
    return mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


def reread_environment() -> None:
    """Have the Ray in this process read its token and settings, such as RAY_AUTH_MODE, again."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def import_for_forks() -> None:
    """Import Ray ahead of the forks that become actors, unless it is too old: up to 2.60 that fixes their job id."""
    if tuple(map(int, version("ray").split(".")[:2])) >= (2, 61):
        from ray._common.usage import usage_lib  # noqa: F401
        from ray.util import serialization_addons

        serialization_addons.apply(mock.Mock())  # for its imports, such as pydantic, which every actor would repeat


def init_local(folder: Path, python: str | None, **options: Any) -> None:
    """Start Ray with its files in `folder`, and with no API server, autoscaler or dashboard agent.

    `python` is a command that stands for Python in starting the log monitor, which brings the actors' output here.
    """
    import ray

    with _bare_head(), _lean_daemons(python):
        ray.init(address="local", _temp_dir=str(folder), _system_config=dict(SYSTEM_CONFIG), **options)


def start_head(arguments: list[str]) -> None:
    """Run `ray start --head ARGUMENTS` in this process, with no API server or autoscaler."""
    from ray.scripts.scripts import start

    with _bare_head():
        start(["--head", "--include-dashboard=false", *arguments])


def _bare_head() -> contextlib.AbstractContextManager:
    """Start heads with no API server, client server or autoscaler. They take seconds, and hold fixed ports.

    The API server would also ask the cloud metadata addresses where it runs.
    """
    from ray._private.node import Node

    def no_server(node: Node, **_: object) -> None:
        node._webui_url = ""

    return mock.patch.multiple(
        Node, start_api_server=no_server, start_monitor=lambda _: None, start_ray_client_server=lambda _: None
    )


@contextlib.contextmanager
def _lean_daemons(python: str | None) -> Iterator[None]:
    """Spare the imports of Ray in its worker setup script, dashboard agent and log monitor: half a second each."""
    from ray._private import services, utils

    def script(name: str) -> str:
        return subprocess.list2cmdline([sys.executable, "-IS", Path(__file__).with_name(name)])

    def start(command: list[str], *args: Any, **kwargs: Any) -> Any:
        if any(word.startswith(AGENT_FLAG) for word in command):
            plain = WORKER_FLAG + subprocess.list2cmdline([sys.executable])
            kept = [word for word in command if not word.startswith((AGENT_FLAG, *AGENT_PORT_FLAGS))]
            command = [word.replace(plain, WORKER_FLAG + script("worker_launcher.py")) for word in kept]
            command += [AGENT_FLAG + script("idle_agent.py"), *(f"{flag}-1" for flag in AGENT_PORT_FLAGS)]
        elif python and command[:2] == [sys.executable, "-u"] and Path(command[2]).name == LOG_MONITOR:
            command = [*shlex.split(python), *command[2:]]
        return start_process(command, *args, **kwargs)

    start_process = services.start_ray_process
    with (
        mock.patch.object(services, "start_ray_process", start),
        mock.patch.object(utils, "get_dashboard_dependency_error"),  # which imports all that the agent needs
    ):
        yield


def shutdown_local(kill: Callable[[], None]) -> None:
    """Shut down the Ray that this process started, with `kill` in place of Ray's way to end its processes."""
    import ray

    if node := ray._private.worker._global_node:
        node.kill_all_processes = lambda *_, **__: kill()
    ray.shutdown()


def job_client(address: str, timeout: Callable[[str], Any], headers: dict[str, str] | None = None) -> tuple[Any, Any]:
    """Return a `JobSubmissionClient` whose requests give up after `timeout(endpoint)`, and the headers it sends."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            return super()._do_request(method, endpoint, timeout=timeout(endpoint), **options)

    for name in JOB_CLIENT_LOGGERS:  # after the import, which sets their levels
        logging.getLogger(name).setLevel(logging.WARNING)
    client = Client(address, headers=headers)
    return client, client._headers


def job_log_folder() -> Path:
    """In a job's driver, return the folder whose files the dashboard serves. Ray sends the job's output there."""
    return Path("/dev/stdout").resolve().parent
