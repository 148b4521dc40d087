"""Saving the state of what a user's agent holds beside its modules: `torch.optim` optimisers, schedulers and the like.

Every state becomes named arrays, so loading one runs no code.
"""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distreplay.core.errors import InputError

OUTLINE = "outline"  # the array that holds, as JSON, all of a state but its tensors and arrays
CONTAINERS: dict[str, type] = {
    kind.__name__: kind for kind in (Counter, OrderedDict, dict, list, tuple, set, frozenset)
}
KEPT = {"kept": None}  # stands for a value that stays as the agent's constructor made it
STARTING_RATES = "base_lrs"  # of torch's schedulers; kept, so that a resume can change the learning rate
FOLLOWS_CONFIG = "follows_config"  # marks a group whose rate a schedule in the config sets, so that it is not saved


def attached(agent: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield by name the objects with a `state_dict` among the attributes and their lists and dicts, less submodules."""
    submodules = set(map(id, agent.modules()))
    for name, value in vars(agent).items():
        parts = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        for key, part in parts.items() if isinstance(parts, dict) else [("", value)]:
            stateful = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
            if stateful and id(part) not in submodules and not isinstance(part, type):
                yield f"{name}.{key}", part


def note_starting_rates(optimizer: Optimizer) -> None:
    """Record each group's rate as `initial_lr`, as torch's schedulers do, so that a later decay can be saved."""
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            group.setdefault("initial_lr", float(group["lr"]))


def optimizer_tensors(optimizer: Optimizer) -> dict[str, Tensor]:
    """The state of each parameter, and the rate and momentum that a schedule has brought each group to."""
    state = optimizer.state_dict()["state"]
    tensors = {f"{i}.{name}": torch.as_tensor(x) for i, of in state.items() for name, x in of.items() if x is not None}
    for index, group in enumerate(optimizer.param_groups):
        own_rate = "initial_lr" in group and FOLLOWS_CONFIG not in group
        scheduled = ["initial_lr", "lr"] * own_rate + ["betas", "momentum"] * ("max_momentum" in group)
        tensors |= {
            f"group{index}.{k}": torch.as_tensor(group[k], dtype=torch.float64) for k in scheduled if k in group
        }
    return tensors


def load_optimizer(optimizer: Optimizer, arrays: Mapping[str, np.ndarray]) -> None:
    """Load the result of `optimizer_tensors`. If a group starts from another rate, the saved one is scaled to match."""
    parts: dict[str, dict[str, Tensor]] = {}
    for key, array in arrays.items():
        owner, _, name = key.partition(".")
        parts.setdefault(owner, {})[name] = torch.tensor(array)
    state = {int(owner): values for owner, values in parts.items() if owner.isdecimal()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    for index, group in enumerate(optimizer.param_groups):
        saved: dict[str, Any] = {name: x.tolist() for name, x in parts.get(f"group{index}", {}).items()}
        if (start := saved.pop("initial_lr", None)) and "initial_lr" in group:
            saved["lr"] *= float(group["initial_lr"]) / start
        group.update(saved)


def object_tensors(part: Any) -> dict[str, Tensor]:
    """An object's `state_dict` as tensors. Functions and other objects in it are left out."""
    tensors: dict[str, Tensor] = {}

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            name = str(len(tensors))
            tensors[name] = value.detach()
            return {"tensor": name}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            name = str(len(tensors))
            tensors[name] = torch.from_numpy(np.array(value))
            return {"array" if isinstance(value, np.ndarray) else "scalar": name}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, deque):
            return {"deque": [value.maxlen, *map(outline, value)]}
        kind = next((name for name, container in CONTAINERS.items() if isinstance(value, container)), None)
        if isinstance(value, dict):
            return {kind: [[outline(k), KEPT if k == STARTING_RATES else outline(v)] for k, v in value.items()]}
        return {kind: list(map(outline, value))} if kind else KEPT

    text = json.dumps(outline(part.state_dict())).encode()
    return tensors | {OUTLINE: torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def load_object(part: Any, arrays: Mapping[str, np.ndarray], name: str) -> None:
    """Load the result of `object_tensors`. With no arrays, the object stays as it was built."""

    def rebuild(node: Any, built: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind:
            case "kept":
                return built
            case "tensor":
                return torch.tensor(arrays[content], device=built.device if isinstance(built, Tensor) else None)
            case "array" | "scalar":
                return arrays[content].copy() if kind == "array" else arrays[content][()]
            case "deque":
                return deque((rebuild(item, None) for item in content[1:]), content[0])
        if issubclass(CONTAINERS[kind], dict):
            # A copy keeps a defaultdict's factory, and the versions that a module's state carries.
            old: Any = built if isinstance(built, dict) else CONTAINERS[kind]()
            new = copy(old)
            new.clear()
            for key, value in ((rebuild(key, None), value) for key, value in content):
                new[key] = rebuild(value, old.get(key))
            return new
        items = dict(enumerate(built)) if isinstance(built, list | tuple) else {}
        return CONTAINERS[kind](rebuild(item, items.get(index)) for index, item in enumerate(content))

    if OUTLINE in arrays:
        try:
            part.load_state_dict(rebuild(json.loads(arrays[OUTLINE].tobytes()), part.state_dict()))
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"The saved state of {name} does not fit this agent's: {error}") from None
