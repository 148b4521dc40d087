"""Sending a run's curves and config to W&B and MLflow. Each has a thread, so that it holds up nothing."""

import logging
import math
import os
import queue
import re
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from distreplay.metrics.curves import flat_settings

MAX_WAITING = 10_000  # points, past which new ones are left out
RETRY_SECONDS = 30.0
CLOSE_SECONDS = 30.0  # that a run's end waits for its loggers
PROJECT = "distreplay"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoggedRun:
    id: str  # the same after a resume
    name: str
    folder: Path
    config: dict[str, Any]
    axis: str  # what its steps count


class Service(Protocol):
    def __init__(self, run: LoggedRun) -> None: ...
    def log(self, step: int, values: Mapping[str, float]) -> None: ...
    def finish(self, failed: bool) -> None: ...


class WandB:
    def __init__(self, run: LoggedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._axis, self._run = (
            run.axis,
            wandb.init(
                id=run.id,
                resume="allow",
                reinit="create_new",
                name=os.environ.get("WANDB_NAME", run.name),
                project=os.environ.get("WANDB_PROJECT", PROJECT),
                dir=os.environ.get("WANDB_DIR", run.folder),
                settings=wandb.Settings(console="off", quiet=True),
            ),
        )
        self._run.config.update(run.config, allow_val_change=True)
        # W&B drops a point whose own step is behind its last, as a late evaluation's is.
        self._run.define_metric("*", step_metric=run.axis)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, self._axis: step})

    def finish(self, failed: bool) -> None:
        self._run.finish(int(failed))


class MLflow:
    def __init__(self, run: LoggedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client = client = mlflow.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.distreplay_id = '{run.id}'")
        own = (
            earlier[0] if earlier else client.create_run(experiment, tags={"distreplay_id": run.id}, run_name=run.name)
        )
        self._id, self._entities = own.info.run_id, mlflow.entities
        client.update_run(self._id, "RUNNING")
        for key, value in flat_settings(run.config).items():
            key = _mlflow_name(key)
            if key not in own.data.params:
                client.log_param(self._id, key, value)
            elif own.data.params[key] != value or f"resumed.{key}" in own.data.tags:  # a parameter cannot change
                client.set_tag(self._id, f"resumed.{key}", value)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        metrics = [self._entities.Metric(_mlflow_name(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


SERVICES: dict[str, type[Service]] = {"wandb": WandB, "mlflow": MLflow}


class Logger:
    """Passes points to a service. After a failure it keeps them, and tries again now and then."""

    def __init__(self, name: str, run: LoggedRun) -> None:
        self._name, self._run, self._failed = name, run, False
        self._points: queue.Queue[tuple[int, dict[str, float]]] = queue.Queue(MAX_WAITING)
        self._closing, self._warned = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        point = {name: float(x) for name, x in values.items() if x is not None and math.isfinite(x)}
        try:
            self._points.put_nowait((step, point))
        except queue.Full:
            self._warn("it has fallen too far behind")

    def close(self, failed: bool) -> None:
        self._failed = failed
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning(
                "The logger %s did not finish in %g s. TensorBoard has all the curves.", self._name, CLOSE_SECONDS
            )

    def _work(self) -> None:
        service, unsent = None, None
        while True:
            last_try = self._closing.is_set()
            try:
                service = service or SERVICES[self._name](self._run)
                for unsent in self._pending(unsent):  # noqa: B020
                    service.log(*unsent)
                unsent = None
                service.finish(self._failed)
                return
            except Exception as error:
                self._warn(f"{type(error).__name__}: {error}")
                if last_try:
                    return
                self._closing.wait(RETRY_SECONDS)

    def _pending(self, first: tuple[int, dict[str, float]] | None) -> Iterator[tuple[int, dict[str, float]]]:
        yield from filter(None, [first])
        while not (self._closing.is_set() and self._points.empty()):
            try:
                yield self._points.get(timeout=0.1)
            except queue.Empty:
                continue

    def _warn(self, cause: str) -> None:
        if not self._warned:
            log.warning(
                "The logger %s fails (%s). Training goes on, and TensorBoard has the curves.", self._name, cause
            )
        self._warned = True


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
