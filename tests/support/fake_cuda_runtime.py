"""The parts of `torch.cuda` for the fake GPU: its generator, streams, events and graphs."""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

MEMORY = 16 * 2**30


class DeviceFault(RuntimeError):
    """What would fail on a GPU, or stall it."""


def spoil(x):
    """Fill memory whose content is undefined."""
    x.fill_(torch.nan if x.is_floating_point() else 113)


class Capture:
    """The operations of a graph, with the memory that they use. They run once, and `undo` takes that back."""

    def __init__(self):
        self.thread = threading.get_ident()
        self.is_broken = False
        self.operations = []
        self.made = {}  # the tensors in the graph's pool, by their storage
        self._before = []

    def keep(self, tensors):
        self._before += [(x, x.clone()) for x in tensors if x.untyped_storage() not in self.made]

    def record(self, op, args, kwargs, results):
        if op.is_view or op is torch.ops.aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
            return
        results = [] if op._schema.is_mutable else [x.detach() for x in results]
        self.made |= {x.untyped_storage(): x for x in results}
        self.operations.append((op, args, kwargs, results))

    def undo(self):
        for x, value in reversed(self._before):
            x.copy_(value)
        self._before.clear()
        self.spoil()

    def spoil(self):
        for x in self.made.values():
            spoil(x)


class Generator:
    """As in torch 2.11, a capture that breaks leaves it stuck, until it is given a state that took no part."""

    def __init__(self, numbers):
        self.is_stuck = False
        self.get_state = numbers.get_state
        self.set_state = numbers.set_state
        self.manual_seed = numbers.manual_seed
        self.initial_seed = numbers.initial_seed

    def clone_state(self):
        return self.get_state(), self.is_stuck

    def graphsafe_set_state(self, clone):
        state, self.is_stuck = clone
        self.set_state(state)


@contextmanager
def _on_the_cpu():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def runtime_patches(gpu):
    """Return an owner, a name and a value for each part of torch that is replaced."""
    generator = Generator(gpu.generator)

    class Event:
        def __init__(self, *_, **__):
            self._after = 0

        def record(self, stream=None):
            self._after = gpu.queued

        def synchronize(self):
            gpu.finish_copies(self._after)

        def query(self):
            self.synchronize()
            return True

        def wait(self, stream=None):
            pass

    class Stream:
        def __init__(self, *_, **__):
            pass

        def record_event(self, event=None):
            event = event or Event()
            event.record()
            return event

        def synchronize(self):
            gpu.wait("Stream.synchronize")

        def wait_stream(self, other):
            pass

        def wait_event(self, event):
            pass

    class Graph:
        """A replay spoils what the other graphs of its pool have made, as it may reuse their memory."""

        def replay(self):
            gpu.replays += 1
            with _on_the_cpu():
                for other in self.pool:
                    if other is not self.capture:
                        other.spoil()
                for op, args, kwargs, places in self.capture.operations:
                    result = gpu.compute(op, args, kwargs)
                    results = result if isinstance(result, list | tuple) else [result]
                    for place, value in zip(places, (x for x in results if x is not None), strict=False):
                        place.copy_(value)

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        gpu.wait("A capture")
        random = generator.get_state()
        graph.capture = gpu.capture = Capture()
        graph.pool = gpu.pools[pool or graph]
        graph.pool.append(graph.capture)
        try:
            yield
        finally:
            gpu.capture = None
            generator.set_state(random)
            generator.is_stuck = gpu.allocator_is_stuck = graph.capture.is_broken
            with _on_the_cpu():
                graph.capture.undo()

    def end_allocating(device, pool):
        if not gpu.allocator_is_stuck:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        gpu.allocator_is_stuck = False

    def set_sync_debug_mode(mode):
        gpu.sync_debug_mode = {"default": 0, "warn": 1}.get(mode, mode)

    def synchronize(device=None):
        mode, gpu.sync_debug_mode = gpu.sync_debug_mode, 0  # torch does not warn of this one
        try:
            gpu.wait("synchronize")
        finally:
            gpu.sync_debug_mode = mode

    stream = Stream()
    properties = SimpleNamespace(name="fake", total_memory=MEMORY, major=9, minor=0)
    parts = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": gpu.is_capturing,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": nullcontext,
        "get_device_name": lambda device=None: properties.name,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "empty_cache": lambda: None,
        "synchronize": synchronize,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "Event": Event,
        "Stream": Stream,
        "stream": nullcontext,
        "current_stream": lambda device=None: stream,
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
    }
    return [
        *((torch.cuda, name, value) for name, value in parts.items()),
        (torch.cuda.memory, "_cuda_endAllocateToPool", end_allocating),
        (torch.backends.cudnn, "is_acceptable", lambda x: False),
    ]
