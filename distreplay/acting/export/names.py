"""The names of an ONNX model's inputs and outputs. The observation's keys stay as they are, and all others give way."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx


def free_name(wanted: str, taken: Collection[str]) -> str:
    """Return `wanted`, with as many underscores after it as make it a name that is neither taken nor empty."""
    while not wanted or wanted in taken:
        wanted += "_"
    return wanted


def rename_values(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    """Rename some values, given by their present names. Any other value that has one of the new names gives it up."""
    graphs = list(_graphs(model.graph))
    described = [value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info)]
    declared: list[Any] = [*described, *(tensor for graph in graphs for tensor in graph.initializer)]
    nodes = [node for graph in graphs for node in graph.node]
    present = {value.name for value in declared} | {name for node in nodes for name in node.output}
    changes = dict(names)
    for name in sorted(present.intersection(names.values()) - names.keys()):
        changes[name] = free_name(name, {*present, *changes.values()})
    for value in declared:
        value.name = changes.get(value.name, value.name)
    for node in nodes:
        node.input[:] = [changes.get(name, name) for name in node.input]
        node.output[:] = [changes.get(name, name) for name in node.output]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph, and those of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
