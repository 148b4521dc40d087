"""Setting an agent's scheduled rates before each update."""

import torch

from distreplay.agents.attached_state import FOLLOWS_CONFIG
from distreplay.agents.base import Agent
from distreplay.agents.optimizers import Adam
from distreplay.agents.rates import Rate
from distreplay.agents.settings import AgentSettings, OwnAgentSettings
from distreplay.core.schedule import Schedule


class ScheduledRates:
    """Finds the rates that have a schedule, by their TensorBoard names.

    A user's agent is built with the highest value of a scheduled `agent.lr`, as a number. Each of its optimisers then
    follows that schedule, scaled to the rate that it was given.
    """

    def __init__(self, agent: Agent, settings: AgentSettings, device: torch.device) -> None:
        self._device = device
        adams = {name: optimizer for name, optimizer in agent.optimizers.items() if isinstance(optimizer, Adam)}
        # A group is found by its index, as loading an optimiser's state replaces its groups.
        self._groups: dict[str, tuple[torch.optim.Optimizer, int, Schedule]] = {}
        if isinstance(settings, OwnAgentSettings) and isinstance(lr := settings.lr, Schedule):
            for adam in adams.values():
                adam.lr = adam.lr if adam.lr.schedule else Rate(lr.with_peak(float(adam.lr.value)))
            for prefix, optimizer in agent.torch_optimizers().items():
                for index, group in enumerate(optimizer.param_groups):
                    if "initial_lr" in group:
                        group[FOLLOWS_CONFIG] = True
                        name = f"{prefix.split('.', 2)[2].rstrip('.')}_lr{index or ''}"
                        self._groups[name] = optimizer, index, lr.with_peak(float(group["initial_lr"]))
        rates = {name: part for name, part in vars(agent).items() if isinstance(part, Rate)}
        rates |= {f"{name}_lr": adam.lr for name, adam in adams.items()}
        self._rates = {name: rate for name, rate in rates.items() if rate.schedule}
        self.values: dict[str, float] = {}  # as they were last set

    def seek(self, updates: int) -> None:
        for name, rate in self._rates.items():
            self.values[f"schedule/{name}"] = rate.seek(updates, self._device)
        for name, (optimizer, index, schedule) in self._groups.items():
            self.values[f"schedule/{name}"] = optimizer.param_groups[index]["lr"] = schedule.at(updates)
