"""A GPU for tests on a machine that has none.

    with fake_cuda() as gpu:
        x = torch.ones(3, device="cuda")
        with gpu.no_waits():
            y = x * 2

Inside, torch finds one GPU. Its tensors hold real values, which the CPU computes, so results can be compared with a
CPU's. What CUDA refuses raises `DeviceFault`: a mix of devices, NumPy on the device, a wait within a capture.
`gpu.waits` lists the lines at which the host waited for the device, and `gpu.races` those whose sums depend on the
order of threads. A copy to the host that does not block gives garbage until the host has waited for it.

It shows nothing of speed, of memory, of the order between streams, or of CUDA's own kernels.
"""

import sys
import threading
import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from tests.support.fake_cuda_rules import has_race, host_tensors, reads_values, written
from tests.support.fake_cuda_runtime import Capture, DeviceFault, runtime_patches, spoil

CUDA = torch.device("cuda", 0)
META = torch.device("meta")  # what torch's C++ takes the device for, since a build for CPUs knows no other
CPU = torch.device("cpu")
aten = torch.ops.aten
_NOT_CALLERS = str(Path(torch.__file__).parent), __file__.removesuffix(".py")


class FakeCudaTensor(Tensor):
    """`contents` is the tensor on the CPU that stands for the device's memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = CUDA
    is_cuda = True
    is_meta = False

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, device=META, **layout)
        tensor.contents = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return FakeGpu.current.run(op, args, kwargs or {})

    def __repr__(self):
        return f"FakeCudaTensor({self.contents})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol):
        raise DeviceFault("A tensor on the GPU was pickled.")

    def numpy(self, *, force=False):
        if not force:
            raise DeviceFault("NumPy cannot read a tensor on the GPU.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def untyped_storage(self):
        return self.contents.untyped_storage()

    def data_ptr(self):
        return self.contents.data_ptr()

    def get_device(self):
        return CUDA.index


class FakeGpu:
    """Runs each operation that involves the device, and keeps the books."""

    current = None

    def __init__(self):
        self.waits = []
        self.races = []
        self.replays = 0
        self.generator = torch.Generator()
        self.capture: Capture | None = None
        self.pools = defaultdict(list)  # the captures that share each
        self.allocator_is_stuck = False  # as torch 2.11 leaves it after a capture that breaks
        self.sync_debug_mode = 0
        self.queued = 0  # copies that did not block, so far
        self._copies = []  # of those, the ones that the host has not waited for: a number, and what ends the copy
        self._lock = threading.RLock()
        self._strict = set()  # threads that may not wait

    @contextmanager
    def no_waits(self):
        """Raise DeviceFault where this thread waits for all of the device's work. It may wait for an event."""
        self._strict.add(threading.get_ident())
        try:
            yield
        finally:
            self._strict.discard(threading.get_ident())

    def wait(self, what):
        if self.is_capturing():
            self.capture.is_broken = True
            raise DeviceFault(f"{what} is not permitted when stream is capturing")
        file, line = _caller()
        if threading.get_ident() in self._strict:
            raise DeviceFault(f"{what} waits for the GPU at {file}:{line}")
        self.waits.append(f"{file}:{line}")
        if self.sync_debug_mode:
            warnings.warn_explicit("called a synchronizing CUDA operation", UserWarning, file, line)
        self.finish_copies(self.queued)

    def finish_copies(self, last):
        with self._lock, torch._C._DisableTorchDispatch(), torch.no_grad():
            while self._copies and self._copies[0][0] <= last:
                self._copies.pop(0)[1]()

    def is_capturing(self):
        return self.capture is not None and self.capture.thread == threading.get_ident()

    def run(self, op, args, kwargs):
        given = _tensors((args, tuple(kwargs.values())))
        target = kwargs.get("device")
        if target != META and not any(isinstance(x, FakeCudaTensor) for x in given):
            return op(*args, **kwargs)
        if op is aten._to_copy.default and target not in (None, META if args[0].is_cuda else CPU):
            return self._move(args[0], kwargs)
        if op is aten.copy_.default and args[0].is_cuda != args[1].is_cuda and (args[1].is_cuda or args[1].ndim):
            return self._copy(*args, **kwargs)
        if op is aten.is_pinned.default:
            return False
        self._check(op, args, kwargs)
        plain_args = _each(_unwrap, args)
        plain_kwargs = {name: _each(_unwrap, value) for name, value in kwargs.items()}
        if target is not None:
            plain_kwargs["device"] = CPU
        if has_race(op, plain_args):
            self.races.append("{} at {}:{}".format(op, *_caller()))
        if self.is_capturing():
            self.capture.keep(written(op, plain_args, plain_kwargs))
        result = self.compute(op, plain_args, plain_kwargs)
        if self.is_capturing():
            frozen = _each(_freeze, args), {name: _each(_freeze, value) for name, value in kwargs.items()}
            self.capture.record(op, frozen[0], frozen[1] | ({"device": CPU} if target else {}), _tensors([result]))
        if torch.Tag.inplace_view in op.tags:
            _follow_layout(args[0])
        same = {id(x.contents): x for x in given if isinstance(x, FakeCudaTensor)} if op._schema.is_mutable else {}
        return _each(lambda x: same[id(x)] if id(x) in same else FakeCudaTensor(x), result)

    def compute(self, op, args, kwargs):
        """Run an operation on the CPU, with the device's random generator."""
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        if self.generator_is_stuck():
            raise DeviceFault("Offset increment outside graph capture encountered unexpectedly.")
        with self._lock:
            host = torch.get_rng_state()
            torch.set_rng_state(self.generator.get_state())
            try:
                return op(*args, **kwargs)
            finally:
                self.generator.set_state(torch.get_rng_state())
                torch.set_rng_state(host)

    def generator_is_stuck(self):
        return torch.cuda.default_generators[0].is_stuck

    def _check(self, op, args, kwargs):
        refused, copied = host_tensors(op, args, kwargs)
        if refused:
            raise DeviceFault(f"{op} mixes tensors on the CPU and on the GPU at {':'.join(map(str, _caller()))}")
        if copied or reads_values(op, args, kwargs):
            self.wait(str(op))

    def _move(self, x, kwargs):
        options = {name: kwargs[name] for name in ("dtype", "memory_format") if kwargs.get(name) is not None}
        blank = torch.empty_like(_unwrap(x), **options)
        return self._copy(blank if x.is_cuda else FakeCudaTensor(blank), x, kwargs.get("non_blocking", False))

    def _copy(self, target, source, non_blocking=False):
        """Copy between the host and the device."""
        into, values = _unwrap(target), _unwrap(source)
        if not non_blocking or self.is_capturing():
            self.wait("A copy between the host and the device")
            into.copy_(values)
            return target
        now = values.clone()
        if source.is_cuda:
            spoil(into)
            self._queue(lambda: into.copy_(now))
            return target
        into.copy_(now)
        if source.is_pinned():  # CUDA takes a copy of any other memory before it returns
            self._queue(lambda: _require_unchanged(values, now))
        return target

    def _queue(self, finish):
        with self._lock:
            self.queued += 1
            self._copies.append((self.queued, finish))


