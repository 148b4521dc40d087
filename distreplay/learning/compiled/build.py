"""Compiles a trace with Inductor into a shared library: `python -m distreplay.learning.compiled.build LIBRARY`.

The trace is one line on the standard input. The build is abandoned when that is closed, so it never outlives its run.
"""

import json
import operator
import os
import signal
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from distreplay.learning.compiled.product import build_product
from distreplay.learning.compiled.rewrites import REWRITES

OPTIONS = {
    "cpp.dynamic_threads": True,  # one library serves any number of threads
    "cpp.threads": 8,  # planned for one, it would have each thread repeat the steps that are outside loops
    "cpp.enable_floating_point_contract_flag": "fast",
    "pattern_matcher": False,  # it would put the biases back into the products, where they cost a pass of their own
    "unroll_reductions_threshold": 2,  # an unrolled sum over a few actions is not vectorised
    "size_asserts": False,
    # The rest only shorten the build.
    "cpp.vec_isa_ok": True,
    "compile_threads": 1,
    "aot_inductor.precompile_headers": False,
}
NICENESS = 5


def replay(program: dict[str, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
    """Run a trace's operations on these inputs, and return its outputs."""
    tensors = {entry[0]: x for entry, x in zip(program["inputs"], inputs, strict=True)}
    for name, args, kwargs, numbers in program["operations"]:
        function = REWRITES.get(name) or operator.attrgetter(name)(torch.ops.aten)
        result = function(*_decode(args, tensors), **{key: _decode(value, tensors) for key, value in kwargs.items()})
        tensors.update(zip(numbers, result if isinstance(result, list | tuple) else [result], strict=True))
    return tuple(x.clone() for x in _decode(program["outputs"], tensors))


def build(program: dict[str, Any], library: Path) -> None:
    layouts = (_decode(layout, {}) for _, *layout in program["inputs"])
    inputs = tuple(torch.empty_strided(shape, stride, dtype=dtype) for shape, stride, dtype in layouts)
    with torch.no_grad():
        graph = make_fx(partial(replay, program), tracing_mode="fake")(*inputs)
        options = OPTIONS | build_product(library.parent) | {"aot_inductor.output_path": str(library)}
        torch._inductor.aot_compile(graph, inputs, options=options)


def _decode(value: Any, tensors: dict[int, Tensor]) -> Any:
    match value:
        case list():
            return [_decode(part, tensors) for part in value]
        case {"tensor": number}:
            return tensors[number]
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
    return value


def _remove_at_the_end(folder: str) -> None:
    """Have `folder` removed even if this process is killed. A run kills all its descendants, so an orphan does it."""
    ended, _ = os.pipe()  # the other end stays open as long as this process lives
    script = 'exec 3<&0; (read -r line <&3; rm -rf -- "$0") &'
    subprocess.run(["sh", "-c", script, folder], stdin=ended, start_new_session=True, check=True)


def _end_with_the_run() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # the C++ compiler too


def main(library: Path) -> None:
    os.nice(NICENESS)
    program = json.loads(sys.stdin.readline())
    with tempfile.TemporaryDirectory(prefix="distreplay-build-") as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = scratch
        _remove_at_the_end(scratch)
        threading.Thread(target=_end_with_the_run, daemon=True).start()
        built = Path(scratch, "update.so")
        build(program, built)
        library.write_bytes(built.read_bytes())


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
