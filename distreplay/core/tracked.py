"""Sums of the info entries in `run.track`, on their way to becoming curves."""

import numpy as np

Sums = dict[str, tuple[float, int]]  # by curve: the sum of some values, and their count


class Tracked:
    """Each entry has two curves: `info/NAME` over all steps that give it, and `final_info/NAME` over last steps."""

    def __init__(self) -> None:
        self._sums: Sums = {}

    def add(self, name: str, values: np.ndarray, ended: np.ndarray) -> None:
        """Count some steps' values. Those that are not finite are left out, as a curve must not end a run."""
        finite = np.isfinite(values)
        for curve, counted in ((f"info/{name}", values[finite]), (f"final_info/{name}", values[finite & ended])):
            if len(counted):
                total, count = self._sums.get(curve, (0.0, 0))
                self._sums[curve] = total + float(counted.sum()), count + len(counted)

    def take(self) -> Sums:
        sums, self._sums = self._sums, {}
        return sums
