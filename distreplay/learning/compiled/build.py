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
from torch.fx.experimental.proxy_tensor import make_fx

from distreplay.learning.compiled import kernels
from distreplay.learning.compiled.parts import Program, split
from distreplay.learning.compiled.rewrites import REWRITES
from distreplay.learning.compiled.scalars import LIFTED, with_tensors
from distreplay.learning.compiled.source import Source, kernels_builder, link, wrappers_builder, write_source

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
    """Write the library, and other files beside it. It has a function `partN` for each of the programs' parts."""
    get_cpp_compiler()  # if there is none, say so before any work
    folder = library.parent
    with config.patch(OPTIONS), ThreadPoolExecutor() as pool:
        products = pool.submit(kernels.build_kernels, folder)
        sources = [_source(f"part{index}", part) for index, part in enumerate(split(programs).programs)]
        builders = [kernels_builder(folder, "kernels", sources), wrappers_builder(folder, sources)]
        for compiling in [pool.submit(builder.build) for builder in builders]:
            compiling.result()
        link([*(builder.get_target_file_path() for builder in builders), *map(str, products.result())], library)


@torch.no_grad()
def _source(name: str, program: Program) -> Source:
    inputs = tuple(_empty(program, number) for number in program["inputs"])
    graph = make_fx(partial(replay, program), tracing_mode="fake")(*inputs)
    return write_source(name, graph, inputs, OPTIONS | kernels.OPTIONS)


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
