"""Means of episodes, with 95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from distreplay.core.scorer import Outcome

CONFIDENCE = 0.95
Z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)

Interval = tuple[float, float]
Estimate = dict[str, Any]  # what `estimate` returns


def estimate(outcomes: Sequence[Outcome]) -> Estimate:
    """Return `episodes`, `return`, `return_interval`, `success` and `success_interval`, as JSON holds them.

    The last two are None if the env never says, and one episode gives no interval for the return.
    """
    returns = values_of(outcomes, "return")
    around_return = mean_interval(returns)
    found: Estimate = {
        "episodes": len(outcomes),
        "return": statistics.mean(returns),
        "return_interval": list(around_return) if around_return else None,
        "success": None,
        "success_interval": None,
    }
    if any(outcome.success is not None for outcome in outcomes):
        rate = statistics.mean(values_of(outcomes, "success"))
        found["success"] = rate
        found["success_interval"] = list(rate_interval(rate, len(outcomes)))
    return found


def in_words(found: Estimate) -> str:
    """Such as "return 0.47 (0.37 to 0.57), success 47% (37% to 57%)"."""
    low, high = found["return_interval"] or (found["return"], found["return"])
    digits = 2 if max(abs(low), abs(high)) < 10 else 1
    text = f"return {found['return']:.{digits}f}"
    if found["return_interval"]:
        text += f" ({low:.{digits}f} to {high:.{digits}f})"
    if found["success"] is not None:
        low, high = found["success_interval"]
        text += f", success {found['success']:.0%} ({low:.0%} to {high:.0%})"
    return text


def values_of(outcomes: Sequence[Outcome], metric: str) -> list[float]:
    """Each episode's `return`, or its `success` as 1 or 0."""
    return [float(outcome.score if metric == "return" else bool(outcome.success)) for outcome in outcomes]


def standard_error(values: Sequence[float]) -> float:
    """That of the mean. It is exactly 0 for equal values, and for one."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's interval for the mean, or None for one value."""
    if len(values) < 2:
        return None
    mean = statistics.mean(values)
    half = _t_quantile(len(values) - 1) * standard_error(values)
    return mean - half, mean + half


def rate_interval(rate: float, count: int) -> Interval:
    """Wilson's interval with a continuity correction, which holds for rates of 0 and 1 and for small counts."""

    def end(p: float, z: float) -> float:
        return (p + z * z / (2 * count) + z * math.sqrt((p * (1 - p) + z * z / (4 * count)) / count)) / (
            1 + z * z / count
        )

    low = end(rate - 0.5 / count, -Z) if rate > 0 else 0.0
    high = end(rate + 0.5 / count, Z) if rate < 1 else 1.0
    return low, high


def _t_quantile(degrees: int) -> float:
    """With t = √degrees · tan θ, the density of θ is proportional to cos θ to the power of degrees - 1."""
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 2001)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles[1:]))
