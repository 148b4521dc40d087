"""Runs as Ray Jobs, which go on when the machine that sent them is gone."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import io
import logging
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from distreplay.config.own_files import data_paths, with_data_paths
from distreplay.config.reader import dump
from distreplay.config.schema import Config
from distreplay.errors import InputError, RunError
from distreplay.files import is_uri
from distreplay.runtime.jobs.job_entry import MARK
from distreplay.runtime.jobs.packaging import check_size
from distreplay.runtime.ray import compat
from distreplay.runtime.ray.joining import token_refused
from distreplay.runtime.ray.placement import Node
from distreplay.runtime.signals import BEGAN, ENDINGS, STOPPED_EARLY

HEAD_RUNS = "~/distreplay-runs"  # where a relative run.dir starts: a job's working folder does not last
CONNECT_SECONDS, START_SECONDS, ANSWER_SECONDS, STOP_SECONDS = 10, 25, 120, 1800
_OURS = "_distreplay"  # a folder among the user's files


class Jobs:
    """A client of the cluster's dashboard, such as http://127.0.0.1:8265."""

    def __init__(self, address: str) -> None:
        self.address = address if "://" in address else f"http://{address}"
        if not self.address.startswith(("http://", "https://")):
            raise InputError(f"--address must be the URL of Ray's dashboard, as http://host:8265, not {address!r}.")
        try:
            import aiohttp  # noqa: F401
            from ray.exceptions import AuthenticationError
        except ImportError:
            raise InputError('Jobs need the cluster extra. Run `pip install ".[cluster]"`.') from None
        for name in compat.JOB_CLIENT_LOGGERS:
            logging.getLogger(name).setLevel(logging.WARNING)
        # Ray would prefer either of these to the address that it is given.
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)
        with self._explained():
            try:
                try:
                    self._client, self._headers = compat.job_client(self.address, _timeout)
                except AuthenticationError:  # with no token, Ray does not even ask; but the cluster may need none
                    headers = {"Authorization": "Bearer none"}
                    self._client, self._headers = compat.job_client(self.address, _timeout, headers)
            except (KeyError, ValueError, RuntimeError) as error:
                raise ConnectionError(error) from None

    def require_same_ray(self) -> None:
        import ray

        if (theirs := self._get("/api/version").json()["ray_version"]) != ray.__version__:
            raise InputError(
                f"The cluster at {self.address} has Ray {theirs}, but this machine has Ray {ray.__version__}. Install "
                "the same on both, or pass --any-version to submit."
            )

    def submit(self, config: Config, name: str, resume: bool = False, any_version: bool = False) -> str:
        """Returns the job's id."""
        if not any_version:
            self.require_same_ray()
        if config.runtime.mode == "serial":
            raise InputError("runtime.mode is serial, which cannot use a cluster. Remove it.")
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
        job = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        run_dir = config.run.dir or job
        run_dir = run_dir if is_uri(run_dir) or run_dir.startswith(("/", "~")) else f"{HEAD_RUNS}/{run_dir}"
        python = "any" if any_version else "{}.{}".format(*sys.version_info)
        with tempfile.TemporaryDirectory() as folder:
            config = _stage(config, Path(folder)).with_settings(run={"dir": run_dir}, runtime={"address": "auto"})
            Path(folder, _OURS, "config.yaml").write_text(dump(config), encoding="utf-8")
            words = [python, "train", f"{_OURS}/config.yaml", *["--resume"] * resume]
            self._start(job, Path(folder), words, {"distreplay_run_dir": run_dir})
        return job

    def fails_to_start(self, job: str) -> bool:
        """Waits, for a short while at most, until the job has passed its checks."""
        deadline = time.monotonic() + START_SECONDS
        while not (state := self.state(job))["ended"] and time.monotonic() < deadline and BEGAN not in self.log(job):
            time.sleep(0.5)
        return state["ended"] and state["exit_status"] != 0

    def runs(self) -> list[dict[str, Any]]:
        with self._explained():
            found = [job for job in self._client.list_jobs() if "distreplay_run_dir" in (job.metadata or {})]
        return [self._described(job) for job in sorted(found, key=lambda job: job.start_time or 0)]

    def state(self, job: str) -> dict[str, Any]:
        """Its `job`, `state`, whether it has `ended`, its `exit_status` and `run_dir`."""
        with self._explained():
            try:
                info = self._client.get_job_info(job)
            except RuntimeError as error:
                if "404" not in str(error):
                    raise
                raise InputError(f"{self.address} has no job {job}. `distreplay status` lists its jobs.") from None
        return self._described(info)

    def log(self, job: str) -> str:
        with self._explained():
            return self._client.get_job_logs(job)

    def follow(self, job: str, show: Callable[[str], None]) -> int:
        """Show the log until the job ends, and return its exit status."""
        shown = 0

        async def stream() -> None:
            nonlocal shown
            seen = 0  # each connection starts from the top
            async for text in self._client.tail_job_logs(job):
                seen += len(text)
                if seen > shown:
                    show(text[max(len(text) - (seen - shown), 0) :])
                    shown = seen

        import aiohttp

        while not (state := self.state(job))["ended"]:
            with contextlib.suppress(aiohttp.ClientError, RuntimeError, TimeoutError):
                asyncio.run(stream())
            time.sleep(0.5)
        show(self.log(job)[shown:] or ("" if shown else f"{state['message']}\n"))
        return state["exit_status"]

    def stop(self, job: str) -> dict[str, Any]:
        """Returns once the run has saved and ended."""
        if not self.state(job)["ended"]:
            with self._explained():
                self._client.stop_job(job)
        return self._wait(job)

    def fetch(self, job: str, out: Path) -> None:
        """Ray's dashboard serves no files, so a short job on the head prints them."""
        helper = f"fetch-{secrets.token_hex(6)}"
        with tempfile.TemporaryDirectory() as folder:
            self._start(helper, Path(folder), ["any", "pack", self.state(job)["run_dir"]], {})
        status, lines = self._wait(helper)["exit_status"], self.log(helper).splitlines()
        with self._explained():
            self._client.delete_job(helper)
        if status:
            raise InputError(f"The results of {job} cannot be fetched. {lines[-1] if lines else ''}")
        data = b"".join(base64.b64decode(line.removeprefix(MARK)) for line in lines if line.startswith(MARK))
        zipfile.ZipFile(io.BytesIO(data)).extractall(out)

    def nodes(self) -> list[Node]:
        rows = self._get(compat.NODES_ENDPOINT, detail=1, limit=10_000).json()["data"]["result"]["result"]
        return [Node(row["resources_total"], row["labels"]) for row in rows if row["state"] == "ALIVE"]

    def _get(self, endpoint: str, **query: Any) -> Any:
        import requests

        with self._explained():
            return requests.get(
                self.address.rstrip("/") + endpoint, query, headers=self._headers, timeout=_timeout(endpoint)
            )

    def _start(self, job: str, folder: Path, words: list[str], metadata: dict[str, str]) -> None:
        (folder / _OURS).mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("job_entry.py"), folder / _OURS)
        with self._explained():
            self._client.submit_job(
                entrypoint="exec " + shlex.join(["python", f"{_OURS}/job_entry.py", *words]),
                submission_id=job,
                runtime_env={"working_dir": str(folder), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}},
                metadata=metadata,
            )

    def _described(self, job: Any) -> dict[str, Any]:
        state, status = job.status.value.lower(), job.driver_exit_code
        if state == "stopped":  # Ray keeps no exit code of a job that it was told to stop
            log = self.log(job.submission_id)
            saved = BEGAN not in log or any(f"\n{ending} " in log for ending in ENDINGS.values())
            state, status = ("stopped", STOPPED_EARLY) if saved else ("failed", 1)
        elif status is None:
            status = int(state != "succeeded")
        return {
            "job": job.submission_id,
            "state": "stopped" if status == STOPPED_EARLY else state,
            "ended": job.status.is_terminal(),
            "exit_status": status if status >= 0 else 1,
            "run_dir": (job.metadata or {}).get("distreplay_run_dir", ""),
            "message": job.message,
        }

    def _wait(self, job: str) -> dict[str, Any]:
        while not (state := self.state(job))["ended"]:
            time.sleep(0.5)
        return state

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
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


def _stage(config: Config, folder: Path) -> Config:
    """Copy the user's code and data. A path that this machine does not have is left to the head."""
    code = config.run.code and config.run.code.expanduser()
    data = {key: path.expanduser() for key, path in data_paths(config).items() if path.expanduser().exists()}
    if code and not code.is_dir():
        raise InputError(f"run.code is {code}, which is not a folder.")
    check_size(*filter(None, [code]), *data.values())
    (folder / _OURS).mkdir()
    for file in check_size(code) if code else ():
        target = folder / file.relative_to(code or "")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    for key, path in data.items():
        inside = code and path.resolve().is_relative_to(code.resolve()) and path.resolve().relative_to(code.resolve())
        data[key] = inside if inside and (folder / inside).exists() else Path(_OURS, key)
        if not (folder / data[key]).exists():
            (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / data[key])
    return with_data_paths(config, data).with_settings(run={"code": Path() if code else None})
