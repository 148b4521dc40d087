"""Building a policy's ONNX model, giving it weights, and checking it against torch."""

import json
import logging
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from distreplay.acting.export.names import rename_values
from distreplay.acting.export.step import PolicyStep, SlicedMaxPool
from distreplay.acting.onnx_actor import open_session
from distreplay.agents.build import for_acting, make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.core.errors import InputError, RunError
from distreplay.core.snapshot import Arrays, Weights

OPSET = 18
TOLERANCE = 1e-3  # of an action's range, or of a value in the memory
CHECKED_ROWS = 1, 64  # the batch sizes that are tried
MOST_TIES = 1  # rows of a batch in which rounding may decide between two choices


class OnnxModel:
    """An agent's graph. Tracing it takes seconds, and `with_weights` then only copies arrays."""

    def __init__(self, plan: AgentPlan, explores: bool = False) -> None:
        self._plan, self._explores = plan, explores
        traced = self._new_step()
        self.inputs, self.outputs, self.memory_size = traced.inputs, traced.outputs, traced.carry.size
        self._renamed = traced.renamed
        # The exporter renames weights that a module also holds in a list, so each is found by values of its own.
        rng, marked = np.random.default_rng(0), traced.agent.weights()
        marked |= {name: np.array(rng.random(x.shape), x.dtype) for name, x in marked.items() if x.dtype.kind == "f"}
        traced.agent.load_weights(marked)
        self._proto = _trace(traced, plan.settings.name)
        names = {x.tobytes(): name for name, x in marked.items() if x.dtype.kind == "f"}
        found = ((tensor, onnx.numpy_helper.to_array(tensor).tobytes()) for tensor in self._proto.graph.initializer)
        self._weights = [(names[values], tensor) for tensor, values in found if values in names]
        self._frozen_part: tuple[set[str], bytes] | None = None  # with the initializers that it lacks

    def _new_step(self) -> PolicyStep:
        return PolicyStep(for_acting(make_agent(self._plan, TorchStream(0))), self._plan, self._explores)

    def with_weights(self, arrays: Arrays, about: Mapping[str, Any] | None = None) -> bytes:
        """Return the model's file. Its metadata has the spaces and `about`, as JSON under the key `distreplay`."""
        for name, tensor in self._weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(arrays[name], tensor.name))
        self._describe(self._proto, about)
        return self._proto.SerializeToString()

    def with_frozen_first(self, weights: Weights, about: Mapping[str, Any]) -> bytes:
        """Return the same model as a file whose first field has the graph and the frozen weights, if it reads any.

        Protobuf merges that with the rest, which has the trained weights. The weights must all be of one run.
        """
        trained = {tensor.name: name for name, tensor in self._weights if name not in weights.frozen}
        if len(trained) == len(self._weights):
            return self.with_weights(weights.arrays, about)
        if self._frozen_part is None or self._frozen_part[0] != trained.keys():
            self._frozen_part = set(trained), self._graph_without(trained, weights.arrays)
        rest = onnx.ModelProto(
            ir_version=self._proto.ir_version, opset_import=self._proto.opset_import, functions=self._proto.functions
        )
        for initializer, name in trained.items():
            rest.graph.initializer.append(onnx.numpy_helper.from_array(weights.arrays[name], initializer))
        self._describe(rest, about)
        return self._frozen_part[1] + rest.SerializeToString()

    def _graph_without(self, trained: Collection[str], arrays: Arrays) -> bytes:
        model = onnx.ModelProto(graph=self._proto.graph)
        names = {tensor.name: name for name, tensor in self._weights}
        del model.graph.initializer[:]
        for tensor in self._proto.graph.initializer:
            if tensor.name not in names:
                model.graph.initializer.append(tensor)
            elif tensor.name not in trained:
                model.graph.initializer.append(onnx.numpy_helper.from_array(arrays[names[tensor.name]], tensor.name))
        return model.SerializeToString()

    def _describe(self, model: onnx.ModelProto, about: Mapping[str, Any] | None) -> None:
        spaces = {"obs": self._plan.actor_obs.tree, "action": self._plan.action.tree}
        described = {"agent": self._plan.settings.name, **spaces, **(about or {})}
        if self._renamed:
            described["renamed"] = self._renamed
        onnx.helper.set_model_props(model, {"distreplay": json.dumps(described)})

    def check(self, file: bytes, arrays: Arrays) -> float:
        """Raise RunError unless the file acts as torch does with these weights. Returns the largest difference."""
        step = self._new_step()  # tracing has replaced layers of the other
        step.agent.load_weights(arrays)
        session, rng, largest = open_session(file), np.random.default_rng(0), 0.0
        spans = [np.max(leaf.high - leaf.low) for leaf in self._plan.action.leaves.values() if leaf.kind == "box"]
        for rows in CHECKED_ROWS:
            given = step.examples(rows, rng)
            with torch.no_grad():
                expected = step(*map(torch.from_numpy, given.values()))
            errors = np.zeros(rows)
            memory = self._renamed.get("next_memory", "next_memory")
            for name, theirs, ours in zip(self.outputs, session.run(None, given), expected, strict=True):
                if theirs.shape != ours.shape:
                    raise RunError(f"The ONNX model gives {name} of shape {theirs.shape}, and torch {ours.shape}.")
                span = max(spans, default=1) if name != memory and theirs.dtype.kind == "f" else 1
                apart = np.abs(theirs.astype(float) - ours.numpy()).reshape(rows, -1).max(1)
                errors = np.maximum(errors, apart / (span or 1))
            if np.count_nonzero(wrong := ~(errors <= TOLERANCE)) > MOST_TIES * (rows > 1):
                raise RunError(
                    f"The ONNX model differs from the torch policy in {wrong.sum()} of {rows} rows, by up to "
                    f"{errors.max():.3g}. The agent's act must depend on nothing but its inputs and its weights. "
                    "If it does, the exporter is at fault: install the versions in constraints.txt."
                )
            largest = max(largest, errors[~wrong].max())
        return float(largest)


def _trace(step: PolicyStep, agent: str) -> onnx.ModelProto:
    for module in list(step.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.AdaptiveMaxPool2d) and isinstance(child.output_size, tuple):
                setattr(module, name, SlicedMaxPool(child.output_size))  # type: ignore[arg-type]
    examples = tuple(map(torch.from_numpy, step.examples(3, np.random.default_rng(0)).values()))
    batch = torch.export.Dim("batch")
    # The exporter gets names that cannot be those of its own values, as a user's key may be.
    inputs = {f"distreplay input {index}": name for index, name in enumerate(step.inputs)}
    outputs = {f"distreplay output {index}": name for index, name in enumerate(step.outputs)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), TorchStream(0):
            program = torch.onnx.export(
                step,
                examples,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=(tuple({0: batch} for _ in examples),),
                opset_version=OPSET,
                optimize=False,  # which would fold the weights into other constants
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"The agent {agent} cannot be exported to ONNX: {cause}") from None
    assert program
    proto = program.model_proto
    rename_values(proto, inputs | outputs)
    used = {name for node in proto.graph.node for name in node.input}
    for tensor in [tensor for tensor in proto.graph.initializer if tensor.name not in used]:
        proto.graph.initializer.remove(tensor)
    for node in proto.graph.node:  # its stack trace has this machine's paths
        del node.metadata_props[:]
    return proto
