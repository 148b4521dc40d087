"""Learning curves across runs: the mean and the range over seeds."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.files import exists, read_bytes
from distreplay.core.imports import require_extra
from distreplay.core.validation import suggestion
from distreplay.metrics.table import sound_rows

# Settings in which runs of one experiment may differ.
_INCIDENTAL = ("run.", "checkpoint.", "runtime.address", "ingest.port")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Curve:
    settings: dict[str, str]  # by dotted key
    columns: dict[str, np.ndarray]  # of eval.csv; NaN where a cell is empty
    seed: str = ""


def read_scores(scores: Path) -> dict[str, np.ndarray] | None:
    """Read the columns of a run's eval.csv, and name any torn line. Returns None if it has no evaluation yet."""
    if not exists(scores):
        return None
    data = read_bytes(scores)
    rows = sound_rows(data)
    lines = [line for line in data.splitlines() if line.strip() and b"env_steps," not in line]
    if len(lines) > len(rows):
        log.warning("%s has torn lines, which are left out: %d of %d.", scores, len(lines) - len(rows), len(lines))
    if not rows:
        return None
    return {name: np.array([float(row.get(name) or "nan") for row in rows]) for name in max(rows, key=len)}


def with_events(curve: Curve, folder: Path, tag: str) -> Curve:
    """Return a run's TensorBoard curve `tag` in the place of its evaluations. Its seconds leave out any pauses."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    if tag not in (tags := events.Tags()["scalars"]):
        advice = suggestion(tag, tags) or f" It has return, success, {', '.join(sorted(tags))}."
        raise InputError(f"The run in {folder} has no curve {tag}.{advice}")
    steps, values = np.array(sorted((point.step, point.value) for point in events.Scalars(tag))).T
    offline = not curve.columns["env_steps"].any()
    known = np.append(0, curve.columns["updates" if offline else "env_steps"])
    columns = {
        name: np.interp(steps, known, np.append(0, curve.columns[name])) for name in ("env_steps", "updates", "seconds")
    }
    return replace(curve, columns=columns | {"updates" if offline else "env_steps": steps, tag: values})


def experiment(config: Any) -> dict[str, str]:
    """Return the settings that identify an experiment, by dotted key: all but those in which its seeds differ."""
    settings = flat_settings(config)
    if settings.get("workers.epsilon") == "0.0":
        settings.pop("workers.epsilon_steps", None)
    return {
        key: value
        for key, value in settings.items()
        if (key.startswith("run.init_") and value not in ("null", "[]")) or not key.startswith(_INCIDENTAL)
    }


def grouped(curves: Sequence[Curve]) -> dict[str, list[Curve]]:
    """Group runs with the same settings. Each group's label names the settings that tell it from the others."""
    groups: dict[str, list[Curve]] = {}
    for curve in curves:
        groups.setdefault(json.dumps(curve.settings, sort_keys=True), []).append(curve)
    firsts, keys = [group[0].settings for group in groups.values()], list[str]()

    def kinds(names: list[str]) -> int:
        return len({tuple(settings.get(name) for name in names) for settings in firsts})

    for key in dict.fromkeys(key for settings in firsts for key in settings):
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    keys = keys or ["env.id", "agent.name"]
    return {", ".join(f"{key}={g[0].settings.get(key, 'null')}" for key in keys): g for g in groups.values()}


def band(curves: Sequence[Curve], x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate the runs over the span that all of them cover. Returns points (N,) and values (runs, N)."""
    along = [curve.columns[x] for curve in curves]
    points = np.unique(np.concatenate(along))
    points = points[(points >= max(a.min() for a in along)) & (points <= min(a.max() for a in along))]
    return points, np.array([np.interp(points, curve.columns[x], curve.columns[y]) for curve in curves])


def draw(groups: Mapping[str, Sequence[Curve]], path: Path, x: str, y: str) -> None:
    """Plot each run as a thin line, and each group's mean as a thick one inside the shaded range of its runs."""
    require_extra("matplotlib", "plot", "A plot")
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=(7, 3.4 + 0.2 * len(groups)), layout="constrained")
        axes = figure.subplots()
        for index, (label, curves) in enumerate(groups.items()):
            colour, (points, values) = f"C{index % 10}", band(curves, x, y)
            for run in curves:
                axes.plot(run.columns[x], run.columns[y], ".-", color=colour, linewidth=0.6, markersize=3, alpha=0.5)
            axes.fill_between(points, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
            runs = f"{len(curves)} run{'s' * (len(curves) > 1)}"
            axes.plot(points, values.mean(0), color=colour, label=f"{label} ({runs})")
        axes.set(xlabel=x.replace("_", " "), ylabel=y.removeprefix("eval_"), xlim=0)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower left", frameon=False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def flat_settings(value: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(value, dict):
        return {prefix.rstrip("."): value if isinstance(value, str) else json.dumps(value, default=str)}
    return {key: text for name, part in value.items() for key, text in flat_settings(part, f"{prefix}{name}.").items()}
