"""Each private name in compat.py against the installed Ray, and that no other module uses one. No Ray is started."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from distreplay.runtime.ray import compat, worker_launcher

PACKAGE = Path(compat.__file__).parents[2]
NODE, CLIENT = "ray._private.node:Node", "ray.dashboard.modules.dashboard_sdk:SubmissionClient"
JOB_MODULES, STATE_HEAD = "ray.dashboard.modules.job", "ray.dashboard.modules.state.state_head"
RAYLET, SETUP_WORKER = "ray._private.services:start_raylet", "ray._private.workers.setup_worker"
# A name that compat.py uses, and the arguments with which it is called, if it is.
NAMES = {
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": None,
    "ray._private.worker:_global_node": None,
    "ray._raylet:Config.initialize": None,
    "ray._raylet:GcsClient": None,
    "ray._raylet:InnerGcsClient.get_all_node_info": None,
    "ray.core.generated.gcs_pb2:GcsNodeInfo.IS_HEAD_NODE_FIELD_NUMBER": None,
    "ray._raylet:AuthenticationTokenLoader.instance": None,
    "ray._raylet:AuthenticationTokenLoader.reset_cache": None,
    "ray._common.usage.usage_lib:get_cluster_metadata": ["client"],
    "ray._private.services:get_node_to_connect_for_driver": ["client"],
    "ray._private.services:start_ray_process": ["command", "type", "fate_share"],
    "ray._private.utils:get_dashboard_dependency_error": None,
    "ray.util.serialization_addons:apply": ["context"],
    "ray.scripts.scripts:start": None,
    "ray._private.serialization:SerializationContext._register_cloudpickle_serializer": None,
    "ray._private.serialization:SerializationContext._register_cloudpickle_reducer": None,
    f"{NODE}.start_monitor": ["self"],
    f"{NODE}.start_ray_client_server": ["self"],
    f"{NODE}.start_api_server": None,
    f"{NODE}.kill_all_processes": None,
    f"{CLIENT}._do_request": ["self", "GET", "/"],
}
# What compat.py relies on, and the part of Ray whose source must still have it.
USES = [
    ("ray_constants.ENABLE_RAY_CLUSTER", "ray._private.services"),
    ("_global_node.kill_all_processes(", "ray._private.worker"),
    ('kwargs.pop("_temp_dir"', "ray._private.worker"),
    ('kwargs.pop("_system_config"', "ray._private.worker"),
    ("timeout_seconds: int", "ray._private.services:get_node_to_connect_for_driver"),
    *((flag, RAYLET) for flag in (compat.WORKER_FLAG, compat.AGENT_FLAG, *compat.AGENT_PORT_FLAGS[:2])),
    (compat.LOG_MONITOR, "ray._private.services:start_log_monitor"),
    ("utils.get_dashboard_dependency_error()", RAYLET),
    *((f'"{flag[:-1]}"', SETUP_WORKER) for flag in (worker_launcher.CONTEXT, worker_launcher.LANGUAGE)),
    ("self.start_monitor()", NODE),
    ("self.start_api_server(", NODE),
    ("return self._webui_url", NODE),
    ("headers=self._headers", f"{CLIENT}._do_request"),
    ("self._do_request(", f"{JOB_MODULES}.sdk"),
    ('"ray_version"', "ray._common.usage.usage_lib"),
    ('"python_version"', "ray._common.usage.usage_lib"),
    (f'"~/{compat.BOOTSTRAP_FILE}"', "ray.dashboard.modules.usage_stats.usage_stats_head"),
    (f'.get("{compat.NODES_ENDPOINT}"', STATE_HEAD),
    (f'.get("{compat.LOG_LIST_ENDPOINT}"', STATE_HEAD),
    (f'.get("{compat.LOG_FILE_ENDPOINT.replace("file", "{media_type}")}"', STATE_HEAD),
    *((f'query.get("{key}"', STATE_HEAD) for key in ("node_id", "glob", "filename", "lines", "timeout")),
    ("stdout=logs_file", f"{JOB_MODULES}.job_supervisor"),
    ("get_logs_dir_path()", f"{JOB_MODULES}.job_log_storage_client"),
    *(("getLogger(__name__)", module) for module in compat.JOB_CLIENT_LOGGERS),
]
# A variable, and Ray's constant for it.
VARIABLES = {
    compat.JOB_VARIABLE: "ray._private.runtime_env.constants:RAY_JOB_CONFIG_JSON_ENV_VAR",
    compat.KEEP_GPUS_VARIABLE: "ray._private.accelerators.nvidia_gpu:NOSET_CUDA_VISIBLE_DEVICES_ENV_VAR",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "ray._private.ray_constants:ENABLE_RAY_CLUSTERS_ENV_VAR",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "ray._private.accelerators:RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO_ENV_VAR",
}
DOCUMENTED = "ADDRESS API_SERVER_ADDRESS AUTH_MODE AUTH_TOKEN JOB_STOP_WAIT_TIME_S USAGE_STATS_ENABLED"
PRIVATE = re.compile(
    r"\bray(\.\w+)*\._[a-z]\w*|from ray[\w.]* import .*\b_[a-z]\w*|\bray\.(dashboard|core|autoscaler)\b|/api/v0\b"
    rf"|[\"']RAY_(?!({DOCUMENTED.replace(' ', '|')})\b)\w+|client\._[a-z]\w*|ray_bootstrap_config"
    r"|\b(_temp_dir|_system_config|_do_request|_server_ray_version|_global_node|_webui_url|kill_all_processes)\b"
)


def find(name):
    try:
        return pkgutil.resolve_name(name) if ":" in name else importlib.import_module(name)
    except (ImportError, AttributeError):
        pytest.fail(f"Ray {ray.__version__} has no {name}. Update compat.py.", pytrace=False)


@pytest.mark.parametrize("name", NAMES)
def test_ray_has_the_name(name):
    found = find(name)
    if NAMES[name]:
        inspect.signature(found).bind(*NAMES[name])


@pytest.mark.parametrize(("text", "where"), USES)
def test_ray_still_uses_the_name(text, where):
    found = text in inspect.getsource(find(where))
    assert found, f"In Ray {ray.__version__}, {where} has no {text}. Update compat.py."


@pytest.mark.parametrize("variable", [compat.JOB_VARIABLE, compat.KEEP_GPUS_VARIABLE, *compat.LOCAL_VARIABLES])
def test_ray_has_the_variable(variable):
    assert find(VARIABLES[variable]) == variable


@pytest.mark.parametrize("variable", [compat.INLINE_LIMIT_VARIABLE, *(f"RAY_{key}" for key in compat.SYSTEM_CONFIG)])
def test_rays_core_has_the_setting(variable):
    """Ray's C++ core reads each of its settings from a variable of this name."""
    found = f"{variable}\0".encode() in Path(find("ray._raylet").__file__).read_bytes()
    assert found, f"Ray {ray.__version__} has no setting {variable}. Update compat.py."


def test_compat_does_not_import_ray():
    code = f"import sys, {compat.__name__}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_no_other_module_uses_a_private_name():
    found = [
        f"{path.relative_to(PACKAGE)}: {match[0]}"
        for path in (PACKAGE / "runtime").rglob("*.py")  # import-linter lets no other package import Ray
        if path != Path(compat.__file__)
        for match in PRIVATE.finditer(path.read_text())
    ]
    assert not found, "Move these to runtime/ray/compat.py."
