"""The cache of Numba's kernels."""

import subprocess
import sys

import pytest

from distreplay.core.jit import kernel


def add_one(x):
    return x + 1


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Make the kernel as a new process would: with nothing compiled, and the cache that is on disk."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    return lambda: kernel()(add_one)


def hits(compiled):
    return sum(compiled.stats.cache_hits.values())


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:500], lambda _: b"", lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:]],
    ids=["cut", "empty", "bit"],
)
def test_a_damaged_kernel_is_compiled_again(damage, fresh, tmp_path):
    fresh()(1)
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(damage(file.read_bytes()))
    for expected_hits in 0, 1:
        compiled = fresh()
        assert compiled(1) == 2
        assert hits(compiled) == expected_hits


def test_one_signature_never_gets_the_code_of_another(fresh, tmp_path):
    fresh()(1)
    fresh()(1.5)
    one, other = tmp_path.glob("*/*")
    other.write_bytes(one.read_bytes())
    assert (fresh()(1), fresh()(1.5)) == (2, 2.5)


def test_a_second_process_compiles_none_of_the_buffers_kernels():
    code = """
import gc, numba
from tests.support.buffers import PLAIN, buffer, episode
replay = buffer(100, priority=PLAIN)
replay.add(episode(5))
replay.sample(4)
kernels = [one for one in gc.get_objects() if issubclass(type(one), numba.core.registry.CPUDispatcher)]
kernels = [one for one in kernels if one.py_func.__module__.startswith("distreplay")]
print(sum(len(one.stats.cache_misses) for one in kernels), sum(len(one.stats.cache_hits) for one in kernels))
"""
    exec(code, {})
    misses, found = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert misses == 0
    assert found > 0
