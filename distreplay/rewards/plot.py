"""Plotting the learned reward over time for the held-out videos."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

MOST = 10


def plot_curves(path: Path, curves: Mapping[str, np.ndarray], tau: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    shown = list(curves.items())[:MOST]
    lines = [axes.plot(rewards)[0] for _, rewards in shown]
    axes.set(xlabel="frame", ylabel="learned reward", title=f"Held-out videos, Kendall's τ = {tau:.2f}")
    names = [Path(name).name[-30:] for name, _ in shown]
    legend = figure.legend(lines, names, loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=110)
