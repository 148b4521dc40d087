"""The compiled update's own matrix product: the operator for product.cpp, and folding later steps into it."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from distreplay.learning.hardware import has_own_product_in_bfloat16

# BLAS is faster on longer sums than this, where the use of the caches matters, unless both matrices are small.
MAX_DEPTH = 512
SMALL = 2**19  # values
HALVES = has_own_product_in_bfloat16()

aten = torch.ops.aten
_DTYPES = torch.float32, torch.bfloat16
_CONVERT = torch.ops.prims.convert_element_type.default


@torch.library.custom_op("distreplay::product", mutates_args=())
def product(a: Tensor, b: Tensor, bias: Tensor | None, gate: Tensor | None, relu: bool, to_half: bool) -> Tensor:
    """Return `a @ b + bias`, summed in float32. It is 0 where `gate` is not positive, and with `relu` never below 0."""
    out = a.float() @ b.float()
    out = out if bias is None else out + bias
    out = out.relu() if relu else out
    out = out if gate is None else out.masked_fill(gate <= 0, 0)
    return out.bfloat16() if to_half else out


@product.register_fake
def _shape(a: Tensor, b: Tensor, bias: Tensor | None, gate: Tensor | None, relu: bool, to_half: bool) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1], dtype=torch.bfloat16 if to_half else torch.float32)


def suits(a: Tensor, b: Tensor) -> bool:
    sizes = a.shape[-2:].numel(), b.shape[-2:].numel()
    is_known = a.dtype == torch.float32 or (a.dtype == torch.bfloat16 and HALVES)
    return is_known and a.numel() * b.numel() > 0 and (a.shape[-1] <= MAX_DEPTH or max(sizes) <= SMALL)


def fold_into_products(graph: Graph) -> None:
    """Have each product apply the ReLU, the ReLU's gradient or the rounding that follows it, and save their passes."""
    for node in graph.find_nodes(op="call_function", target=aten.alias.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    for fold in _fold_relu, _fold_rounding, _fold_gate:
        for node in graph.find_nodes(op="call_function", target=torch.ops.distreplay.product.default):
            fold(node)


def _fold_relu(node: Node) -> None:
    user = _only_user(node)
    if user and user.target is aten.relu.default:
        _take_over(node, user, relu=True)


def _fold_rounding(node: Node) -> None:
    """A ReLU's gradient reads only the signs, which the rounded values have too."""
    users = [user for user in node.users if not _is_closed_gate(user)]
    if users and all(user.target is _CONVERT and user.args[1] == torch.bfloat16 for user in users):
        for user in users:
            _take_over(node, user)


def _fold_gate(node: Node) -> None:
    """The gradient of a ReLU is `where(its_output <= 0, 0, gradient)`, maybe after a change of precision."""
    user = _only_user(node)
    widened = user if user and user.target is _CONVERT and user.args[1] == torch.float32 else None
    user = _only_user(widened or node)
    if not user or user.target is not aten.where.self or len(user.all_input_nodes) != 3:
        return
    closed, zero, _ = user.all_input_nodes
    if (
        not _is_closed_gate(closed)
        or zero.target not in (aten.scalar_tensor.default, aten.full.default)
        or zero.args[-1]
    ):
        return
    gate = closed.all_input_nodes[0]
    if gate.meta["val"].shape != node.meta["val"].shape or gate.meta["val"].dtype not in _DTYPES:
        return
    user.prepend(node)  # the gate may have been computed after it
    if widened:
        _take_over(node, widened)
    _take_over(node, user, gate=gate)
    if not closed.users:
        node.graph.erase_node(closed)


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_closed_gate(node: Node) -> bool:
    return node.target is aten.le.Scalar and not node.args[1]


def _take_over(node: Node, user: Node, gate: Node | None = None, relu: bool = False) -> None:
    """Have a product give the result of `user`, and remove that."""
    a, b, bias, old_gate, old_relu, _ = node.args
    dtype = user.meta["val"].dtype
    node.args = a, b, bias, gate or old_gate, relu or old_relu, dtype == torch.bfloat16
    node.meta["val"] = node.meta["val"].to(dtype)
    node.meta.pop("eager_input_vals", None)
    user.replace_all_uses_with(node)
    node.graph.erase_node(user)
