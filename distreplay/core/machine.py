"""The CPUs and memory that this process may use. In a container that is less than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil


def usable_cpus(root: Path = Path("/")) -> int:
    """Count the cores that CPU affinity and the cgroup's quota allow, at least 1. `root` holds `proc` and `sys`.

    A fractional quota is rounded down, since a thread too many gets all of them throttled.
    """
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            cpus = min(cpus, quota[0] // quota[1])
    return max(cpus, 1)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be allocated without swapping or passing a cgroup's limit."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        stat = dict(line.split() for line in _read(group / "memory.stat").splitlines() if line.count(" ") == 1)
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if limit := _numbers(group / limit_file):
                # Usage counts cached files, which the kernel drops before it kills anything.
                cache = sum(int(stat.get(prefix + name, 0)) for name in ("inactive_file", "active_file"))
                free = min(free, limit[0] - max(sum(_numbers(group / usage_file)) - cache, 0))
    return max(free, 0)


def total_memory(root: Path = Path("/")) -> int:
    """Bytes that the machine has, or that a cgroup's limit allows."""
    files = (group / name for group in _cgroups(root, "memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return min([psutil.virtual_memory().total, *(limit for file in files for limit in _numbers(file))])


def format_bytes(n: float) -> str:
    """Format a size in decimal units, with one decimal below 10: `512 B`, `7.3 kB`, `71 GB`."""
    units = ("B", "kB", "MB", "GB", "TB", "PB")
    power = 0
    while abs(n) >= 999.5 and power < len(units) - 1:
        n, power = n / 1000, power + 1
    digits = 1 if abs(n) < 10 and not math.isclose(round(n, 1), round(n)) else 0
    return f"{n:,.{digits}f} {units[power]}"


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The process's own cgroup folders and all above them, as a limit on any of them binds.

    A container may see only its own group, at the top: then the deeper folders do not exist.
    """
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, own = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        path = PurePosixPath(own.lstrip("/"))
        for top in {mount / controllers, mount / controller} if controllers else {mount}:
            yield from (top / folder for folder in (path, *path.parents) if ".." not in folder.parts)


def _numbers(*files: Path) -> list[int]:
    """The integers in some files; none if one of them says `max`."""
    try:
        return [int(word) for file in files for word in _read(file).split()]
    except ValueError:
        return []


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
