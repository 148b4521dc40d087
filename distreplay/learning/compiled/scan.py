"""An LSTM or a GRU as two operators in a trace: one pass over the steps, and one back. scan.cpp compiles them.

Torch's GRU would leave hundreds of operations in a trace, and its LSTM one that is no faster compiled than eager.
The functions here make the traced update itself. With B sequences of T steps, and H units:

- `inputs` (B, T, G·H) is the input's share of each of the cell's G gates, 4 of an LSTM and 3 of a GRU.
- A state (B, S) is the output, and then an LSTM's cell. `states` (B, T+1, S) starts with the first.
- `gates` (B, T, 4·H) are an LSTM's input, forget, candidate and output gates. A GRU's are its reset and keep gates,
  the state's share of the candidate, and the candidate.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _scan(inputs: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return `states` and `gates`. `weight` is (H, G·H)."""
    width = len(weight)
    states = [state]
    gates = []
    for given in inputs.unbind(1):
        recurrent = torch.addmm(bias, state[:, :width], weight)
        if state.shape[1] > width:
            summed = given + recurrent
            admit, forget, _, show = summed.sigmoid().chunk(4, 1)
            candidate = summed[:, 2 * width : 3 * width].tanh()
            cell = forget * state[:, width:] + admit * candidate
            gates.append(torch.cat([admit, forget, candidate, show], 1))
            state = torch.cat([show * cell.tanh(), cell], 1)
        else:
            reset, keep, _ = (given + recurrent).sigmoid().chunk(3, 1)
            recalled = recurrent[:, 2 * width :]
            candidate = (given[:, 2 * width :] + reset * recalled).tanh()
            gates.append(torch.cat([reset, keep, recalled, candidate], 1))
            state = candidate.lerp(state, keep)
        states.append(state)
    return torch.stack(states, 1), torch.stack(gates, 1)


def _scan_back(grads: Tensor, weight: Tensor, states: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of `states`, return that of the gates before their activations. `weight` is (G·H, H).

    The second result (B, 2, S) is what the steps add to the first state's gradient: past the weight, and through it.
    """
    columns, width = weight.shape
    of_gates = torch.empty_like(gates)
    carried = grads.new_zeros(len(grads), 2, grads.shape[2])
    for t in reversed(range(gates.shape[1])):
        of_state = grads[:, t + 1] + carried.sum(1)
        if columns == 4 * width:
            admit, forget, candidate, show = gates[:, t].chunk(4, 1)
            of_output, of_cell = of_state.chunk(2, 1)
            squashed = states[:, t + 1, width:].tanh()
            of_cell = of_cell + of_output * show * (1 - squashed.square())
            parts = [
                of_cell * candidate * admit * (1 - admit),
                of_cell * states[:, t, width:] * forget * (1 - forget),
                of_cell * admit * (1 - candidate.square()),
                of_output * squashed * show * (1 - show),
            ]
            carried[:, 0, width:] = of_cell * forget
        else:
            reset, keep, recalled, candidate = gates[:, t].chunk(4, 1)
            of_candidate = of_state * (1 - keep) * (1 - candidate.square())
            parts = [
                of_candidate * recalled * reset * (1 - reset),
                of_state * (states[:, t] - candidate) * keep * (1 - keep),
                of_candidate * reset,
                of_candidate,
            ]
            carried[:, 0] = of_state * keep
        of_gates[:, t] = torch.cat(parts, 1)
        carried[:, 1, :width] = of_gates[:, t, :columns] @ weight
    return of_gates, carried


def _scan_shapes(inputs: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    rows, steps, _ = inputs.shape
    return inputs.new_empty(rows, steps + 1, state.shape[1]), inputs.new_empty(rows, steps, 4 * len(weight))


def _scan_back_shapes(grads: Tensor, weight: Tensor, states: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    return gates.new_empty(gates.shape), grads.new_empty(len(grads), 2, grads.shape[2])


# `torch.library.custom_op` would import the compiler into the learner, which takes seconds.
_library = torch.library.Library("distreplay", "FRAGMENT")
for _name, _function, _shapes in ("scan", _scan, _scan_shapes), ("scan_back", _scan_back, _scan_back_shapes):
    _schema = torch.library.infer_schema(_function, mutates_args=(), op_name=_name)
    _library.define(_schema, tags=[torch.Tag.needs_contiguous_strides])
    _library.impl(_name, _function, "CPU")
    _library.impl(_name, _shapes, "Meta")


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> Tensor:
        states, gates = torch.ops.distreplay.scan(*given)
        ctx.save_for_backward(states, gates, *given)
        return states

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, ...]:
        states, gates, *given = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a gradient of this gradient, which only autograd knows
            given = [x if x.requires_grad else x.clone().requires_grad_() for x in given]
            return torch.autograd.grad(_scan(*given)[0], given, grads, create_graph=True)
        weight = given[1]
        width, columns = weight.shape
        of_gates, carried = torch.ops.distreplay.scan_back(grads, weight.T, states, gates)
        of_inputs = of_gates
        if columns < 4 * width:
            of_inputs = torch.cat([of_gates[..., : 2 * width], of_gates[..., columns:]], 2)
        of_recurrent = of_gates.flatten(0, 1)[:, :columns]
        of_weight = (of_recurrent.T @ states[:, :-1, :width].flatten(0, 1)).T
        return of_inputs, of_weight, of_recurrent.sum(0), grads[:, 0] + carried.sum(1)


class CellsAsScans(TorchFunctionMode):
    """While it is active, an `nn.LSTM` or `nn.GRU` of one layer and one direction, with biases, runs as a scan."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (torch.lstm, torch.gru) or kwargs or not _is_plain(*args):
            return function(*args, **(kwargs or {}))
        x, start, (input_weight, weight, input_bias, bias), *_, batch_first = args
        width = weight.shape[1]
        x = x if batch_first else x.transpose(0, 1)
        inputs = torch.addmm(input_bias, x.flatten(0, 1), input_weight.T).view(*x.shape[:2], -1)
        state = torch.cat(start, 2) if function is torch.lstm else start
        states = _Scan.apply(inputs, weight.T, bias, state[0])
        out = states[:, 1:, :width]
        last = (part.clone() for part in states[None, :, -1].split(width, 2))
        return (out if batch_first else out.transpose(0, 1)).contiguous(), *last


def _is_plain(x: Tensor, start: Any, weights: list[Tensor], has_biases: bool, *_: Any) -> bool:
    if x.ndim != 3 or len(weights) != 4 or not has_biases:
        return False
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
