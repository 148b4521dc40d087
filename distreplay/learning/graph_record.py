"""Watching an eager update on a GPU for all that a CUDA graph of it would freeze.

A graph keeps the kernels of one update, the addresses of their tensors, and the values of whatever else they were
given. It repeats nothing that ran on the CPU.
"""

import traceback
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distreplay.agents.base import Agent
from distreplay.learning.python_state import PythonState

aten = torch.ops.aten


class GraphRecord(TorchDispatchMode):
    """Sees each ATen operation inside `with`, those of autograd too."""

    def __init__(self, batch: list[Tensor], agent: Agent) -> None:
        super().__init__()
        self.operations: list[Any] = []  # equal for two updates that one graph can stand for
        self.obstacle: str | None = None  # why no graph can stand for this one
        self.state: list[Tensor] = []  # what it used on the GPU that was there before: weights, moments and buffers
        self.start: list[Tensor] = []  # copies of those, from before their first use
        self._counter = agent.updates.untyped_storage()
        self._python = PythonState(agent)
        self._places: set[tuple[UntypedStorage, int, int]] = set()
        # Weak, so that watching an update takes no more memory than making it.
        self._fresh = WeakSet(x.untyped_storage() for x in batch)  # what a graph makes anew at each replay
        self._on_host: WeakSet[UntypedStorage] = WeakSet()  # what this update made on the CPU
        self._counted = WeakSet([self._counter])  # the counter, and what was computed from it

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import the compiler, which takes seconds

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.obstacle = self.obstacle or self._python.after_the_update()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = tree_leaves((args, kwargs))
        given = [x for x in arguments if isinstance(x, Tensor)]
        if any(x.layout is not torch.strided for x in given):
            self._refuse("it uses a sparse tensor")
        if self.obstacle:
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # a tensor of Python's or NumPy's values
            (self._on_host if args[0].is_cpu else self._fresh).add(args[0].untyped_storage())
        if not op.is_view:
            self._keep_state(given)
        result = op(*args, **kwargs)
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.layout is torch.strided]
        new = {x.untyped_storage() for x in results} - {x.untyped_storage() for x in given}
        if all(x.is_cpu for x in (*given, *results)):
            self._on_the_cpu(op, given, new)
        else:
            self._on_the_gpu(op, arguments, given)
            self._fresh.update(new)
        return result

    def _keep_state(self, given: list[Tensor]) -> None:
        for x in given:
            place = x.untyped_storage(), int(x.storage_offset()), x.numel()
            if not x.is_cpu and place[0] not in self._fresh and place not in self._places:
                self._places.add(place)
                self.state.append(x.detach())
                self.start.append(x.detach().clone())

    def _on_the_cpu(self, op: Any, given: list[Tensor], new: set[UntypedStorage]) -> None:
        self._on_host.update(new)
        storages = [x.untyped_storage() for x in given]
        changed = storages[:1] if op._schema.is_mutable else []
        if any(storage not in self._on_host and storage is not self._counter for storage in changed):
            self._refuse("it changes a tensor on the CPU")
        if any(storage in self._counted for storage in storages):
            self._counted.update([*new, *changed])
            if torch.Tag.data_dependent_output in op.tags and (reason := self._python.after_reading_the_count()):
                self._refuse(reason)

    def _on_the_gpu(self, op: Any, arguments: list[Any], given: list[Tensor]) -> None:
        for x in given:
            if x.is_cpu and x.untyped_storage() in self._counted:
                self._refuse("it computes with `updates`, which is on the CPU,")
            elif x.is_cpu and x.numel() and (x.ndim or op in (aten._to_copy.default, aten.copy_.default)):
                self._refuse("it copies a tensor from or to the CPU")
        if not self.obstacle:
            self.operations.append((op, [self._frozen(value) for value in arguments]))

    def _frozen(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float | str) else None
        if value.untyped_storage() in self._fresh:
            return None
        return repr(value.tolist()) if value.is_cpu else value.untyped_storage()

    def _refuse(self, why: str) -> None:
        """Note the first obstacle, with the line of the agent that met it. The update itself goes on."""
        if self.obstacle is None:
            ours = str(Path(torch.__file__).parent), __file__
            lines = [line for line in traceback.extract_stack() if not line.filename.startswith(ours)]
            # A GPU's gradients are computed in a thread that runs none of the agent's lines.
            self.obstacle = f"{why} at {lines[-1].filename}:{lines[-1].lineno}" if lines else f"{why} in a gradient"
