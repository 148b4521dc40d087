"""Recording the tensor operations of one update, from the batch to the last step of the optimisers.

A trace is plain JSON data. It is all that the compiler needs, so that process loads neither the agent nor a user's
code, and it is the key of the cache, so a change to any code or setting that matters gives another entry. Floats and
small tensors from Python are inputs of the program, and so are no part of that key.
"""

import json
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from distreplay.agents.base import Agent, Update
from distreplay.agents.optimizers import Adam
from distreplay.agents.tensors import tensors_in
from distreplay.learning.compiled.scalars import LIFTED, scalar_type
from distreplay.learning.compiled.scan import CellsAsScans
from distreplay.learning.python_state import PythonState
from distreplay.learning.snapshot import Snapshot
from distreplay.learning.update_inputs import Batches, eager_update

MAX_CONSTANT = 4096  # values in a tensor that the update makes from Python or NumPy data
MAX_PERIOD = 50_000  # counts of updates that are searched for phases. One beyond them gets a library of its own

aten = torch.ops.aten
# Random operations that read only the shape of their tensor.
_FILLS = {
    aten.randn_like,
    aten.rand_like,
    aten.randint_like,
    aten.normal_,
    aten.uniform_,
    aten.bernoulli_,
    aten.random_,
}


@dataclass
class Trace:
    """The compiled function takes the batches' tensors, `state`, `constants`, and one result of each of `draws`."""

    program: str  # JSON
    state: list[Tensor]  # the weights, moments and buffers, which it reads and changes in place
    constants: list[Tensor]  # the floats that the update gave to operations, and the tensors that it made from data
    draws: list[Callable[[], Tensor]]  # random numbers come from torch's generator, just as in the eager update
    result: Update  # of the traced update, which shows how to read the function's outputs
    obstacle: str | None  # why the program would not do what the update does
    start: Snapshot  # from before the traced update

    def same_as(self, other: "Trace") -> bool:
        return self._identity() == other._identity()

    def run(self, function: Callable[[list[Tensor]], Sequence[Tensor]], batch: list[Tensor]) -> Update:
        """Make an update with the program's compiled function."""
        td_error, *rest = function([*batch, *self.state, *self.constants, *[draw() for draw in self.draws]])
        metrics = dict(zip(self.result.metrics, rest, strict=False))
        priorities = dict(zip(self.result.priorities, rest[len(metrics) :], strict=True))
        return Update(td_error, metrics, priorities)

    def take_start(self) -> Snapshot:
        """Hand `start` over, so that a trace which is kept holds no copy of the weights."""
        start = self.start
        self.start = Snapshot()
        return start

    def _identity(self) -> tuple[str, list[int], str]:
        return self.program, list(map(id, self.state)), repr([x.tolist() for x in self.constants])


def trace_update(agent: Agent, batches: Batches) -> Trace:
    """Make a real update, and return its trace."""
    with _Recorder(tensors_in(batches), agent) as recorder, CellsAsScans():
        result = eager_update(agent, batches)
    return recorder.finish(result)


def other_programs(agent: Agent, batches: Batches) -> list[str]:
    """Return the programs of all of the agent's phases but the next, and leave the agent as it was."""
    now = int(agent.updates)
    seen = {agent.phase()}
    programs = []
    for optimizer in agent.optimizers.values():
        if isinstance(optimizer, Adam):
            optimizer.tensors()  # makes its moments, which a trace could not take back
    try:
        for count in range(min(agent.period(), MAX_PERIOD)):
            agent.updates.fill_(count)
            if agent.phase() in seen:
                continue
            seen.add(agent.phase())
            trace = trace_update(agent, batches)
            trace.start.restore()
            if not trace.obstacle:
                programs.append(trace.program)
    finally:
        agent.updates.fill_(now)
        agent.metrics.clear()
    return programs


def layout_of(x: Tensor) -> tuple[Sequence[int], Sequence[int], torch.dtype]:
    return x.shape, x.stride(), x.dtype


