"""Calls to a Ray cluster's dashboard, to start, watch and stop jobs, and to read the files that they offer."""

import asyncio
import contextlib
import functools
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from distreplay.core.errors import InputError, RunError
from distreplay.runtime.jobs.status import JOB_ID_VARIABLE, RunStatus, job_file, may_have_lost_work
from distreplay.runtime.ray import compat
from distreplay.runtime.ray.joining import token_refused
from distreplay.runtime.ray.placement import Node
from distreplay.runtime.signals import STOPPED_EARLY

CONNECT_SECONDS, START_SECONDS, ANSWER_SECONDS, STOP_SECONDS, DOWNLOAD_SECONDS = 10, 25, 120, 1800, 86_400
OWN_FOLDER = "_distreplay"  # in a job's working folder, beside the user's files
RUN_DIR_KEY = "distreplay_run_dir"  # in the metadata of a job that is a run


@dataclass(frozen=True)
class JobState:
    job: str
    state: str  # pending, running, succeeded, stopped or failed
    exit_status: int | None  # None until the job has ended
    run_dir: str
    node: str | None  # the id of the node that runs it, once it has started
    message: str | None


class Jobs:
    """The jobs of the cluster whose dashboard is at `address`, such as http://127.0.0.1:8265."""

    def __init__(self, address: str) -> None:
        self.address = address if "://" in address else f"http://{address}"
        if not self.address.startswith(("http://", "https://")):
            raise InputError(f"--address must be the URL of Ray's dashboard, as http://host:8265, not {address!r}.")
        try:
            import aiohttp  # noqa: F401
            from ray.exceptions import AuthenticationError
        except ImportError:
            raise InputError('Jobs need the cluster extra. Run `pip install ".[cluster]"`.') from None
        # Ray would prefer either of these to the address that it is given.
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)
        with self._explained():
            try:
                try:
                    self._api, self._headers = compat.job_client(self.address, _timeout)
                except AuthenticationError:  # with no token, Ray does not even ask; but the cluster may need none
                    headers = {"Authorization": "Bearer none"}
                    self._api, self._headers = compat.job_client(self.address, _timeout, headers)
            except (KeyError, ValueError, RuntimeError) as error:
                raise ConnectionError(error) from None

    def require_same_ray(self) -> None:
        import ray

        if (theirs := self._get("/api/version").json()["ray_version"]) != ray.__version__:
            raise InputError(
                f"The cluster at {self.address} has Ray {theirs}, but this machine has Ray {ray.__version__}. Install "
                "the same on both, or pass --any-version to submit."
            )

    def nodes(self) -> list[Node]:
        rows = self._get(compat.NODES_ENDPOINT, detail=1, limit=10_000).json()["data"]["result"]["result"]
        return [Node(row["resources_total"], row["labels"]) for row in rows if row["state"] == "ALIVE"]

    def start(self, job: str, folder: Path, command: list[str], python: str, metadata: dict[str, str]) -> None:
        """Run `python -m COMMAND` on the head in a copy of `folder`, if the head has that version of `python`."""
        (folder / OWN_FOLDER).mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("job_entry.py"), folder / OWN_FOLDER)
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS), JOB_ID_VARIABLE: job}
        with self._explained():
            self._api.submit_job(
                entrypoint="exec " + shlex.join(["python", f"{OWN_FOLDER}/job_entry.py", python, *command]),
                submission_id=job,
                runtime_env={"working_dir": str(folder), "env_vars": variables},
                metadata=metadata,
            )

    def runs(self) -> list[JobState]:
        """Return the state of every run that was submitted, oldest first."""
        found = [job for job in self._get("/api/jobs/").json() if RUN_DIR_KEY in (job["metadata"] or {})]
        files = functools.cache(self._files)
        return [_state(job, files) for job in sorted(found, key=lambda job: job["start_time"] or 0)]

    def state(self, job: str) -> JobState:
        missing = f"{self.address} has no job {job}. `distreplay status` lists its jobs."
        return _state(self._get(f"/api/jobs/{quote(job, safe='')}", missing).json(), self._files)

    def wait(self, job: str, for_file: str | None = None, seconds: float = float("inf")) -> JobState:
        """Wait until the job has ended, or has written `for_file` to its log folder, or the time is up."""
        deadline = time.monotonic() + seconds
        while (state := self.state(job)).exit_status is None and time.monotonic() < deadline:
            if for_file and for_file in self._files(state.node):
                break
            time.sleep(0.5)
        return state

    def fails_to_start(self, job: str) -> bool:
        """Wait briefly for a run to pass its checks, and return whether it has failed instead."""
        return bool(self.wait(job, job_file(job, RunStatus.RUNNING), START_SECONDS).exit_status)

    def log(self, job: str) -> str:
        with self._explained():
            return self._api.get_job_logs(job)

    def follow(self, job: str, show: Callable[[str], None]) -> int:
        """Show the log until the job ends, and return its exit status."""
        shown = 0

        async def stream() -> None:
            nonlocal shown
            seen = 0  # each connection starts from the top
            async for text in self._api.tail_job_logs(job):
                seen += len(text)
                if seen > shown:
                    show(text[max(len(text) - (seen - shown), 0) :])
                    shown = seen

        import aiohttp

        while (state := self.state(job)).exit_status is None:
            with contextlib.suppress(aiohttp.ClientError, RuntimeError, TimeoutError):
                asyncio.run(stream())
            time.sleep(0.5)
        show(self.log(job)[shown:] or ("" if shown else f"{state.message}\n"))
        return state.exit_status

    def stop(self, job: str) -> JobState:
        """Ask the job to stop, and wait until it has. A run saves first."""
        if self.state(job).exit_status is None:
            with self._explained():
                self._api.stop_job(job)
        return self.wait(job)

    def delete(self, job: str) -> None:
        self.stop(job)
        with self._explained():
            self._api.delete_job(job)

    def download(self, node: str | None, name: str) -> Iterator[bytes]:
        """Yield a file of a node's log folder, in pieces. Ray's `get_log` would need to reach more than this port."""
        response = self._get(compat.LOG_FILE_ENDPOINT, node_id=node, filename=name, lines=-1, timeout=DOWNLOAD_SECONDS)
        with self._explained(), response:
            yield from response.iter_content(2**20)

    def _files(self, node: str | None) -> set[str]:
        """List the files that distreplay's jobs have written to a node's log folder."""
        if node is None:
            return set()
        groups = self._get(compat.LOG_LIST_ENDPOINT, node_id=node, glob=job_file("*", "*")).json()["data"]["result"]
        return set().union(*groups.values())

    def _get(self, endpoint: str, missing: str | None = None, **query: Any) -> Any:
        """Send a GET request. If the answer is 404, `missing` is the message of the error."""
        import requests

        with self._explained():
            url, stream = self.address.rstrip("/") + endpoint, endpoint == compat.LOG_FILE_ENDPOINT
            response = requests.get(url, query, headers=self._headers, timeout=_timeout(endpoint), stream=stream)
        if response.status_code in (401, 403):
            raise token_refused(self.address)
        if response.status_code == 404 and missing:
            raise InputError(missing)
        if not response.ok:
            raise RunError(f"The cluster at {self.address} failed with status {response.status_code}: {response.text}")
        return response

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the errors of a request into messages that name the cluster and the way out."""
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise token_refused(self.address) from None
        except OSError as error:  # those of `requests` too
            raise InputError(
                f"Ray's dashboard does not answer at {self.address} ({type(error).__name__}). Give its URL, usually "
                "with port 8265, and check any tunnel. Jobs that were submitted go on."
            ) from None
        except RuntimeError as error:
            raise RunError(f"The cluster at {self.address} failed: {error}") from None


def _timeout(endpoint: str) -> tuple[int, int]:
    return CONNECT_SECONDS, CONNECT_SECONDS if endpoint == "/api/version" else ANSWER_SECONDS


def _state(job: dict[str, Any], files: Callable[[str | None], set[str]]) -> JobState:
    """Interpret Ray's record of a job. `files` lists a node's log folder, where runs record their status."""
    name, node = job["submission_id"], job["driver_node_id"]
    state, code = job["status"].lower(), job["driver_exit_code"]
    if state == "stopped":  # Ray keeps no exit code of a job that it was told to stop
        state, code = ("failed", 1) if may_have_lost_work(name, files(node)) else ("stopped", STOPPED_EARLY)
    elif code == STOPPED_EARLY:
        state = "stopped"
    elif code is None or code < 0:
        code = {"succeeded": 0, "failed": 1}.get(state)
    return JobState(name, state, code, (job["metadata"] or {}).get(RUN_DIR_KEY, ""), node, job["message"])
