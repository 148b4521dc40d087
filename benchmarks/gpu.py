"""Updates a second of the real learner, beside a plain eager update in float32. It needs torch and numba alone.

python -m benchmarks.gpu
"""

import sys
import time

import numpy as np
import torch

from tests.support.learners import LOADS, learner


def main():
    if not torch.cuda.is_available():
        sys.exit("Skipped: torch finds no GPU.")
    print(
        torch.cuda.get_device_name(),
        "\n| load | precision | CUDA graph | updates/s | times plain eager | of which drawing |",
    )
    for load in LOADS:
        plain = None  # the first row's rate
        for precision in ("float32", "bfloat16"):
            for graph in (False, True):
                one, _ = learner(load, "cuda", precision=precision, cuda_graph=graph)
                before, start = one.learn(50, 0.4, np.inf).updates, time.perf_counter()
                report = one.learn(10**6, 0.4, 5.0)
                seconds = time.perf_counter() - start
                rate, drawing = (report.updates - before) / seconds, report.waited / seconds
                plain = plain or rate
                cells = load, precision, report.note or graph, f"{rate:.0f}", f"{rate / plain:.2f}", f"{drawing:.0%}"
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
