"""Giving an agent's pretrained encoders their architectures and weights, once, at a run's start."""

from dataclasses import asdict
from typing import TypeVar

from torch import nn

from distreplay.agents.networks.dinov2 import Dinov2
from distreplay.agents.networks.model_files import read_shape, read_weights
from distreplay.agents.settings import AgentSettings
from distreplay.core.snapshot import Arrays

Settings = TypeVar("Settings", bound=AgentSettings)


def with_architectures(settings: Settings, earlier: AgentSettings | None = None) -> Settings:
    """Fill in the architecture of each model. Those that a resumed run had in its `earlier` settings are not read."""
    if not settings.pretrained:
        return settings
    known = earlier.architectures if earlier else {}
    unknown = dict.fromkeys(one.model for one in settings.pretrained if one.model not in known)
    return settings.with_architectures(known | {model: asdict(read_shape(model)) for model in unknown})


def pretrained_weights(agent: nn.Module) -> Arrays:
    """Read the weights of the agent's pretrained encoders from their models, by their names in the agent."""
    backbones = _backbones(agent)
    return {f"{prefix}.{name}": x for prefix, part in backbones.items() for name, x in read_weights(part).items()}


def pretrained_names(agent: nn.Module) -> frozenset[str]:
    """The names of those weights, which nothing changes after a run's start."""
    return frozenset(f"{prefix}.{name}" for prefix, part in _backbones(agent).items() for name in part.state_dict())


def _backbones(agent: nn.Module) -> dict[str, Dinov2]:
    return {prefix: part for prefix, part in agent.named_modules() if isinstance(part, Dinov2)}
