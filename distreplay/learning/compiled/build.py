"""Compiling the programs of an agent's phases into one shared library, with Inductor and the C++ compiler."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch.fx.experimental.proxy_tensor import make_fx

from distreplay.learning.compiled import kernels
from distreplay.learning.compiled.parts import Program, split
from distreplay.learning.compiled.rewrites import REWRITES
from distreplay.learning.compiled.scalars import LIFTED, with_tensors
from distreplay.learning.compiled.source import kernels_job, link, wrappers_job, write_source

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
}


def replay(program: Program, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Run a program's operations on these inputs, and return its outputs."""
    tensors = dict(zip(program["inputs"], inputs, strict=True))
    for name, args, kwargs, numbers in program["operations"]:
        function = _function(name)
        result = function(*_decode(args, tensors), **{key: _decode(value, tensors) for key, value in kwargs.items()})
        tensors.update(zip(numbers, result if isinstance(result, list | tuple) else [result], strict=True))
    if program.get("leads"):  # the next part counts on the recorded layouts
        return tuple(_empty(program, number).copy_(tensors[number]) for number in program["outputs"])
    return tuple(tensors[number].clone() for number in program["outputs"])


def build(programs: list[Program], library: Path) -> None:
    """Write the library, and other files beside it. It has a function `partN` for each of the programs' parts.

    The C++ compiler works beside Inductor: on the own kernels, and then on the first part, which is the largest.
    """
    get_cpp_compiler()  # if there is none, say so before any work
    folder = library.parent
    first, *others = split(programs).programs
    with config.patch(OPTIONS), ThreadPoolExecutor() as pool:
        probing = pool.submit(_probe)
        own = pool.submit(kernels.build_kernels, folder)
        traced = _graph(first)
        probing.result()
        sources = [write_source("part0", *traced, OPTIONS | kernels.OPTIONS)]
        objects = [pool.submit(kernels_job(folder, "first", sources))]
        for index, part in enumerate(others, 1):
            sources.append(write_source(f"part{index}", *_graph(part), OPTIONS | kernels.OPTIONS))
        if others:
            objects.append(pool.submit(kernels_job(folder, "others", sources[1:])))
        objects.append(pool.submit(wrappers_job(folder, sources)))
        link([*(made.result() for made in objects), *map(str, own.result())], library)


def _probe() -> None:
    """Have Inductor try which instructions the C++ compiler knows. It keeps the answer."""
    with config.patch(OPTIONS):  # which holds for one thread
        pick_vec_isa()


@torch.no_grad()
def _graph(program: Program) -> tuple[torch.fx.GraphModule, tuple[Tensor, ...]]:
    inputs = tuple(_empty(program, number) for number in program["inputs"])
    return make_fx(partial(replay, program), tracing_mode="fake")(*inputs), inputs


def _function(name: str) -> Callable[..., Any]:
    plain = name.removeprefix(LIFTED)
    if plain in REWRITES:
        return REWRITES[plain]
    if name.startswith("distreplay."):
        return operator.attrgetter(name)(torch.ops)
    return operator.attrgetter(name)(torch.ops.aten) if plain == name else with_tensors(plain)


def _empty(program: Program, number: int) -> Tensor:
    shape, stride, dtype = _decode(program["tensors"][number]["layout"], {})
    return torch.empty_strided(shape, stride, dtype=dtype)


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
