"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and dueling (Wang et al. 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.q_agent import QAgent
from distreplay.agents.base import Obs, Transitions, Update, Windows
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.heads import dueling
from distreplay.agents.networks.torsos import Torso, make_torso
from distreplay.agents.settings import action_count
from distreplay.spaces import Space


class DQN(QAgent[Torso]):
    settings: DQNSettings

    def __init__(self, settings: DQNSettings, obs: Space, action: Space) -> None:
        leaf = action.leaves[action.root]
        outputs = action_count(leaf) + settings.dueling
        super().__init__(settings, obs, lambda width: make_torso(settings, width, outputs))
        self.start = int(leaf.low)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        """Return the greedy action, also when exploring: the worker adds the ε-greedy random actions."""
        return self.all_q(self.critic, self.encoder(self.inputs.clean(obs))).argmax(1) + self.start

    def update(self, batch: Transitions, aux: Transitions | Windows | None = None) -> Update:
        obs, next_obs = self.inputs.augmented(batch)
        target = self.target(batch, next_obs)
        q = self.q(self.encoder(obs), batch.action)
        distance = F.huber_loss if self.settings.huber else F.mse_loss
        loss = (distance(q, target[None], reduction="none") * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        return self.finish(q, target, loss)

    def all_q(self, critic: Torso, features: Tensor) -> Tensor:
        """The value (B, actions) of every action."""
        return dueling(critic(features)) if self.settings.dueling else critic(features)

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        return self.all_q(self.critic, features).gather(1, action.long().reshape(-1, 1) - self.start).T

    def next_value(self, next_obs: Packed) -> Tensor:
        q = self.all_q(self.target_critic, self.target_encoder(next_obs))
        if not self.settings.double:
            return q.amax(1)
        best = self.all_q(self.critic, self.encoder(next_obs)).argmax(1, keepdim=True)
        return q.gather(1, best).squeeze(1)
