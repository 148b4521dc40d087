"""What CUDA does with an ATen operation: which mixes of devices it takes, when it waits, and when its threads race."""

import torch
from torch import Tensor

aten = torch.ops.aten

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These take a tensor on the CPU with no axes as a number, as the pointwise operations do.
_TAKE_NUMBERS = {aten.copy_, aten.fill_, aten.fill, aten.masked_fill_, aten.masked_fill, aten.index_fill_}
_TAKE_NUMBERS |= {aten.floor_divide, aten._foreach_mul, aten._foreach_mul_, aten._foreach_add_, aten._foreach_div_}
# These add with atomic operations, whatever their inputs.
_RACING = {
    aten.adaptive_max_pool2d_backward,
    aten._adaptive_avg_pool2d_backward,
    aten.upsample_bilinear2d_backward,
    aten.upsample_bicubic2d_backward,
    aten.grid_sampler_2d_backward,
    aten.reflection_pad2d_backward,
    aten.replication_pad2d_backward,
    aten.max_pool3d_with_indices_backward,
    aten.avg_pool3d_backward,
    aten.cumsum,
    aten.cumsum_,
    aten.histc,
    aten.put_,
    aten.scatter_reduce,
    aten.scatter_reduce_,
}


def host_tensors(op, args, kwargs):
    """Whether CUDA refuses a tensor on the CPU among the arguments, and whether it first copies one over."""
    packet = op.overloadpacket
    on_host = [x for x in _flat((*args, *kwargs.values())) if not x.is_cuda]
    if not on_host:
        return False, False
    if any(not x.is_cuda for x in written(op, args, kwargs)):
        return True, False
    if packet in _INDEXING:
        values = args[2:3]
        return not args[0].is_cuda or any(x.ndim and not x.is_cuda for x in values), True
    is_pointwise = torch.Tag.pointwise in op.tags or torch.Tag.pointwise in _out_of_place_tags(op)
    return not (is_pointwise or packet in _TAKE_NUMBERS) or any(x.ndim for x in on_host), False


def reads_values(op, args, kwargs):
    """Whether the host needs values from the device: as a result, for a result's shape, or to check them."""
    if op.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if op.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    if op in (aten.normal.Tensor_Tensor, aten.normal.float_Tensor, aten._linalg_check_errors.default):
        return True
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def has_race(op, args):
    """Whether the result depends on the order of CUDA's threads. A sum of two floats, or of integers, does not."""
    packet = op.overloadpacket
    if packet in (aten.scatter_add, aten.scatter_add_, aten.index_add, aten.index_add_):
        start, axis, index, terms = args[:4]
        add = torch.scatter_add if packet in (aten.scatter_add, aten.scatter_add_) else torch.index_add
        return start.is_floating_point() and bool(
            (add((start != 0).long(), axis, index, (terms != 0).long()) > 2).any()
        )
    return packet in _RACING and args[0].is_floating_point()


def written(op, args, kwargs):
    """The tensors that the operation changes in place."""
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    names = [argument.name for argument in op._schema.arguments if argument.is_write]
    if op is aten.native_batch_norm.default:  # its schema does not say so
        names = ["running_mean", "running_var"]
    return _flat(named.get(name) for name in names)


def _out_of_place_tags(op):
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    return getattr(getattr(packet, op._overloadname, None), "tags", ())


def _flat(values):
    parts = (part for value in values for part in (value if isinstance(value, list | tuple) else [value]))
    return [part for part in parts if isinstance(part, Tensor)]
