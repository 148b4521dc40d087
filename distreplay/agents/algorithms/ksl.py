"""KSL (McInroe et al.): DrQ, whose encoder also learns to predict its own latents k steps ahead."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distreplay.agents.algorithms.drq import DrQ
from distreplay.agents.algorithms.ksl_settings import KSLSettings
from distreplay.agents.base import Transitions, Update, Windows
from distreplay.agents.networks.torsos import MLP
from distreplay.agents.optimizers import TargetNetworks
from distreplay.agents.rates import Rate
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space


class KSL(DrQ):
    learner_only = ("transition", "projection", "prediction", "momentum_encoder", "momentum_projection")
    settings: KSLSettings

    def __init__(self, settings: KSLSettings, obs: Space, action: Space) -> None:
        super().__init__(settings, obs, action)
        width = self.encoder.width
        hidden = settings.model_hidden
        self.transition = nn.Sequential(MLP(width + self.actions.width, hidden, width), nn.LayerNorm(width))
        self.projection = MLP(width, hidden, width)
        self.prediction = MLP(width, hidden, width)
        self.momentum_networks = TargetNetworks()
        self.momentum = Rate(settings.momentum)
        self.momentum_encoder = self.momentum_networks.add(self.encoder)
        self.momentum_projection = self.momentum_networks.add(self.projection)
        self.optimizers["latent"] = self.adam(
            self.encoder, self.transition, self.projection, self.prediction, lr=settings.model_lr
        )

    def update(self, batch: Transitions, windows: Windows | None = None) -> Update:
        if windows is None:
            raise InputError(f"ksl needs a second batch, of Windows of {self.settings.window} steps.")
        loss = self.latent_loss(windows)
        self.optimizers["latent"].minimize(loss)
        self.momentum_networks.move(self.momentum.value)
        self.metrics["loss/latent"] = loss.detach()
        return super().update(batch)

    def latent_loss(self, windows: Windows) -> Tensor:
        """The mean over windows of Σ(2 - 2·cos), summed over the steps that the mask keeps."""
        rows, steps = windows.mask.shape
        first, *later = self.inputs.augment.together(
            [{path: x[:, step] for path, x in windows.obs.items()} for step in range(steps + 1)]
        )
        latent = self.encoder(self.inputs.pack([first]))
        rolled = []
        for action in windows.action.unbind(1):
            latent = self.transition(torch.cat([latent, self.actions.from_env(action)], 1))
            rolled.append(latent)
        predicted = self.prediction(self.projection(torch.cat(rolled)))
        true = self.momentum_projection(self.momentum_encoder(self.inputs.pack(later)))
        distance = 2 - 2 * F.cosine_similarity(predicted, true).view(steps, rows)
        return (distance * (windows.mask.T * windows.weight)).sum() / rows
