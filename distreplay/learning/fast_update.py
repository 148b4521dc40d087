"""Choosing how the learner runs its agent's update: compiled on a CPU, as a graph on a GPU, or eagerly."""

import math
from collections.abc import Callable

import torch
from torch.optim.lr_scheduler import LRScheduler

from distreplay.agents.attached_state import attached
from distreplay.agents.base import Agent, Update
from distreplay.agents.networks.encoders import OwnEncoder
from distreplay.agents.settings import AgentSettings, OwnAgentSettings
from distreplay.core.schedule import Schedule
from distreplay.learning.compiled.group_update import GroupUpdate
from distreplay.learning.compiled.update import CompiledUpdate
from distreplay.learning.cuda_graph import CudaGraphUpdate
from distreplay.learning.settings import LearnerSettings

PATIENCE = 1.0  # seconds that a learner on Ray waits for the compiler, before it answers the driver


class FastUpdate:
    """`update` stands for `agent.update`. Without `remote` the run is serial, and nothing may depend on the time.

    So a serial run's wait for the compiler ends only once `stopping()` is true.
    """

    def __init__(
        self,
        agent: Agent,
        settings: AgentSettings,
        learner: LearnerSettings,
        device: torch.device,
        remote: bool,
        stopping: Callable[[], bool] = bool,
    ) -> None:
        self._graph: CudaGraphUpdate | None = None
        self._compiled: CompiledUpdate | None = None
        self.why_eager = _obstacle(agent, settings)
        self._should_compile = device.type == "cpu" and (remote if learner.compile == "auto" else learner.compile)
        if device.type == "cpu" and settings.pretrained:
            self.why_eager = "the pretrained encoder takes nearly all of its time"
        if device.type == "cuda" and not learner.cuda_graph:
            self.why_eager = "learner.cuda_graph is off"
        elif device.type == "cuda" and not self.why_eager:
            self._graph = CudaGraphUpdate(agent)
        elif self._should_compile and not self.why_eager:
            kind = CompiledUpdate if learner.count == 1 else GroupUpdate
            self._compiled = kind(agent, learner.compile is True, PATIENCE if remote else math.inf, stopping)
        self.update: Callable[..., Update] = self._graph or self._compiled or agent.update

    @property
    def compiles(self) -> bool:
        """Whether the update will be compiled, as far as is known before it is tried."""
        return self._compiled is not None

    @property
    def building(self) -> bool:
        return self._compiled is not None and self._compiled.building

    @property
    def note(self) -> str | None:
        """A sentence for the user on where compiling stands, or on a capture that failed."""
        if self._graph and self._graph.fallback_reason:
            return f"The update runs with no CUDA graph, as {self._graph.fallback_reason}."
        if not self._should_compile:
            return None
        if self._compiled is None or self._compiled.fallback_reason:
            return f"The update stays eager, as {self._compiled.fallback_reason if self._compiled else self.why_eager}."
        if self._compiled.in_use:
            return "The update is compiled."
        return "Compiling the update. Later runs with these settings will find it cached." if self.building else None


def _obstacle(agent: Agent, settings: AgentSettings) -> str | None:
    """The reason that this update can be neither compiled nor captured, or None."""
    if foreign := settings.foreign_augmentations():
        return f"{foreign[0]} may make choices outside torch, which would be frozen"
    own: list[object] = [agent] if isinstance(settings, OwnAgentSettings) else []
    own += [part.module for part in agent.modules() if isinstance(part, OwnEncoder)]
    for part in own:
        if not getattr(part, "traceable", False):
            return f"{type(part).__name__} does not set `traceable = True`"
    for name, part in attached(agent):
        if isinstance(part, LRScheduler):
            return f"the scheduler {name.rstrip('.')} counts in Python, so its learning rate would be frozen"
    if isinstance(settings.lr, Schedule) and agent.torch_optimizers():
        return "the schedule of agent.lr sets a number in a torch.optim optimiser, which would be frozen"
    return None