class _Operations(TorchDispatchMode):
    """Sees the operations that make a tensor on the device out of none."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or it would import the compiler

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return FakeGpu.current.run(op, args, kwargs or {})


class _Calls(TorchFunctionMode):
    """Translates what Python asks of `cuda` before torch's C++ sees it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is Tensor.cuda:
            return args[0].to(META, non_blocking=kwargs.get("non_blocking", False))
        if function is Tensor.to:
            args = tuple(META if _is_cuda(arg) else arg for arg in args)
        if function is Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            function, args = torch.tensor, args[1:]
        if function in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_cuda:
            args = _with_index_tensors(*args)
        if function in (F.conv2d, F.linear) and torch.is_autocast_enabled("cuda"):
            args = _each(lambda x: x.to(torch.get_autocast_dtype("cuda")) if x.is_cuda else x, args)
        if kwargs.pop("pin_memory", False):
            return _pinned(function(*args, **kwargs))
        if _is_cuda(kwargs.get("device")) and function is not torch._C._nn._parse_to:
            kwargs["device"] = META
            if function in (torch.tensor, torch.as_tensor, torch.asarray) and not isinstance(args[0], Tensor):
                needs_grad = kwargs.pop("requires_grad", False)
                return function(*args, **kwargs | {"device": CPU}).to(META).requires_grad_(needs_grad)
        return function(*args, **kwargs)


@contextmanager
def fake_cuda():
    """Give torch one fake GPU, in this thread and those that it starts. Yields its `FakeGpu`."""
    gpu = FakeGpu.current = FakeGpu()
    start_thread = threading.Thread._bootstrap_inner

    def start_with_gpu(thread):
        with _modes():
            start_thread(thread)

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for owner, name, value in runtime_patches(gpu):
            patch.setattr(owner, name, value)
        patch.setattr(threading.Thread, "_bootstrap_inner", start_with_gpu)
        patch.setattr(Tensor, "pin_memory", lambda x: x if x.is_pinned() else _pinned(x.clone()))
        patch.setattr(Tensor, "is_pinned", lambda x: getattr(x.untyped_storage(), "is_fake_pinned", False))
        patch.setattr(FakeCudaTensor, "record_stream", lambda x, stream: None)
        patch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # a parameter stays itself
        stack.enter_context(_modes())
        yield gpu


@contextmanager
def _modes():
    _push_mode(_Operations())  # `with` would make the agents take the update for one that is being traced
    try:
        with _Calls():
            yield
    finally:
        _pop_mode()


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _with_index_tensors(x, index, *value):
    """Indices and numbers as tensors on the CPU, which is how torch hands them to CUDA."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(torch.as_tensor(part) if isinstance(part, list | np.ndarray) else part for part in parts)
    return x, parts, *(each if isinstance(each, Tensor) else torch.tensor(each, dtype=x.dtype) for each in value)


def _pinned(x):
    x.untyped_storage().is_fake_pinned = True
    return x


def _require_unchanged(source, sent):
    if not torch.equal(source.nan_to_num(), sent.nan_to_num()):
        raise DeviceFault("Pinned memory was written while its copy to the GPU could still be running.")


def _follow_layout(x):
    """Give the wrapper the shape that an operation such as `squeeze_` gave its values."""
    values = x.contents
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        room = torch.empty(values.untyped_storage().nbytes(), dtype=torch.uint8, device=META).untyped_storage()
        aten.set_.source_Storage_storage_offset(x, room, values.storage_offset(), values.shape, values.stride())


def _unwrap(x):
    return x.contents if isinstance(x, FakeCudaTensor) else x


def _freeze(x):
    """What a graph keeps of an argument: the address of one on the device, and the value of one on the host."""
    return x.contents.detach() if isinstance(x, FakeCudaTensor) else x.clone()


def _each(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        parts = [_each(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value


def _tensors(values):
    found = []
    _each(found.append, values)
    return found


def _caller():
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(_NOT_CALLERS) or frame.f_code.co_name == "__torch_dispatch__":
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
