"""Building the agent that some settings describe."""

import pkgutil

import torch

from distreplay.agents.algorithms.guided_sac import GuidedSAC
from distreplay.agents.algorithms.mixed_sac import MixedSAC
from distreplay.agents.algorithms.registry import ALGORITHMS
from distreplay.agents.algorithms.sac_settings import SACSettings
from distreplay.agents.attached_state import note_starting_rates
from distreplay.agents.base import Agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.pretrained import pretrained_weights, with_architectures
from distreplay.agents.prior.file import Prior
from distreplay.agents.random_stream import TorchStream
from distreplay.agents.settings import AgentSettings, OwnAgentSettings
from distreplay.core.actions import seen
from distreplay.core.errors import InputError
from distreplay.core.imports import call_path, shape_of
from distreplay.core.spaces import Space

CPU = torch.device("cpu")


def build_agent(
    settings: AgentSettings, obs: Space, action: Space, device: torch.device | str = "cpu", prior: Prior | None = None
) -> Agent:
    """Build an agent, with weights from torch's global CPU generator. Raises InputError if the spaces do not fit.

    `prior` is what `settings.prior.path` holds. Without it such an agent can load weights and be evaluated,
    but can neither explore nor learn. A pretrained encoder gets the weights of its model.
    """
    agent = _build(with_architectures(settings), obs, action, device, prior)
    if settings.pretrained:
        agent.start_from(pretrained_weights(agent))
    return agent


def _build(
    settings: AgentSettings, obs: Space, action: Space, device: torch.device | str, prior: Prior | None
) -> Agent:
    settings.check(obs, action, try_kornia=False)
    obs = seen(obs, action)
    if prior is not None and not (isinstance(settings, SACSettings) and settings.prior):
        raise InputError("An action prior was given to an agent that would not use it. Use sac with agent.prior.")
    if isinstance(settings, SACSettings) and (settings.prior or settings.self_imitation):
        return GuidedSAC(settings, obs, action, prior).to(device)
    if isinstance(settings, SACSettings) and action.tree["kind"] != "box":
        return MixedSAC(settings, obs, action).to(device)
    if not isinstance(settings, OwnAgentSettings):
        return pkgutil.resolve_name(ALGORITHMS[type(settings)])(settings, obs, action).to(device)
    name = settings.name
    given = {"settings": settings.for_constructor(), "obs": obs, "action": action}
    agent = call_path(name, "agent.name", given, settings.args)
    if not isinstance(agent, Agent):
        raise InputError(f"agent.name {name} must be a subclass of distreplay.Agent, not give {shape_of(agent)}.")
    for optimizer in agent.torch_optimizers().values():
        note_starting_rates(optimizer)
    return agent.to(device)


def make_agent(plan: AgentPlan, stream: TorchStream, device: torch.device = CPU) -> Agent:
    """Build a plan's agent. All of its weights are random, also those of a pretrained encoder."""
    with stream:
        return _build(plan.settings, plan.obs, plan.action, device, plan.prior)


def for_acting(agent: Agent) -> Agent:
    """Put the agent in `eval` mode, even if it overrides `train` with a method of its own."""
    return torch.nn.Module.train(agent, False)
