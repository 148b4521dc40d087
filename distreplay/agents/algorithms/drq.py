"""DrQ (Kostrikov et al. 2021): SAC whose target and loss are averaged over augmented views."""

import torch

from distreplay.agents.algorithms.drq_settings import ViewSettings
from distreplay.agents.algorithms.sac import SAC
from distreplay.agents.base import Transitions, Update


class DrQ(SAC):
    settings: ViewSettings

    def update(self, batch: Transitions) -> Update:
        rows = len(batch.reward)
        views = self.settings.loss_views
        obs, next_obs = self.inputs.augmented(batch, views, self.settings.target_views)
        with torch.no_grad():
            target = batch.reward + batch.discount * self.next_value(next_obs).view(-1, rows).mean(0)
        features = self.encoder(obs)
        q = self.q(features, torch.cat([batch.action] * views)).view(-1, rows)  # (critics·views, B)
        loss = self.fit_critic(q, target, batch.weight)
        if self.due(self.settings.actor_every):
            self.improve_policy(features[:rows].detach(), batch.weight)
        return self.finish(q, target, loss)
