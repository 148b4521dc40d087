"""A conditional Real NVP (Dinh et al. 2017) over an action in -1..1, given the actions before it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distreplay.agents.networks.torsos import MLP
from distreplay.agents.prior.file import Prior, flow_width


class Flow(nn.Module):
    """Affine layers. The first reads only the past; each later one also reads half of the dimensions.

    A lone dimension has no other half, and its flow would be Gaussian. It gets a companion of pure noise.
    """

    def __init__(self, actions: int, history: int, layers: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.actions = actions
        self.history = history
        self.width = flow_width(actions)
        self.nets = [MLP(self.width + history * actions, hidden, 2 * self.width) for _ in range(layers)]
        for index, net in enumerate(self.nets):
            net.start_at(0.0)
            self.add_module(f"layer{index}", net)
        moved = (torch.arange(layers)[:, None] + torch.arange(self.width)) % 2
        moved[0] = 1
        self.moved = nn.Buffer(moved.float(), persistent=False)

    @classmethod
    def frozen(cls, prior: Prior) -> Flow:
        """Build a prior's flow, with its weights frozen. Torch's generator is left as it was."""
        with torch.random.fork_rng(devices=[]):
            flow = cls(math.prod(prior.action_shape), prior.history, prior.layers, prior.hidden)
        flow.load_state_dict({name: torch.tensor(array) for name, array in prior.arrays.items()})
        return flow.requires_grad_(False)

    def log_prob(self, action: Tensor, past: Tensor) -> Tensor:
        """The log density (B,) of actions (B, A) given past ones (B, h·A). For A = 1 it is a noisy lower bound."""
        companion = action.new_empty(len(action), self.width - self.actions).normal_()
        x = torch.cat([action, companion], 1)
        log_det = action.new_zeros(())
        for net, moved in zip(self.nets, self.moved, strict=True):
            shift, log_scale = _affine(net, moved, x, past)
            x = (x - shift) / log_scale.exp()
            log_det = log_det - log_scale.sum(1)
        squares = x.square().sum(1) - companion.square().sum(1)
        return log_det - squares / 2 - self.actions * math.log(2 * math.pi) / 2

    def sample(self, past: Tensor) -> Tensor:
        """Sample actions (B, A) given the past actions (B, h·A), and clip them to -1..1."""
        x = torch.randn(len(past), self.width, device=past.device)
        for net, moved in zip(self.nets[::-1], self.moved.unbind()[::-1], strict=True):
            shift, log_scale = _affine(net, moved, x, past)
            x = torch.addcmul(shift, x, log_scale.exp())
        return x[:, : self.actions].clamp(-1, 1)


def _affine(net: MLP, moved: Tensor, x: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and the log scale of the moved dimensions, from the others; zeros for those others."""
    out = net.forward(torch.cat([torch.addcmul(x, x, moved, value=-1), past], 1))
    shift, log_scale = (out.view(len(x), 2, -1) * moved).unbind(1)
    return shift, log_scale.clamp(-4, 4)
