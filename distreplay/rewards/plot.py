"""Reward against time, for the held-out videos."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from distreplay.errors import InputError

MOST = 10


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise InputError('fit-reward needs the video extra. Run `pip install ".[video]"` in the distreplay clone.')


def plot_curves(path: Path, curves: Mapping[str, np.ndarray], tau: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    shown = list(curves.items())[:MOST]
    lines = [axes.plot(rewards)[0] for _, rewards in shown]
    axes.set(xlabel="frame", ylabel="learned reward", title=f"Held-out videos, Kendall's τ = {tau:.2f}")
    legend = figure.legend(
        lines, [Path(name).name[-30:] for name, _ in shown], loc="outside right upper", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=110)
