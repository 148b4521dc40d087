"""An action prior, and the learned chance λ(s) of exploring with it."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from distreplay.agents.actions import BoxActions
from distreplay.agents.networks.torsos import MLP
from distreplay.agents.prior.file import Prior
from distreplay.agents.prior.flow import Flow
from distreplay.agents.prior.settings import PriorSettings
from distreplay.errors import InputError
from distreplay.spaces import Space


class Mixture(nn.Module):
    def __init__(self, settings: PriorSettings, features: int, action: Space, prior: Prior | None) -> None:
        super().__init__()
        self.path = settings.path
        self.actions = BoxActions(action.leaves[action.root])
        self.logit = MLP(features, settings.hidden, 1)
        self.logit.start_at(math.log(settings.mixing / (1 - settings.mixing)))
        # Until a reward is seen, the policy only exploits the critic's errors, and would always look better.
        self.rewarded = nn.Buffer(torch.zeros(()))
        if prior is not None:
            prior.check(action)
        self.flow = None if prior is None else Flow.frozen(prior)

    def weight(self, features: Tensor) -> Tensor:
        """The probability λ (B,) of taking the prior's action in each state."""
        return self.logit(features).squeeze(1).sigmoid()

    def observe_reward(self, reward: Tensor) -> None:
        """Record whether any reward has been seen. λ is trained only after that."""
        self.rewarded.add_(reward.any()).clamp_(max=1)

    @torch.no_grad()
    def draw(self, past_actions: Tensor | None, rows: int) -> Tensor:
        """Sample the prior's actions (rows, A) in -1..1, given past actions in the env's own scale."""
        flow, actions = self.flow, self.actions
        if flow is None:
            raise InputError(
                f"This agent was built without its prior, so it can only be evaluated. To explore or learn, "
                f"pass read_prior({str(self.path)!r}) to build_agent."
            )
        shape = (rows, flow.history, *actions.shape)
        if past_actions is None or past_actions.shape != shape:
            found = None if past_actions is None else tuple(past_actions.shape)
            raise InputError(f"The prior {self.path} needs past_actions of shape {shape}, not {found}.")
        return flow.sample(actions.from_env(past_actions.flatten(0, 1)).view(rows, -1))
