"""Beyond The Rainbow (Clark et al.): Munchausen IQN with noisy dueling streams, on a residual encoder."""

import torch
from torch import Tensor, nn

from distreplay.agents.algorithms.btr_settings import BTRSettings
from distreplay.agents.algorithms.q_agent import QAgent
from distreplay.agents.base import Obs, Transitions, Update, Windows
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.distributions import ImplicitQuantiles, Quantiles, quantile_loss
from distreplay.agents.networks.layers import ACTIVATIONS, Affine
from distreplay.agents.networks.torsos import make_torso
from distreplay.agents.settings import action_count
from distreplay.spaces import Space

EVALUATION_LEVELS = 32  # fixed ones, so that a saved policy is deterministic


class Critic(nn.Module):
    """Any shared hidden layers, then the head."""

    def __init__(self, settings: BTRSettings, features: int, actions: int) -> None:
        super().__init__()
        *shared, width, stream = features, *settings.hidden
        self.activation = settings.activation
        self.torso = make_torso(settings, features, width, hidden=shared[1:]) if shared else None
        self.head = ImplicitQuantiles(width, stream, actions, settings.noise, settings.activation)

    def forward(self, features: Tensor) -> Tensor:
        """The features that the head takes."""
        return features if self.torso is None else ACTIVATIONS[self.activation](self.torso(features))


class BTR(QAgent[Critic]):
    settings: BTRSettings

    def __init__(self, settings: BTRSettings, obs: Space, action: Space) -> None:
        leaf = action.leaves[action.root]
        super().__init__(settings, obs, lambda width: Critic(settings, width, action_count(leaf)))
        self.start = int(leaf.low)
        self.fixed = Quantiles(EVALUATION_LEVELS)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        """Return the greedy action: when exploring, under new noise and levels."""
        features, head = self.critic(self.encoder(self.inputs.clean(obs))), self.critic.head
        levels = self.levels(features) if explore else self.fixed.levels.expand(len(features), -1)
        return head(features, levels, head.draw(explore)).mean(2).argmax(1) + self.start

    def update(self, batch: Transitions, aux: Transitions | Windows | None = None) -> Update:
        quantiles, levels, targets = self.compare(batch, *self.inputs.augmented(batch))
        loss = (quantile_loss(quantiles, levels, targets).sum(1) * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        update = self.finish(quantiles.mean(1)[None], targets.mean(1), loss)
        update.td_error = priority(quantiles.detach(), targets)
        return update

    @torch.no_grad()
    def td_error(self, batch: Transitions) -> Tensor:
        quantiles, _, targets = self.compare(batch, self.inputs.clean(batch.obs), self.inputs.clean(batch.next_obs))
        return priority(quantiles, targets)

    def compare(self, batch: Transitions, obs: Packed, next_obs: Packed) -> tuple[Tensor, Tensor, Tensor]:
        """The quantiles of the actions taken, their levels, and samples of their targets: each (B, N)."""
        taken = batch.action.long().reshape(-1, 1) - self.start
        features, weights = self.critic(self.encoder(obs)), self.critic.head.draw(True)
        levels = self.levels(features)
        every = self.critic.head(features, levels, weights)
        quantiles = every.gather(1, taken[:, :, None].expand(-1, 1, levels.shape[1]))[:, 0]
        with torch.no_grad():
            reward = batch.reward[:, None] + self.bonus(features, weights, taken)
            return quantiles, levels, torch.addcmul(reward, batch.discount[:, None], self.next_quantiles(next_obs))

    def bonus(self, features: Tensor, weights: list[Affine], taken: Tensor) -> Tensor | float:
        """Munchausen's addition (B, 1) to the reward. Of an n-step transition, only the first action earns it."""
        if not self.settings.munchausen:
            return 0.0
        scaled = self.scaled_log_policy(self.critic.head(features, self.levels(features), weights))
        return self.settings.munchausen * scaled.gather(1, taken).clamp_(-1, 0)

    def next_quantiles(self, next_obs: Packed) -> Tensor:
        """Samples (B, N) of the soft value under the target network's own softmax policy, with no double-Q step."""
        features, head = self.target_critic(self.target_encoder(next_obs)), self.target_critic.head
        quantiles = head(features, self.levels(features), head.draw(True))
        scaled = self.scaled_log_policy(quantiles)[:, :, None]
        return ((scaled / self.settings.softmax_temperature).exp_() * (quantiles - scaled)).sum(1)

    def scaled_log_policy(self, quantiles: Tensor) -> Tensor:
        """T·log softmax(Q / T), as (B, actions)."""
        temperature = self.settings.softmax_temperature
        return (quantiles.mean(2) / temperature).log_softmax(1) * temperature

    def levels(self, features: Tensor) -> Tensor:
        return torch.rand(len(features), self.settings.quantiles, device=features.device)


def priority(quantiles: Tensor, targets: Tensor) -> Tensor:
    """|δ| reduced as the loss is: summed over the quantiles, and averaged over the targets."""
    return (targets[:, :, None] - quantiles[:, None]).abs_().mean(1).sum(1)
