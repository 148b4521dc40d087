"""What the recurrent agents share: the layout of their memory, and reading a batch of sequences."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distreplay.agents.algorithms.q_agent import Critic, QAgent
from distreplay.agents.algorithms.recurrent_settings import CoreSettings
from distreplay.agents.base import Obs, SequenceBatch, Transitions, Update
from distreplay.agents.inputs import Packed
from distreplay.agents.mixed_actions import MixedActions
from distreplay.agents.networks.recurrent import Core


class Unrolled(NamedTuple):
    """B sequences of T steps, ready for the networks. `obs` and `packed` have B·(T+1) rows."""

    obs: Obs
    packed: Packed
    action: Tensor  # (B·T, *action)
    previous: Tensor  # (B, T+1, width): the encoded action before each observation


def make_core(settings: CoreSettings, features: int, actions: MixedActions) -> Core:
    span = settings.sequences.burn_in + settings.sequences.length
    return Core(features + actions.width, settings.cell_width, settings.cell, span)


class RecurrentAgent(QAgent[Critic]):
    """Its memory is the state of each core, and then the last action, encoded."""

    actions: MixedActions

    def remember_action(self, memory: Tensor, action: Tensor) -> Tensor:
        return torch.cat([memory[:, : -self.actions.width], self.actions.encode(action)], 1)

    def preview(self, batch: Transitions | SequenceBatch) -> np.ndarray | None:
        return self.inputs.preview({path: x[:, 0] for path, x in batch.obs.items()})

    def prepare(self, batch: SequenceBatch) -> Unrolled:
        """Padding is filled with the sequence's own steps, so that zeros reach no running statistics."""
        rows, steps = batch.mask.shape
        lengths = batch.mask.sum(1, keepdim=True)
        row, time = (torch.arange(n, device=lengths.device) for n in (rows, steps + 1))
        obs = {path: x[row[:, None], time % (lengths + 1)].flatten(0, 1) for path, x in batch.obs.items()}
        action = batch.action[row[:, None], time[:-1] % lengths].flatten(0, 1)
        encoded = self.actions.encode(action).view(rows, steps, -1)
        previous = torch.cat([batch.memory[:, None, -self.actions.width :], encoded], 1)
        return Unrolled(obs, self.inputs.pack([self.inputs.augment(obs)], observe=True), action, previous)

    def finish_sequences(self, batch: SequenceBatch, q: Tensor, target: Tensor, loss: Tensor) -> Update:
        """End an update, from values (critics, B, T) and their targets (B, T)."""
        update = self.finish(q, target, loss)
        total = (q.detach().mean(0) * batch.trained).sum()
        self.metrics["agent/q"] = update.metrics["agent/q"] = total / batch.trained.sum().clamp(min=1)
        update.td_error *= batch.trained
        return update
