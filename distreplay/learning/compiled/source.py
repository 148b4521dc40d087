"""Having Inductor write the C++ of a graph, and compiling that of several graphs as one library."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._inductor
from torch import Tensor
from torch._inductor.codecache import AotCodeCompiler
from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import pick_vec_isa

KERNEL = "cpp_fused"  # starts the name of each of Inductor's kernels
_DECLARATIONS = re.compile(
    rf'^extern "C"\s+void\s+{KERNEL}[^;]*;|^CACHE_TORCH_.*|extern "C" \{{\n(?: *extern .*\n)+ *\}}', re.MULTILINE
)
_BODY = re.compile(r"^void AOTInductorModel::run_impl\(.*?^\) \{\n(.*)^\} // AOTInductorModel::run_impl", re.M | re.S)
_OF_THE_CONTAINER = re.compile(r"^.*(__check_inputs_outputs\(|AOTInductorModelKernels).*\n", re.MULTILINE)


class Source(NamedTuple):
    kernels: str  # the loops over tensors
    wrapper: str  # the function that allocates tensors, and calls the kernels and torch's operations


class _Written(BaseException):
    """Ends Inductor's work once it has written the code. It would wrap an `Exception` in one of its own."""


@torch.no_grad()
def write_source(name: str, graph: torch.fx.GraphModule, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> Source:
    """Return the code of a function of that name, which runs the graph."""

    def stop(*given: Any, **_: Any) -> None:
        raise _Written(*given)

    compiler: Any = AotCodeCompiler
    compile_all = compiler.compile
    compiler.compile = stop
    try:
        torch._inductor.aot_compile(graph, inputs, options=options)
    except _Written as written:
        lowered, wrapper, kernels, foreign_calls = written.args
    finally:
        compiler.compile = compile_all
    if foreign_calls or lowered.constants:
        raise NotImplementedError("a library cannot call one of its operations")
    body = _BODY.search(wrapper)
    if body is None:
        raise NotImplementedError(f"torch {torch.__version__} writes its code in an unknown form")
    lines = [
        f"namespace of_{name} {{",
        *_DECLARATIONS.findall(wrapper),
        "namespace {",  # or the static arrays of shapes would be shared with every other library in the process
        "struct Part : Model { void run(AtenTensorHandle* input_handles, AtenTensorHandle* output_handles) {",
        _OF_THE_CONTAINER.sub("", body[1]),
        "}};}",
        f'extern "C" PyObject* {name}(PyObject* given) {{',
        f"return call<Part, {len(inputs)}, {len(lowered.graph_outputs)}>(given);",
        "}}",
    ]
    return Source(*(code.replace(KERNEL, f"{name}_{KERNEL}") for code in (kernels, "\n".join(lines))))


def kernels_job(folder: Path, name: str, sources: list[Source]) -> Callable[[], str]:
    return _job(folder, name, [source.kernels for source in sources], min_optimize=False)


def wrappers_job(folder: Path, sources: list[Source]) -> Callable[[], str]:
    shell = Path(__file__).with_name("shell.h").read_text()
    return _job(folder, "wrappers", [shell, *(source.wrapper for source in sources)], min_optimize=True)


def link(objects: list[str], library: Path) -> None:
    options = CppTorchDeviceOptions(vec_isa=pick_vec_isa(), device_type="cpu", aot_mode=True)
    builder = CppBuilder(library.stem, objects, options, str(library.parent))
    builder.build()
    Path(builder.get_target_file_path()).replace(library)


def _job(folder: Path, name: str, texts: list[str], min_optimize: bool) -> Callable[[], str]:
    """Return a function for any thread, which compiles these texts as one file and returns the object's path."""
    path = folder / f"{name}.cpp"
    path.write_text("\n".join(texts))
    options = CppTorchDeviceOptions(
        vec_isa=pick_vec_isa(),
        device_type="cpu",
        aot_mode=True,
        compile_only=True,
        min_optimize=min_optimize,
        extra_flags=["-g0", "-w"],
    )
    builder = CppBuilder(name, str(path), options, str(folder))

    def compile_file() -> str:
        builder.build()
        return builder.get_target_file_path()

    return compile_file
