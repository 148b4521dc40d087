"""Sending a run to a cluster as a Ray job, which goes on when the machine that sent it is gone."""

import json
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from distreplay.checkpoint.folder import RunFolder
from distreplay.checks.fine_tuning import FIRST_VALUES
from distreplay.config.own_files import data_paths, named_paths, path_within, with_data_paths
from distreplay.config.reader import dump
from distreplay.config.schema import Config
from distreplay.core.errors import InputError
from distreplay.core.files import has_password, is_uri
from distreplay.runtime.jobs.code_files import data_files
from distreplay.runtime.jobs.dashboard import OWN_FOLDER, RUN_DIR_KEY, Jobs
from distreplay.runtime.jobs.packaging import Package, report_ignored

HEAD_RUNS = "~/distreplay-runs"  # where a relative run.dir starts, because a job's working folder does not last


def submit(
    jobs: Jobs,
    config: Config,
    name: str,
    resume: bool = False,
    any_version: bool = False,
    same_task: bool = False,
    typed: Sequence[str] = (),
) -> str:
    """Send the config with its code and data, start the run, and return the job's id.

    `typed` is the user's command without its resume flags. A job that refuses to resume prints it in its advice.
    """
    if not any_version:
        jobs.require_same_ray()
    if config.runtime.mode == "serial":
        raise InputError("runtime.mode is serial, which cannot use a cluster. Remove it.")
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
    job = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    run_dir = config.run.dir or job
    run_dir = run_dir if is_uri(run_dir) or run_dir.startswith(("/", "~")) else f"{HEAD_RUNS}/{run_dir}"
    if has_password(run_dir):
        raise InputError(
            "run.dir holds a password, which the cluster's list of jobs would show. Remove it, and put the "
            "credentials into the head's environment."
        )
    python = "any" if any_version else "{}.{}".format(*sys.version_info)
    with tempfile.TemporaryDirectory() as folder:
        config = _stage(config, Path(folder)).with_settings(run={"dir": run_dir}, runtime={"address": "auto"})
        Path(folder, OWN_FOLDER, "config.yaml").write_text(dump(config), encoding="utf-8")
        if typed:
            Path(folder, OWN_FOLDER, "command.json").write_text(json.dumps(list(typed)), encoding="utf-8")
        flags = ["--resume"] * resume + ["--same-task"] * same_task
        command = ["distreplay", "train", f"{OWN_FOLDER}/config.yaml", *_first_values(config), *flags]
        jobs.start(job, Path(folder), command, python, {RUN_DIR_KEY: run_dir})
    return job


def _first_values(config: Config) -> list[str]:
    """Repeat as overrides what the user set to hold over `run.init_from`, which the written-out config forgets."""
    return [f"{key}={attrgetter(key)(config)}" for key in FIRST_VALUES if key in config.named_keys]


def _stage(config: Config, folder: Path) -> Config:
    """Copy the user's code and data to `folder`, and point the config at the copies. Other paths are the head's."""
    code = config.run.code and config.run.code.expanduser()
    data = {key: path.expanduser() for key, path in data_paths(config).items() if path.expanduser().exists()}
    if "run.init_from" in data and data["run.init_from"].is_dir():  # a run's replay is large, and not needed
        data["run.init_from"] = RunFolder(data["run.init_from"]).best
        if not data["run.init_from"].exists():
            raise InputError(f"run.init_from: {config.run.init_from} has no best policy. Name a policy's file.")
    if code and not code.is_dir():
        raise InputError(f"run.code is {code}, which is not a folder.")
    (folder / OWN_FOLDER).mkdir()
    package = Package(folder)
    places = {}
    for key, path in data.items():
        inside = path_within(path.absolute(), code) if code else None
        places[key] = inside or Path(OWN_FOLDER, key)
        package.add(data_files(path), path, places[key])
    if code:
        keys = [config.ingest.certificate, config.ingest.key] if config.ingest else []
        named = {inside for path in keys if path and (inside := path_within(path, code))}
        ignored = package.add_code(code, named | named_paths(config, code))
        report_ignored([path for path in ignored if not (folder / path).exists()])
    return with_data_paths(config, places).with_settings(run={"code": Path() if code else None})
