"""TQC (Kuznetsov et al. 2020): SAC with quantile critics, whose pooled targets lose their highest quantiles."""

import torch
from torch import Tensor

from distreplay.agents.algorithms.sac import SAC
from distreplay.agents.algorithms.tqc_settings import TQCSettings
from distreplay.agents.base import Transitions, Update
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.distributions import Quantiles
from distreplay.core.spaces import Space


class TQC(SAC):
    settings: TQCSettings

    def __init__(self, settings: TQCSettings, obs: Space, action: Space) -> None:
        super().__init__(settings, obs, action)
        self.head = Quantiles(settings.quantiles)

    def update(self, batch: Transitions) -> Update:
        obs, next_obs = self.inputs.augmented(batch)
        targets = torch.addcmul(batch.reward[:, None], batch.discount[:, None], self.next_quantiles(next_obs))
        features = self.encoder(obs)
        quantiles = self.critic(torch.cat([features, self.actions.from_env(batch.action)], 1))
        loss = (self.head.loss(quantiles, targets) * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        if self.due(self.settings.actor_every):
            self.improve_policy(features.detach(), batch.weight)
        return self.finish(self.head.value(quantiles), targets.mean(1), loss)

    @torch.no_grad()
    def next_quantiles(self, next_obs: Packed) -> Tensor:
        """The soft values (B, kept) of the lowest of all the target critics' quantiles, in no order."""
        action, log_prob = self.sample(self.encoder.actor_features(next_obs))
        pooled = self.target_critic(torch.cat([self.target_encoder(next_obs), action], 1)).transpose(0, 1).flatten(1)
        kept = self.settings.critics * (self.settings.quantiles - self.settings.drop)
        return pooled.topk(kept, largest=False, sorted=False).values - (self.log_temperature.exp() * log_prob)[:, None]

    def next_value(self, next_obs: Packed) -> Tensor:
        return self.next_quantiles(next_obs).mean(1)

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        return self.head.value(self.critic(torch.cat([features, self.actions.from_env(action)], 1)))

    def actor_value(self, features: Tensor, unit_action: Tensor) -> Tensor:
        return self.head.value(self.critic(torch.cat([features, unit_action], 1), "running")).mean(0)
