"""What a search tries: its ranges and choices, and the runs that try one point of them."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.policies import read_test
from distreplay.checkpoint.store import Checkpoints, NoWholeCheckpoint
from distreplay.config.scalars import read_scalar
from distreplay.config.schema import Config, load_config
from distreplay.core.errors import InputError
from distreplay.runtime.jobs import sweep

Params = dict[str, Any]  # a value for each key. A choice is its text on the command line.


class SearchSpace:
    def __init__(
        self, source: str, overrides: Sequence[str], ranges: Sequence[str], grid: Sequence[str], seeds: int, out: Path
    ) -> None:
        self._source = source
        self._overrides = list(overrides)
        self.seeds = seeds
        self.out = out
        self.distributions = dict([*map(_range, ranges), *map(_choices, grid)])
        if len(self.distributions) < len(ranges) + len(grid) or {"run.seed", "run.dir"} & self.distributions.keys():
            raise InputError("A search sets run.dir and run.seed itself, and takes each key once.")

    def extremes(self) -> dict[str, Sequence[Any]]:
        """The two ends of each range, and all the choices of each other key."""
        return {key: _extremes(one) for key, one in self.distributions.items()}

    def ends(self) -> list[Config]:
        """The configs at the ends of the ranges, and with each choice, which must all pass a run's checks."""
        values = self.extremes()
        first = {key: each[0] for key, each in values.items()}
        points = [first, *(first | {key: value} for key, each in values.items() for value in each[1:])]
        return [self.runs(0, point)[0].config for point in points]

    def described(self) -> dict[str, str]:
        """The ranges, choices and seeds, as on the command line."""
        return {key: describe(one) for key, one in self.distributions.items()} | {"--seeds": str(self.seeds)}

    def folder(self, number: int) -> Path:
        return self.out / f"trial-{number}"

    def runs(self, number: int, params: Params) -> list[sweep.Trial]:
        return sweep.plan(self._source, [*self._overrides, *words(params)], (), self.seeds, str(self.folder(number)))

    def config(self, params: Params) -> Config:
        """The user's config with these values, and nothing that is particular to a search's runs."""
        return load_config(self._source, [*self._overrides, *words(params)])


def final_score(config: Config) -> float | None:
    """Return the test score of a run's best policy, or without a test that of its last evaluation, or None.

    They are read from the policy's file and the checkpoint, as summary.json and eval.csv have no checksum.
    """
    metric = config.run.stop_metric
    test = read_test(RunFolder(str(config.run.dir)))
    score = test[metric] if test else (_ledger(config).get("last_score") or {}).get(f"eval_{metric}")
    return score if score is not None and math.isfinite(score) else None


def is_finished(config: Config) -> bool:
    return bool(_ledger(config).get("finished"))


def words(params: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}" for key, value in params.items()]


def describe(distribution: BaseDistribution) -> str:
    """A range or the choices, as on the command line."""
    if isinstance(distribution, IntDistribution | FloatDistribution):
        return f"{'log:' * distribution.log}{distribution.low}..{distribution.high}"
    return ",".join(map(str, _extremes(distribution)))


def _ledger(config: Config) -> dict[str, Any]:
    """Return the counters in a run's newest checkpoint, or none if it has no sound one."""
    try:
        checkpoint = Checkpoints(RunFolder(str(config.run.dir)).checkpoints).newest(with_replay=False)
    except NoWholeCheckpoint:
        return {}
    return checkpoint.manifest["ledger"] if checkpoint else {}


def _extremes(distribution: BaseDistribution) -> Sequence[Any]:
    if isinstance(distribution, IntDistribution | FloatDistribution):
        return distribution.low, distribution.high
    assert isinstance(distribution, CategoricalDistribution)
    return distribution.choices


def _choices(text: str) -> tuple[str, BaseDistribution]:
    overrides = [override.partition("=") for override in sweep.axis(text)]
    return overrides[0][0], CategoricalDistribution([value for _, _, value in overrides])


def _range(text: str) -> tuple[str, BaseDistribution]:
    """Read `key=low..high` or `key=log:low..high`. Two whole numbers give whole numbers."""
    found = re.fullmatch(r"\s*([^=\s]+)\s*=\s*(log:)?(.+?)\.\.(.+)", text)
    ends: list[Any] = [read_scalar(text.strip()) for text in found.group(3, 4)] if found else [None, None]
    low, high = ends
    if not found or not all(type(end) in (int, float) and math.isfinite(end) for end in (low, high)) or low >= high:
        raise InputError(
            f"--range must be written key=low..high or key=log:low..high, with low below high, not {text!r}."
        )
    if found[2] and low <= 0:
        raise InputError(f"--range {text} is logarithmic, so it must start above 0.")
    kind = IntDistribution if type(low) is type(high) is int else FloatDistribution
    return found[1], kind(low, high, log=bool(found[2]))
