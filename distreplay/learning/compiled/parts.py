"""Cutting the programs of an agent's phases where they part ways, so that what they share is compiled once.

With a delayed actor, say, all updates start with the critic's step. That becomes one part, and each ending another.
A part is a program too, whose inputs may be outputs of the parts before it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

Program = dict[str, Any]

LEAST_SHARED = 40  # operations. Fewer are compiled sooner twice than as a part of their own
# These change the layout of a tensor in place, so what is recorded of it does not hold at a later cut.
RESHAPING = {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_"}


class Parts(NamedTuple):
    programs: list[Program]
    routes: list[list[int]]  # for each whole program, the parts that it runs, in order


def split(wholes: list[Program]) -> Parts:
    parts = Parts([], [[] for _ in wholes])
    _split(dict(enumerate(wholes)), 0, 0, parts)
    return parts


def _split(group: dict[int, Program], start: int, shared: int, parts: Parts) -> None:
    """Add the parts from operation `start` on, of programs whose first `shared` operations are the same."""
    first = next(iter(group.values()))
    if len(group) == 1:
        _add(group, _part(first, start, len(first["operations"]), first["outputs"]), parts)
        return
    while len(branches := _branches(group, shared)) == 1:
        shared += 1
    if shared - start >= LEAST_SHARED:
        made = {number for *_, numbers in first["operations"][start:shared] for number in numbers}
        made -= {number for *_, numbers in first["operations"][:start] for number in numbers}
        made -= set(first["inputs"])
        needed = set().union(*(_part(each, shared, None, each["outputs"])["inputs"] for each in group.values()))
        _add(group, _part(first, start, shared, sorted(made & needed)) | {"leads": True}, parts)
        start = shared
    for branch in branches:
        _split(branch, start, shared, parts)


def _add(group: dict[int, Program], part: Program, parts: Parts) -> None:
    for index in group:
        parts.routes[index].append(len(parts.programs))
    parts.programs.append(part)


def _branches(group: dict[int, Program], position: int) -> list[dict[int, Program]]:
    """Group the programs by their operation at this position."""
    branches: dict[object, dict[int, Program]] = defaultdict(dict)
    for index, program in group.items():
        key: object = index
        for operation in program["operations"][position : position + 1]:
            if operation[0].partition(".")[0] not in RESHAPING:
                key = repr([operation, [program["tensors"][number] for number in _read_by(operation)]])
        branches[key][index] = program
    return list(branches.values())


def _part(whole: Program, start: int, end: int | None, outputs: list[int]) -> Program:
    """Return these operations as a program. Its inputs share no memory: it makes any earlier view of them again."""
    operations = whole["operations"][start:end]
    earlier = whole["operations"][:start]
    makers: dict[int, int] = {}
    for position, (*_, numbers) in enumerate(earlier):
        for number in numbers:
            makers.setdefault(number, position)
    given = set(whole["inputs"])
    wanted = [*outputs, *(number for operation in operations for number in _read_by(operation))]
    inputs: set[int] = set()
    views: set[int] = set()
    while wanted:
        number = wanted.pop()
        if number in given or (number in makers and whole["tensors"][number]["base"] == number):
            inputs.add(number)
        elif number in makers and makers[number] not in views:
            views.add(makers[number])
            wanted += _read_by(earlier[makers[number]])
    operations = [earlier[position] for position in sorted(views)] + operations
    return {"tensors": whole["tensors"], "inputs": sorted(inputs), "operations": operations, "outputs": outputs}


def _read_by(operation: list[Any]) -> Iterator[int]:
    _, args, kwargs, _ = operation
    return _numbers([args, list(kwargs.values())])


def _numbers(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        for part in value:
            yield from _numbers(part)
    elif isinstance(value, dict) and "tensor" in value:
        yield value["tensor"]
