"""Summing a tree node's 16 children and choosing one, in vector instructions that Numba would not find by itself."""

from typing import Any

from llvmlite import ir
from numba import types

from distreplay.replay.storage.intrinsics import intrinsic

FAN = 16
_INT = ir.IntType(32)
_WEIGHTS = ir.VectorType(ir.DoubleType(), FAN)
_LANES = ir.VectorType(_INT, FAN)
_MASK = ir.IntType(FAN)
_ZEROS = ir.Constant(_WEIGHTS, [0.0] * FAN)


@intrinsic
def choose_child(_typing: Any, address: Any, target: Any) -> Any:
    """Return which of the 16 weights at `address` the `target` falls in, and the sum of the weights before that one.

    That is the last weight above zero whose sum before it is at most `target`, or else the first above zero. So
    rounding never carries it into an empty one.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        weights = builder.load(builder.inttoptr(args[0], _WEIGHTS.as_pointer()), align=8)
        targets = builder.insert_element(_ZEROS, args[1], _INT(0))
        targets = builder.shuffle_vector(targets, _ZEROS, ir.Constant(_LANES, [0] * FAN))
        # With constant zeros, LLVM shifts by an instruction that on AMD's processors waits for the draw before.
        zeros = builder.fsub(targets, targets)
        before = _shifted(builder, weights, zeros, 1)
        for lanes in (1, 2, 4, 8):
            before = builder.fadd(before, _shifted(builder, before, zeros, lanes))

        # Each of these has a bit for each child.
        filled = builder.bitcast(builder.fcmp_ordered(">", weights, _ZEROS), _MASK)
        reached = builder.bitcast(builder.fcmp_ordered("<=", before, targets), _MASK)
        first_filled = builder.and_(filled, builder.neg(filled))
        candidates = builder.or_(builder.and_(filled, reached), first_filled)
        candidates = builder.or_(candidates, _MASK(1))  # so that even an empty node gives a child of its own

        child = builder.sub(_MASK(FAN - 1), builder.ctlz(candidates, ir.IntType(1)(1)))
        child = builder.zext(child, ir.IntType(64))
        return context.make_tuple(builder, signature.return_type, (child, builder.extract_element(before, child)))

    return types.Tuple((types.int64, types.float64))(types.intp, types.float64), emit


@intrinsic
def sum_children(_typing: Any, address: Any) -> Any:
    """Return the sum of the 16 weights at `address`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        sums = builder.load(builder.inttoptr(args[0], _WEIGHTS.as_pointer()), align=8)
        for half in (8, 4, 2, 1):
            lanes = ir.VectorType(_INT, half)
            low = builder.shuffle_vector(sums, sums, ir.Constant(lanes, list(range(half))))
            high = builder.shuffle_vector(sums, sums, ir.Constant(lanes, list(range(half, 2 * half))))
            sums = builder.fadd(low, high)
        return builder.extract_element(sums, _INT(0))

    return types.float64(types.intp), emit


def _shifted(builder: Any, vector: Any, zeros: Any, lanes: int) -> Any:
    """Move a vector's values up by some lanes, with zeros coming in."""
    return builder.shuffle_vector(zeros, vector, ir.Constant(_LANES, list(range(FAN - lanes, 2 * FAN - lanes))))
