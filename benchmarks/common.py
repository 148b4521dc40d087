"""What the benchmarks share."""

import contextlib
import platform
import re
import statistics
import time
from pathlib import Path

import psutil

from distreplay.core.machine import usable_cpus


def machine():
    info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    named = re.search(r"model name\s*: (.*)", info)
    cpu = (named[1] if named else platform.processor()) + " with bfloat16" * bool(re.search("(avx512|amx)_bf16", info))
    return f"{cpu}, {usable_cpus()} cores, Python {platform.python_version()}"


def race(contenders, calls, rounds=7):
    """Median seconds a call of each function. They take turns, so that a slow spell hits them all."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, function in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def memory_of(parent):
    """Bytes of a process and all below it. Shared pages, such as Ray's object store, count once."""
    total = 0
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
