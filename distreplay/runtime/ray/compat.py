"""Every private, patched or undocumented name of Ray's that distreplay uses. Importing this does not import Ray.

tests/runtime/test_ray_compat.py checks each name against the installed Ray. docs/performance.md has what each patch of
Ray's start saves.
"""

import contextlib
import logging
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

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
# Flags of the raylet. A port of -1 is none.
WORKER_FLAG = "--python_worker_command="
AGENT_FLAG = "--dashboard_agent_command="
AGENT_PORT_FLAGS = ("--metrics-agent-port=", "--metrics_export_port=", "--dashboard_agent_listen_port=")
LOG_MONITOR = "log_monitor.py"
NODES_ENDPOINT = "/api/v0/nodes"
LOG_LIST_ENDPOINT = "/api/v0/logs"
LOG_FILE_ENDPOINT = "/api/v0/logs/file"
JOB_CLIENT_LOGGERS = ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk")

# Prints the Ray and Python versions of the cluster at argv[1] as JSON. It exits with TOKEN_REFUSED instead, or
# afterwards with NOT_A_NODE if none of the cluster's nodes runs on this machine.
TOKEN_REFUSED = 77
NOT_A_NODE = 78
VERSIONS_SCRIPT = f"""
import json, sys, ray
from ray._common.usage.usage_lib import get_cluster_metadata
try:
    client = ray._raylet.GcsClient(sys.argv[1])
    print(json.dumps(get_cluster_metadata(client)))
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
    from ray._private import ray_constants

    return _replaced(ray_constants, ENABLE_RAY_CLUSTER=False)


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

        # Only for its imports, such as pydantic and pyarrow, which every actor would repeat.
        context = SimpleNamespace(_register_cloudpickle_serializer=_nothing, _register_cloudpickle_reducer=_nothing)
        serialization_addons.apply(context)


def init_local(folder: Path, python: str | None, **options: Any) -> None:
    """Start Ray with its files in `folder`, and with no API server, autoscaler or dashboard agent.

    `python` is a command that stands for Python in starting the log monitor, which brings the actors' output here.
    """
    import ray

    with _no_servers(), _no_autoscaler(), _no_dashboard_agent(), _own_launcher(), _log_monitor_through(python):
        ray.init(address="local", _temp_dir=str(folder), _system_config=dict(SYSTEM_CONFIG), **options)


def start_head(arguments: list[str]) -> None:
    """Run `ray start --head ARGUMENTS` in this process, with no API server or autoscaler."""
    from ray.scripts.scripts import start

    with _no_servers(), _no_autoscaler():
        start(["--head", "--include-dashboard=false", *arguments])


def _no_servers() -> contextlib.AbstractContextManager:
    """The API server would ask the cloud metadata addresses where it runs. It and the client server hold ports."""
    from ray._private.node import Node

    def no_server(node: Node, **_: object) -> None:
        node._webui_url = ""

    return _replaced(Node, start_api_server=no_server, start_ray_client_server=_nothing)


def _no_autoscaler() -> contextlib.AbstractContextManager:
    from ray._private.node import Node

    return _replaced(Node, start_monitor=_nothing)


@contextlib.contextmanager
def _no_dashboard_agent() -> Iterator[None]:
    """Give the raylet an idle agent, and skip Ray's check for the real one, which imports all that it needs."""
    from ray._private import utils

    def with_idle_agent(command: list[str]) -> list[str]:
        if not any(word.startswith(AGENT_FLAG) for word in command):
            return command
        kept = [word for word in command if not word.startswith((AGENT_FLAG, *AGENT_PORT_FLAGS))]
        return [*kept, AGENT_FLAG + _script("idle_agent.py"), *(f"{flag}-1" for flag in AGENT_PORT_FLAGS)]

    with _commands_changed(with_idle_agent), _replaced(utils, get_dashboard_dependency_error=_nothing):
        yield


def _own_launcher() -> contextlib.AbstractContextManager:
    """Have the raylet start actors through worker_launcher.py."""
    plain = WORKER_FLAG + subprocess.list2cmdline([sys.executable])
    ours = WORKER_FLAG + _script("worker_launcher.py")
    return _commands_changed(lambda command: [word.replace(plain, ours) for word in command])


def _log_monitor_through(python: str | None) -> contextlib.AbstractContextManager:
    def through_python(command: list[str]) -> list[str]:
        if python and command[:2] == [sys.executable, "-u"] and Path(command[2]).name == LOG_MONITOR:
            return [*shlex.split(python), *command[2:]]
        return command

    return _commands_changed(through_python)


def _commands_changed(change: Callable[[list[str]], list[str]]) -> contextlib.AbstractContextManager:
    """Pass the command line of each process that Ray starts through `change`."""
    from ray._private import services

    start_process = services.start_ray_process

    def start(command: list[str], *args: Any, **kwargs: Any) -> Any:
        return start_process(change(command), *args, **kwargs)

    return _replaced(services, start_ray_process=start)


def _script(name: str) -> str:
    return subprocess.list2cmdline([sys.executable, "-IS", Path(__file__).with_name(name)])


@contextlib.contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Give a module or a class other attributes for a while."""
    with contextlib.ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _nothing(*_: object, **__: object) -> None:
    pass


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
