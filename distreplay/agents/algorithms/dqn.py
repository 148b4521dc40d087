"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and dueling (Wang et al. 2016).

Several branches of choices share one value and one target (Tavakoli et al. 2018).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.q_agent import QAgent
from distreplay.agents.base import Obs, Transitions, Update
from distreplay.agents.choices import Choices, only_legal, weighted
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.torsos import Torso, make_torso
from distreplay.core.spaces import Space


class DQN(QAgent[Torso]):
    settings: DQNSettings

    def __init__(self, settings: DQNSettings, obs: Space, action: Space) -> None:
        choices = Choices(action)
        super().__init__(settings, obs, lambda width: make_torso(settings, width, choices.total + settings.dueling))
        self.choices = choices

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        """Return the greedy action, also when exploring: the worker adds the ε-greedy random actions."""
        q = self.all_q(self.critic, self.encoder(self.inputs.clean(obs)))
        return self.choices.to_env(only_legal(q, self.choices.legal(obs)).argmax(1))

    def update(self, batch: Transitions) -> Update:
        obs, next_obs = self.inputs.augmented(batch)
        target = self.target(batch, next_obs)
        q = self.q(self.encoder(obs), batch.action)
        distance = F.huber_loss if self.settings.huber else F.mse_loss
        weights = self.choices.weights(batch.obs)
        target = target.expand_as(q)
        loss = (weighted(distance(q, target, reduction="none"), weights) * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        return self.finish(weighted(q, weights), weighted(target, weights), loss)

    def branch_weights(self, obs: Obs) -> Tensor | None:
        return self.choices.weights(obs)

    def all_q(self, critic: Torso, features: Tensor) -> Tensor:
        """The value of every choice, as rows of `Choices`."""
        return (self.choices.dueling if self.settings.dueling else self.choices.rows)(critic(features))

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        """Each branch's value (K, B) of its choice."""
        return self.choices.picked(self.all_q(self.critic, features), action)

    @torch.no_grad()
    def target(self, batch: Transitions, next_obs: Packed) -> Tensor:
        value = self.next_value(next_obs, self.choices.legal(batch.next_obs), self.choices.weights(batch.next_obs))
        return torch.addcmul(batch.reward, batch.discount, value)

    def next_value(self, next_obs: Packed, legal: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        q = self.all_q(self.target_critic, self.target_encoder(next_obs))
        if not self.settings.double:
            return self.choices.mean(only_legal(q, legal).amax(1), weights)
        best = only_legal(self.all_q(self.critic, self.encoder(next_obs)), legal).argmax(1, keepdim=True)
        return self.choices.mean(q.gather(1, best).squeeze(1), weights)
