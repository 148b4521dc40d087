"""Machine instructions that Numba does not expose, for use inside kernels."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which its own type does not say
_BYTES = ir.IntType(8).as_pointer()
_INT = ir.IntType(32)
_LINE = ir.VectorType(ir.IntType(64), 8).as_pointer()


@intrinsic
def copy_bytes(_typing: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes between two addresses."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, builder.inttoptr(args[0], _BYTES), builder.inttoptr(args[1], _BYTES), args[2], 1)

    return types.void(types.intp, types.intp, types.intp), emit


@intrinsic
def stream_line(_typing: Any, target: Any, source: Any) -> Any:
    """Copy 64 bytes to an address that is a multiple of 64, as a non-temporal store, which bypasses the cache."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        line = builder.load(builder.inttoptr(args[1], _LINE), align=1)
        store = builder.store(line, builder.inttoptr(args[0], _LINE), align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(types.intp, types.intp), emit


@intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTES), _INT(0), _INT(3), _INT(1)])

    return types.void(types.intp), emit
