"""TD3 (Fujimoto et al. 2018): twin critics, a smoothed target and a delayed deterministic actor."""

import torch
from torch import Tensor

from distreplay.agents.algorithms.q_agent import ActorCritic
from distreplay.agents.algorithms.td3_settings import TD3Settings
from distreplay.agents.base import Obs, Transitions, Update
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.heads import q_values
from distreplay.core.spaces import Space


class TD3(ActorCritic):
    critic_parts = (*ActorCritic.critic_parts, "target_actor")
    settings: TD3Settings

    def __init__(self, settings: TD3Settings, obs: Space, action: Space) -> None:
        super().__init__(settings, obs, action)
        self.target_actor = self.targets.add(self.actor)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        action = self.actor(self.encoder.actor_features(self.inputs.clean(obs))).tanh_()
        if explore:
            action.add_(torch.randn_like(action), alpha=self.settings.explore_noise)
        return self.actions.to_env(action)

    def update(self, batch: Transitions) -> Update:
        obs, next_obs = self.inputs.augmented(batch)
        target = self.target(batch, next_obs)
        features = self.encoder(obs)
        q = self.q(features, batch.action)
        loss = self.fit_critic(q, target, batch.weight)
        if self.due(self.settings.actor_every):
            self.fit_actor(self.actor_losses(features.detach(), batch.action), batch.weight)
        return self.finish(q, target, loss)

    def actor_losses(self, features: Tensor, taken: Tensor) -> Tensor:
        """Each row's -Q, or with behaviour cloning -α·Q / mean|Q| + (π(s) - a)² (Fujimoto and Gu 2021)."""
        action = self.actor(self.encoder.for_actor(features)).tanh()
        value = self.critic.member(0, torch.cat([features, action], 1)).squeeze(1)
        alpha = self.settings.behaviour_cloning
        if alpha is None:
            return -value
        distance = (action - self.actions.from_env(taken)).square().mean(1)
        self.metrics["loss/cloning"] = distance.detach().mean()
        return distance - value * (alpha / self.team.mean(value.detach().abs().mean()).clamp_(min=1e-8))

    def next_value(self, next_obs: Packed) -> Tensor:
        features = self.target_encoder(next_obs)
        action = self.target_actor(self.encoder.for_actor(features)).tanh_()
        limit = self.settings.target_noise_clip
        noise = torch.randn_like(action).mul_(self.settings.target_noise).clamp_(-limit, limit)
        return q_values(self.target_critic, features, action.add_(noise).clamp_(-1, 1)).amin(0)
