"""Actions of any kind, for agents that take continuous values, choices, or both at once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distreplay.agents.actions import BoxActions
from distreplay.agents.base import Obs
from distreplay.agents.choices import Choices, only_legal
from distreplay.agents.networks.heads import gaussian, squashed_sample
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space


class Draw(NamedTuple):
    """A policy in B states: a sample of its continuous part, and the whole distribution of its choices."""

    unit: Tensor  # (B, continuous) in -1..1
    chances: Tensor | None  # rows of `Choices`, each times any weight of its branch
    entropy: Tensor  # (B, 2): of the continuous part, estimated from the sample, and of the choices
    most_entropy: Tensor  # (B,) that the legal choices could have


class MixedActions(nn.Module):
    """An actor gives a mean and a log deviation for each continuous value, then a logit for each choice.

    A critic takes the continuous values, and gives an output for each choice. An action's Q is the mean of its
    choices' outputs, so that the expectation over a policy's choices is exact for any number of branches.
    """

    def __init__(self, action: Space) -> None:
        super().__init__()
        parts = ActionParts(action)
        self.nested = parts.nested
        self.continuous = parts.continuous
        self.width = parts.continuous + parts.choices
        self.actor_outputs = 2 * parts.continuous + parts.choices
        self.critic_outputs = max(parts.choices, 1)
        self.box = BoxActions(parts.box) if parts.continuous else None
        self.choices = Choices(action) if parts.choices else None
        order = np.argsort(np.concatenate([parts.box_columns, parts.choice_columns]))
        self.columns, self.order = (
            nn.Buffer(torch.from_numpy(x), persistent=False) for x in (parts.box_columns, order)
        )

    def legal(self, obs: Obs) -> Tensor | None:
        return self.choices.legal(obs) if self.choices else None

    def weights(self, obs: Obs) -> Tensor | None:
        return self.choices.weights(obs) if self.choices else None

    def unit(self, action: Tensor) -> Tensor:
        """The continuous values (B, continuous) of some actions, in -1..1."""
        if self.box is None:
            return torch.zeros(action.shape[0], 0, device=action.device)
        return self.box.from_env(action.index_select(1, self.columns) if self.nested else action)

    def encode(self, action: Tensor) -> Tensor:
        """Actions as a network's inputs (B, width)."""
        return torch.cat([self.unit(action), self.choices.one_hot(action)], 1) if self.choices else self.unit(action)

    def act(self, out: Tensor, legal: Tensor | None, explore: bool) -> Tensor:
        """Actions for the env from an actor's outputs: a sample, or the squashed mean and the likeliest choices."""
        parts = []
        if self.box:
            mean, log_std = gaussian(out[:, : 2 * self.continuous])
            parts.append(self.box.to_env((mean + log_std.exp() * torch.randn_like(mean) if explore else mean).tanh()))
        if self.choices:
            logits = self.choices.rows(out[:, 2 * self.continuous :])
            if explore:  # Gumbel noise, which is kept finite
                logits = logits - torch.rand_like(logits).clamp_(min=1e-20).log_().neg_().log_()
            parts.append(self.choices.to_env(only_legal(logits, legal).argmax(1)))
        return parts[0] if len(parts) == 1 else torch.cat([parts[0], parts[1].double()], 1).index_select(1, self.order)

    def draw(self, out: Tensor, legal: Tensor | None, weights: Tensor | None = None) -> Draw:
        unit = out[:, :0]
        chances = None
        of_box = of_choices = most = out.new_zeros(len(out))
        if self.box:
            unit, log_prob = squashed_sample(*gaussian(out[:, : 2 * self.continuous]))
            of_box = -log_prob
        if self.choices:
            logs = only_legal(self.choices.rows(out[:, 2 * self.continuous :]), legal).log_softmax(1)
            chances = logs.exp()
            finite = logs if legal is None else logs.masked_fill(~legal, 0)  # as 0·∞ is NaN
            of_choices = -(chances * finite).reshape(len(out), -1).sum(1)
            counts = torch.full_like(logs[:, 0], logs.shape[1]) if legal is None else legal.sum(1)
            most = counts.log().view(len(out), -1).sum(1)
            if weights is not None:
                chances = chances * weights.T.reshape(-1, 1)
        return Draw(unit, chances, torch.stack([of_box, of_choices], 1), most)

    def q(self, out: Tensor, action: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each critic's value (critics, B) of some actions, from its outputs (critics, B, critic_outputs)."""
        if self.choices is None:
            return out[..., 0]
        return (out * self.choices.one_hot(action, weights)).sum(2) / self.choices.branches

    def expected(self, out: Tensor, draw: Draw) -> Tensor:
        """Each critic's value (critics, B), averaged over the policy's choices."""
        if self.choices is None or draw.chances is None:
            return out[..., 0]
        rows = self.choices.rows(out.flatten(0, 1)).reshape(len(out), *draw.chances.shape)
        return (rows * draw.chances).view(*out.shape[:2], -1).sum(2) / self.choices.branches
