"""Joining a Ray cluster, or saying within seconds why that fails."""

import json
import logging
import os
import socket
import subprocess
import sys
from typing import Any

from distreplay.core.errors import InputError
from distreplay.runtime.ray import compat
from distreplay.runtime.ray.local_cluster import keeping_sigterm_handler

ANSWER_SECONDS = 25
_FROM_OUTSIDE = (
    "From a machine outside the cluster, remove runtime.address and use `distreplay submit CONFIG --address URL` or "
    "`distreplay check CONFIG --address URL`, with the URL of Ray's dashboard, such as http://127.0.0.1:8265."
)
_WAY_OUT = (
    f"On a node of the cluster, give the address that `ray start --head` printed. {_FROM_OUTSIDE} To train on this "
    "machine alone, remove runtime.address."
)


def session() -> Any:
    """Return the `ray` module if this process has started or joined a cluster, and None otherwise."""
    ray = sys.modules.get("ray")
    return ray if ray and ray.is_initialized() else None


def in_job() -> bool:
    """Whether this process is the driver of a Ray job, whose code has been sent and whose versions were checked."""
    return compat.JOB_VARIABLE in os.environ


def join(address: str, runtime_env: dict[str, Any] | None = None) -> None:
    if (named := os.environ.get("RAY_ADDRESS", address) if address == "auto" else address) != "auto" and not in_job():
        _check(named)
    import ray

    try:
        with keeping_sigterm_handler():
            ray.init(address=address, logging_level=logging.ERROR, runtime_env=runtime_env)
    except ray.exceptions.AuthenticationError:
        raise token_refused(address) from None
    except (ConnectionError, RuntimeError) as error:
        raise InputError(f"runtime.address: cannot join {address}: {error} {_WAY_OUT}") from None


def _check(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise InputError(f"runtime.address must be host:port or auto, not {address!r}. {_WAY_OUT}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise InputError(f"runtime.address: nothing answers at {address} ({error}). {_WAY_OUT}") from None
    # In a process of its own, as Ray retries for minutes in code that cannot be interrupted.
    line = [sys.executable, "-P", "-c", compat.VERSIONS_SCRIPT, address]
    try:
        asked = subprocess.run(line, capture_output=True, text=True, timeout=ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"runtime.address: what listens at {address} does not answer as Ray. {_WAY_OUT}") from None
    if asked.returncode == compat.TOKEN_REFUSED:
        raise token_refused(address)
    if asked.returncode == compat.NOT_A_NODE:
        raise InputError(f"runtime.address: this machine is not a node of the cluster at {address}. {_FROM_OUTSIDE}")
    if asked.returncode == 0 and (theirs := json.loads(asked.stdout.splitlines()[-1])):
        import ray

        ours = ray.__version__, sys.version_info[:2]
        if (theirs["ray_version"], tuple(map(int, theirs["python_version"].split(".")[:2]))) != ours:
            raise InputError(
                f"The cluster at {address} has Ray {theirs['ray_version']} and Python {theirs['python_version']}, but "
                f"this machine has Ray {ray.__version__} and Python {sys.version.split()[0]}. Install the same on both."
            )


def token_refused(address: str) -> InputError:
    return InputError(
        f"The cluster at {address} refused the token, or wants one. Put the cluster's token in RAY_AUTH_TOKEN or "
        "~/.ray/auth_token, and give RAY_AUTH_MODE the cluster's value."
    )
