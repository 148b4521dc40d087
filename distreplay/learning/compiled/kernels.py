"""Building the compiled update's own C++ kernels, and telling Inductor how to call them."""

import platform
import subprocess
from pathlib import Path

import torch
from torch._inductor.cpp_builder import get_cpp_compiler

import distreplay.learning.compiled.scan
import distreplay.learning.compiled.steps
import distreplay.learning.distributed  # noqa: F401  (these define their operators)
from distreplay.learning.compiled.product import fold_into_products

SOURCES = "product.cpp", "scan.cpp", "exchange.cpp", "steps.cpp", "threads.cpp"
# The C parameters of each operator. A pointer is to a tensor that may be missing, or to one that the kernel makes.
_TENSOR = "AtenTensorHandle"
_POINTER = "AtenTensorHandle*"
_LIST = "const AtenTensorHandle*, int64_t"
_PARAMETERS = {
    "product": [_TENSOR, _TENSOR, _POINTER, _POINTER, "int32_t", "int32_t", _POINTER],
    "scan": [*[_TENSOR] * 4, _POINTER, _POINTER],
    "scan_back": [*[_TENSOR] * 4, _POINTER, _POINTER],
    "exchange": [_TENSOR, _TENSOR, "int32_t", _POINTER, _POINTER],
    "adam": [*[_LIST] * 6, "int32_t", "double", "..."],
    "move": [_LIST, _LIST, _TENSOR, "..."],
}
OPTIONS = {  # Inductor's
    "aot_inductor.custom_ops_to_c_shims": {
        getattr(torch.ops.distreplay, name).default: [f"AOTITorchError aoti_torch_cpu_{name}({', '.join(parameters)})"]
        for name, parameters in _PARAMETERS.items()
    },
    "post_grad_custom_pre_pass": fold_into_products,
    "cpp.use_decompose_tanh": True,  # from exp, which is within 2e-7 and five times as fast
}
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


def build_kernels(folder: Path, target: str = NATIVE) -> list[Path]:
    """Compile the kernels into `folder`, for the instructions that `target` names, and return the object files."""
    flags = ["-std=c++20", "-O2", target, "-mtune=generic", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp"]
    flags += ["-fno-math-errno", "-fno-trapping-math", "-fPIC", f"-I{Path(torch.__file__).with_name('include')}"]
    sources = [Path(__file__).with_name(name) for name in SOURCES]
    subprocess.run([get_cpp_compiler(), *flags, "-c", *sources], cwd=folder, check=True)
    return [folder / f"{source.stem}.o" for source in sources]
