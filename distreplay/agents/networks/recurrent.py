"""A recurrent core, and the network that it makes with a torso."""

import math

import torch
from torch import Tensor, nn

from distreplay.agents.networks.settings import CellName
from distreplay.agents.networks.torsos import Torso


class Core(nn.Module):
    """Embeds each step's features and the action before it, and runs a GRU or an LSTM over them.

    Its output (B, T, 2·width) is the cell's, beside the embedding, so that the present need not pass through the cell.
    At first, the units forget over spans from one step up to `span` (after Tallec and Ollivier 2018).
    """

    def __init__(self, inputs: int, width: int, cell: CellName, span: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(inputs, width)
        self.cell = (nn.LSTM if cell == "lstm" else nn.GRU)(width, width, batch_first=True)
        self.state_size = width * (2 if cell == "lstm" else 1)
        nn.init.kaiming_uniform_(self.embedding.weight, nonlinearity="relu")
        with torch.no_grad():
            for name, values in self.cell.named_parameters():
                for gate in values.split(width):
                    nn.init.orthogonal_(gate) if "weight" in name else gate.zero_()
            first, keep, *_ = self.cell.get_parameter("bias_hh_l0").split(width)  # the second gate keeps the state
            keep.copy_(torch.linspace(0, math.log(span), width))
            if cell == "lstm":
                first.copy_(-keep)

    def forward(self, features: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run over (B, T, ...) from a state (B, state_size). Returns the outputs and the last state."""
        embedded = self.embedding(torch.cat([features, previous], 2)).relu()
        if isinstance(self.cell, nn.LSTM):
            out, last = self.cell(embedded, tuple(part[None].contiguous() for part in state.chunk(2, 1)))
            last = torch.cat(last, 2)
        else:
            out, last = self.cell(embedded, state[None].contiguous())
        # A cell's first outputs are small, and the embedding would drown them.
        return torch.cat([nn.functional.layer_norm(out, out.shape[2:]), embedded], 2), last[0]


class Recurrent(nn.Module):
    """A core, and the torso that reads it."""

    def __init__(self, core: Core, torso: Torso) -> None:
        super().__init__()
        self.core = core
        self.torso = torso
