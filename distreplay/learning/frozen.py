"""The learner's frozen weights, which the driver gets once, and which later snapshots and copies leave out."""

import torch

from distreplay.agents.base import Agent
from distreplay.agents.inputs import Inputs
from distreplay.agents.pretrained import pretrained_names
from distreplay.core.snapshot import Arrays


class FrozenWeights:
    """Those of the pretrained encoders, or after `watch` all without a gradient that have not changed so far."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._names = pretrained_names(agent)
        self._first: dict[str, torch.Tensor] = {}

    def watch(self, handed_over: Arrays | None) -> None:
        """Compare them from now on with their present values, or those that an earlier learner has `handed_over`.

        A user's code may change a weight that has no gradient, as for a running average. It then counts as trained.
        """
        tensors = self._agent.state_dict()
        if handed_over is None:
            self._first = {name: tensors[name].clone() for name in _without_gradient(self._agent)}
        else:
            self._first = {name: torch.tensor(x, device=tensors[name].device) for name, x in handed_over.items()}
        self._names = frozenset(self._first)

    def arrays(self) -> Arrays:
        """Copy the weights that have not changed."""
        tensors = self._agent.state_dict()
        return {name: tensors[name].cpu().numpy().copy(order="C") for name in sorted(self.unchanged())}

    def unchanged(self) -> frozenset[str]:
        if self._first:
            tensors = self._agent.state_dict()
            self._first = {name: x for name, x in self._first.items() if torch.equal(x, tensors[name])}
            self._names = frozenset(self._first)
        return self._names


def _without_gradient(agent: Agent) -> set[str]:
    """The submodules' parameters that take no gradient, and the buffers of each submodule that has only such."""
    names: set[str] = set()
    for prefix, part in agent.named_modules():
        if not prefix or prefix.startswith("target_") or isinstance(part, Inputs):  # whose normaliser moves
            continue
        names.update(name for name, x in part.named_parameters(prefix, recurse=False) if not x.requires_grad)
        params = list(part.parameters())
        if params and not any(x.requires_grad for x in params):
            names.update(name for name, _ in part.named_buffers(prefix))
    return names & agent.weights().keys()
