"""The compiled update's own matrix product: the operator that stands for it in a graph, and building product.cpp."""

import platform
import subprocess
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor.cpp_builder import get_cpp_compiler

MAX_DEPTH = 512  # terms in each sum. BLAS is faster beyond, where it matters how the caches are used
SHIM = "AOTITorchError aoti_torch_cpu_product(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle*)"


@torch.library.custom_op("distreplay::product", mutates_args=())
def product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b)


@product.register_fake
def _shape(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:2], b.shape[2])


def suits(a: Tensor, b: Tensor) -> bool:
    return a.dtype == torch.float32 and a.numel() * b.numel() > 0 and a.shape[-1] <= MAX_DEPTH


OPTIONS = {"aot_inductor.custom_ops_to_c_shims": {torch.ops.distreplay.product.default: [SHIM]}}  # Inductor's


def build_product(folder: Path) -> list[Path]:
    """Compile product.cpp into `folder`, and return the object files."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-std=c++17", "-O3", native, "-mtune=generic", "-ffp-contract=fast", "-fopenmp", "-fPIC"]
    flags += [f"-DMAX_DEPTH={MAX_DEPTH}", f"-I{Path(torch.__file__).with_name('include')}"]
    subprocess.run([get_cpp_compiler(), *flags, "-c", Path(__file__).with_suffix(".cpp")], cwd=folder, check=True)
    return [folder / "product.o"]