class _Recorder(TorchDispatchMode):
    """Sees each ATen operation, those of autograd too. Tensors are numbered in the order of their first use."""

    def __init__(self, batch: list[Tensor], agent: Agent) -> None:
        super().__init__()
        self._counter = agent.updates
        self._python = PythonState(agent)
        self._tensors: list[Tensor] = []  # kept alive, so that no id or address is used twice
        self._numbers: dict[int, int] = {}
        self._descriptions: list[dict[str, Any]] = []
        self._storages: dict[int, int] = {}  # the number of the first tensor in each
        self._obstacle: str | None = None
        self._inputs = [self._number(x) for x in batch]
        self._constants: dict[int, Tensor] = {}
        self._start = Snapshot()  # of the state
        self._noise: dict[int, Callable[[], Tensor]] = {}
        self._operations: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import the compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default and args[0] is self._counter:
            if reason := self._python.after_reading_the_count():
                self._refuse(reason)
            return op(*args, **kwargs)  # `Agent.phase` covers what depends on the count of updates
        if op.namespace not in ("aten", "distreplay"):
            self._refuse(f"it calls {op}")
        elif torch.Tag.data_dependent_output in op.tags or _has_dynamic_shape(op, args):
            self._refuse("it reads the values of a tensor")
        if torch.Tag.nondeterministic_seeded in op.tags:
            return self._random(op, args, kwargs)
        call = self._call(str(op).removeprefix("aten."), args, kwargs)
        result = op(*args, **kwargs)
        self._record(call, result)
        return result

    def finish(self, result: Update) -> Trace:
        outputs = [self._encode(x)["tensor"] for x in tensors_in((result.td_error, result.metrics, result.priorities))]
        program = {
            "tensors": self._descriptions,
            "inputs": [*self._inputs, *self._constants, *self._noise],
            "operations": self._operations,
            "outputs": outputs,
        }
        constants = list(self._constants.values())
        draws = list(self._noise.values())
        obstacle = self._obstacle or self._python.after_the_update()
        return Trace(json.dumps(program), self._start.tensors, constants, draws, result, obstacle, self._start)

    def _call(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """Encode a call before it is made. Its floats become constants, where the operation allows that."""
        constants = len(self._constants)
        if dtype := scalar_type(name, args, kwargs):
            args = [self._lifted(value, dtype) for value in args]
            kwargs = {key: self._lifted(value, dtype, key) for key, value in kwargs.items()}
        name = name if len(self._constants) == constants else LIFTED + name
        return [name, self._encode(args), {key: self._encode(value) for key, value in kwargs.items()}]

    def _lifted(self, value: Any, dtype: torch.dtype, name: str = "") -> Any:
        if not isinstance(value, float) or (name == "weight_decay" and not value):
            return value
        return self._given(torch.scalar_tensor(value, dtype=torch.float64).to(dtype))

    def _given(self, constant: Tensor) -> Tensor:
        self._constants[self._number(constant)] = constant
        return constant

    def _record(self, call: list[Any], result: Any) -> None:
        """A tensor that is changed in place keeps its number."""
        numbers = []
        for x in result if isinstance(result, list | tuple) else [result]:
            if isinstance(x, Tensor) and id(x) not in self._numbers:
                self._number(x)
            numbers.append(self._numbers.get(id(x)))
        self._operations.append([*call, numbers])

    def _constant(self, x: Tensor) -> Tensor:
        if x.numel() > MAX_CONSTANT:
            self._refuse("it makes a large tensor outside torch")
        else:
            self._record(self._call("clone.default", (self._given(x.clone()),), {}), x)
        return x

    def _random(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Make the draw an input of the program."""
        like = args[0] if op.overloadpacket in _FILLS else None
        rest = args if like is None else args[1:]
        result = op(*args, **kwargs)
        if tensors_in((rest, kwargs)):
            self._refuse(f"it draws from a distribution whose parameters are tensors, with {op}")
            return result
        blank = [] if like is None else [torch.empty_like(like)]
        noise = blank[0] if result is like else result
        self._noise[self._number(noise)] = lambda: op(*blank, *rest, **kwargs)
        if result is like:
            self._record(self._call("copy_.default", (like, noise), {}), like)
        return result

    def _number(self, x: Tensor) -> int:
        number = base = self._numbers[id(x)] = len(self._tensors)
        self._tensors.append(x)
        layout = None
        if x.layout is not torch.strided:
            self._refuse("it uses a sparse tensor")
        else:
            layout = self._encode(layout_of(x))
            base = self._storages.setdefault(x.untyped_storage().data_ptr(), number) if x.numel() else number
        self._descriptions.append({"layout": layout, "base": base})
        return number

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._numbers:
                if value.numel() and value.untyped_storage().data_ptr() in self._storages:
                    self._refuse("it reaches the same memory through two tensors, as `.data` does")
                self._inputs.append(self._number(value))
                self._start.add(value)
            return {"tensor": self._numbers[id(value)]}
        if isinstance(value, list | tuple):
            return [self._encode(part) for part in value]
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if not isinstance(value, int | float | str | None):
            self._refuse(f"it gives a {type(value).__name__} to an operation")
            return None
        return value

    def _refuse(self, why: str) -> None:
        """Note the first obstacle, with the line of the agent that met it. The update itself goes on."""
        if self._obstacle is None:
            ours = str(Path(torch.__file__).parent), str(Path(__file__).parent)
            line = next(line for line in traceback.extract_stack()[::-1] if not line.filename.startswith(ours))
            self._obstacle = f"{why} at {line.filename}:{line.lineno}"


def _has_dynamic_shape(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:  # only with a mask
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags
