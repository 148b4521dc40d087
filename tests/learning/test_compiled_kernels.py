"""The compiled update's C++ kernels against torch, for this CPU and for one with none of its special instructions."""

import ctypes
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._inductor.cpp_builder import get_cpp_compiler
from torch.testing import assert_close

from distreplay.learning.compiled.kernels import NATIVE, build_kernels
from distreplay.learning.compiled.scan import CellsAsScans

OTHER_CPUS = ["-march=x86-64", "-march=haswell"] if platform.machine() == "x86_64" else []
POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
CAPSULE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)


def handle(x):
    capsule = torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(x)
    return ctypes.c_void_p(POINTER(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))


def optional(x):
    return None if x is None else ctypes.byref(handle(x))


@pytest.fixture(scope="module", params=[NATIVE, *(pytest.param(cpu, marks=pytest.mark.slow) for cpu in OTHER_CPUS)])
def kernel(request, tmp_path_factory):
    """Calls a kernel by its name, and returns the tensors that it makes."""
    folder = tmp_path_factory.mktemp("kernels")
    objects = build_kernels(folder, request.param)
    subprocess.run([get_cpp_compiler(), "-shared", "-fopenmp", *objects, "-o", folder / "kernels.so"], check=True)
    ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(str(folder / "kernels.so"))

    def call(name, *arguments, results=1):
        made = [ctypes.c_void_p() for _ in range(results)]
        given = [handle(x) if torch.is_tensor(x) else x for x in arguments]
        assert getattr(library, f"aoti_torch_cpu_{name}")(*given, *map(ctypes.byref, made)) == 0
        capsules = [CAPSULE(("PyCapsule_New", ctypes.pythonapi))(pointer, None, None) for pointer in made]
        return tuple(torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules))

    threads = torch.get_num_threads()
    yield call
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("decay", "decoupled"), [(0.0, False), (0.3, False), (0.3, True)])
def test_adams_step_and_the_targets_move_are_torchs(dtype, decay, decoupled, kernel):
    def listed(tensors):
        return (ctypes.c_void_p * len(tensors))(*map(handle, tensors)), ctypes.c_int64(len(tensors))

    torch.manual_seed(0)
    theirs = [torch.randn(size, dtype=dtype) for size in (1, 0, 15, 33, 20_011)]
    ours = [x.clone() for x in theirs]
    firsts, seconds = ([torch.zeros_like(x) for x in ours] for _ in range(2))
    optimizer = torch.optim.Adam(theirs, 0.1, (0.7, 0.9), 1e-3, decay, decoupled_weight_decay=decoupled)
    numbers = [torch.tensor(0.1), *torch.tensor([0.7, 0.9, 1e-3, *[decay] * bool(decay)], dtype=torch.float64)]
    for count in 1, 2, 3:
        torch.set_num_threads(count)
        for x in theirs:
            x.grad = torch.randn_like(x)
        lists = ours, [x.grad for x in theirs], firsts, seconds, [torch.tensor(float(count))] * len(ours), numbers
        given = [part for tensors in lists for part in listed(tensors)]
        kernel("adam", *given, decoupled, ctypes.c_double(1e-25), results=0)
        optimizer.step()
        assert_close(ours, theirs)
    for rate in 0.01, 1.0:
        expected = torch._foreach_lerp(firsts, ours, rate)
        kernel("move", *listed(firsts), *listed(ours), torch.tensor(rate, dtype=dtype), results=0)
        assert_close(firsts, expected)
    assert all(map(torch.equal, firsts, ours))


def test_the_product_is_right_for_every_size_stride_and_precision(kernel):
    rng = np.random.default_rng(0)

    def matrices(*shape, dtype, density=1):
        x = torch.from_numpy(rng.integers(-9, 10, shape)).to(dtype)  # so that every sum is exact
        x *= torch.from_numpy(rng.random((*shape[:-1], 1)) < rng.choice([1, 1, 0.5, 0.02]))
        x *= torch.from_numpy(rng.random(shape) < density)
        return [x, x.mT.contiguous().mT, x[:1].expand(shape), x.repeat_interleave(2, -1)[..., ::2]][rng.integers(4)]

    for trial in range(480):
        torch.set_num_threads(rng.choice([1, 1, 1, 1, 2, 3]))
        lead = rng.integers(1, 4, rng.integers(2))
        rows, depth = (rng.integers(1, rng.choice([4, 80, 80, 600])) for _ in range(2))
        columns = rng.integers(1, rng.choice([4, 40, 140]))
        is_sparse = trial >= 400
        if is_sparse:  # at the sizes that have a kernel for it
            rows, depth, columns = rng.integers(64, 300), 64 * rng.integers(1, 4), 16 * rng.integers(5, 33)
        dtype, bias_type, gate_type = (rng.choice([torch.float32, torch.bfloat16]) for _ in range(3))
        a = matrices(*lead, rows, depth, dtype=dtype, density=rng.choice([0.03, 0.4]) if is_sparse else 1)
        b = matrices(*lead, depth, columns, dtype=dtype)
        bias = matrices(*lead[: rng.integers(2)], 1, columns, dtype=bias_type) if rng.integers(2) else None
        gate = matrices(*lead, rows, columns, dtype=gate_type) if rng.integers(2) else None
        relu, to_half = rng.integers(2, size=2).tolist()

        expected = a.double() @ b.double() + (0 if bias is None else bias)
        expected = expected.relu() if relu else expected
        expected = expected if gate is None else torch.ops.aten.threshold_backward(expected, gate.double(), 0)
        (found,) = kernel("product", a, b, optional(bias), optional(gate), relu, to_half)
        assert_close(found, expected.to(torch.bfloat16 if to_half else torch.float32), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 5, 2), (64, 64, 256)])
def test_a_nan_passes_a_products_relu_and_reaches_no_other_row(kernel, dtype, rows, depth, columns):
    a = torch.zeros(rows, depth, dtype=dtype)
    a[:, :5] = 1
    a[1, 0] = torch.nan
    (found,) = kernel("product", a, torch.ones(depth, columns, dtype=dtype), None, None, 1, dtype == torch.bfloat16)
    assert found[1].isnan().all() and found[::2].eq(5).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_with_sparse_and_dense_rows_rounds_alike_on_any_number_of_threads(kernel, dtype):
    torch.manual_seed(0)
    a, b = torch.randn(2, 256, 256).to(dtype)
    a[:170].relu_()[:, ::3] = 0
    found = []
    for threads in 1, 2, 3:
        torch.set_num_threads(threads)
        found += kernel("product", a, b, None, None, 0, 0)
    assert_close(found[0], a.float() @ b.float(), rtol=0, atol=1e-4)
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


@pytest.mark.parametrize("gates", [3, 4])
def test_the_scans_equal_their_operators(kernel, gates):
    torch.manual_seed(0)
    for rows, steps, width, scale, threads in (
        (1, 1, 1, 1, 1),
        (5, 7, 6, 1e-4, 1),
        (2, 9, 70, 300, 3),
        (33, 4, 32, 1, 2),
    ):
        torch.set_num_threads(threads)
        inputs = scale * torch.randn(rows, steps, gates * width)
        weight = torch.randn(width, gates * width) / width**0.5
        small = min(scale, 1)
        given = inputs, weight, small * torch.randn(gates * width), small * torch.randn(rows, (gates - 2) * width)
        expected = torch.ops.distreplay.scan(*given)
        assert_close(kernel("scan", *given, results=2), expected, rtol=1e-4, atol=1e-5 * small)
        given = torch.randn_like(expected[0]), weight.T.contiguous(), *expected
        assert_close(
            kernel("scan_back", *given, results=2), torch.ops.distreplay.scan_back(*given), rtol=1e-4, atol=1e-5
        )
    inputs[0, 0, 0] = torch.nan
    states, _ = kernel("scan", inputs, weight, weight[0], torch.zeros(rows, (gates - 2) * width), results=2)
    assert states[0, -1].isnan().all() and states[1:].isfinite().all()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"bias": False}])
def test_a_cell_in_a_trace_has_torchs_outputs_and_gradients(kind, options):
    torch.manual_seed(0)
    cell = kind(3, 5, **options)
    x = torch.randn(4, 6, 3, requires_grad=True)

    def results():
        _, state = cell(x)
        out, last = cell(x.flip(0), state)
        loss = out.sin().sum() + torch.cat(tuple(last)).square().sum()
        grads = torch.autograd.grad(loss, [x, *cell.parameters()], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return out, last, grads, torch.autograd.grad(slope.square().sum(), list(cell.parameters()))

    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = results()
    with CellsAsScans():
        assert_close(results(), expected, rtol=1e-4, atol=1e-5)
