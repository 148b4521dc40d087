"""W&B and MLflow, as services that take a run's public settings and its curves."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

from pydantic import BaseModel

from distreplay.metrics.curves import flat_settings
from distreplay.metrics.mlflow_names import MAX_LENGTH, MlflowNames
from distreplay.metrics.settings import public_location, public_settings

PROJECT = "distreplay"


@dataclass(frozen=True)
class LoggedRun:
    id: str  # the same after a resume
    name: str
    folder: os.PathLike[str]
    config: dict[str, Any]
    axis: str  # what its steps count

    @classmethod
    def of(cls, config: BaseModel, run_id: str, location: str, folder: os.PathLike[str], axis: str) -> Self:
        """Describe a run with only what may be uploaded. `location` is its folder or URI as the user knows it."""
        settings = public_settings(config)
        name = "/".join(public_location(location, settings).split("/")[-2:])
        return cls(run_id, name, folder, settings, axis)


class Service(Protocol):
    def __init__(self, run: LoggedRun) -> None: ...

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Send one point. With no values, it raises only if the service takes nothing at present."""

    def finish(self, failed: bool) -> None: ...


class WandB:
    def __init__(self, run: LoggedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # By itself W&B would upload the command line with its overrides, the console, the code and git's diff.
        settings = wandb.Settings(
            console="off",
            quiet=True,
            save_code=False,
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_save_requirements=False,
        )
        self._axis = run.axis
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            reinit="create_new",
            name=os.environ.get("WANDB_NAME", run.name),
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            dir=os.environ.get("WANDB_DIR", os.fspath(run.folder)),
            settings=settings,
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

        self._client = mlflow.MlflowClient()
        self._entities = mlflow.entities
        tracked = run.config["run"]["track"]
        self._names = MlflowNames(f"{group}/{name}" for group in ("info", "final_info") for name in tracked)
        own = self._find_or_create(run)
        self._id = own.info.run_id
        self._client.update_run(self._id, "RUNNING")
        for key, value in flat_settings(run.config).items():
            if key not in own.data.params:
                self._client.log_param(self._id, key, value)
            elif own.data.params[key] != value or f"resumed.{key}" in own.data.tags:  # a parameter cannot change
                self._client.set_tag(self._id, f"resumed.{key}", value)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if not values:  # for an empty batch, MLflow would not ask its server
            self._client.update_run(self._id, "RUNNING")
            return
        now = int(1000 * time.time())
        metrics = [self._entities.Metric(self._names.of(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _find_or_create(self, run: LoggedRun) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        if earlier := self._client.search_runs([experiment], f"tags.distreplay_id = '{run.id}'"):
            return earlier[0]
        return self._client.create_run(experiment, tags={"distreplay_id": run.id}, run_name=run.name[-MAX_LENGTH:])


SERVICES: dict[str, type[Service]] = {"wandb": WandB, "mlflow": MLflow}
