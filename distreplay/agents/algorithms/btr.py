"""Beyond The Rainbow (Clark et al.): Munchausen IQN with noisy dueling streams, on a residual encoder."""

import torch
from torch import Tensor, nn

from distreplay.agents.algorithms.btr_settings import BTRSettings
from distreplay.agents.algorithms.q_agent import QAgent
from distreplay.agents.base import Obs, Transitions, Update
from distreplay.agents.choices import Choices, only_legal, weighted
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.distributions import ImplicitQuantiles, Quantiles, quantile_loss
from distreplay.agents.networks.layers import ACTIVATIONS, Affine
from distreplay.agents.networks.torsos import make_torso
from distreplay.core.spaces import Space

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
        choices = Choices(action)
        super().__init__(settings, obs, lambda width: Critic(settings, width, choices.total))
        self.choices = choices
        self.fixed = Quantiles(EVALUATION_LEVELS)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        """Return the greedy action: when exploring, under new noise and levels."""
        features = self.critic(self.encoder(self.inputs.clean(obs)))
        head = self.critic.head
        levels = self.levels(features) if explore else self.fixed.levels.expand(features.shape[0], -1)
        q = self.choices.rows(head(features, levels, head.draw(explore)).mean(2))
        return self.choices.to_env(only_legal(q, self.choices.legal(obs)).argmax(1))

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        """Each branch's value (K, B) of its choice, with no noise."""
        features = self.critic(features)
        head = self.critic.head
        quantiles = head(features, self.fixed.levels.expand(len(features), -1), head.draw(False))
        return self.choices.picked(self.choices.rows(quantiles.mean(2)), action)

    def update(self, batch: Transitions) -> Update:
        quantiles, levels, targets = self.compare(batch, *self.inputs.augmented(batch))
        weights = self.choices.weights(batch.obs)
        loss = (weighted(quantile_loss(quantiles, levels, targets).sum(2), weights) * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        update = self.finish(weighted(quantiles.mean(2), weights), targets.mean(1), loss)
        update.td_error = priority(quantiles.detach(), targets, weights)
        return update

    @torch.no_grad()
    def td_error(self, batch: Transitions) -> Tensor:
        quantiles, _, targets = self.compare(batch, self.inputs.clean(batch.obs), self.inputs.clean(batch.next_obs))
        return priority(quantiles, targets, self.choices.weights(batch.obs))

    def branch_weights(self, obs: Obs) -> Tensor | None:
        return self.choices.weights(obs)

    def compare(self, batch: Transitions, obs: Packed, next_obs: Packed) -> tuple[Tensor, Tensor, Tensor]:
        """Each branch's quantiles (K, B, N) of its choice, their levels (B, N), and samples (B, N) of the target."""
        choices = self.choices
        taken = self.choices.index(batch.action)
        features = self.critic(self.encoder(obs))
        weights = self.critic.head.draw(True)
        levels = self.levels(features)
        every = choices.rows(self.critic.head(features, levels, weights))
        quantiles = every.gather(1, taken[:, :, None].expand(-1, 1, levels.shape[1]))
        with torch.no_grad():
            reward = batch.reward[:, None] + self.bonus(features, weights, taken, batch.obs)
            later = self.next_quantiles(next_obs, choices.legal(batch.next_obs), choices.weights(batch.next_obs))
            targets = torch.addcmul(reward, batch.discount[:, None], later)
        return quantiles.view(len(levels), choices.branches, -1).transpose(0, 1), levels, targets

    def bonus(self, features: Tensor, weights: list[Affine], taken: Tensor, obs: Obs) -> Tensor | float:
        """Munchausen's addition (B, 1) to the reward. Of an n-step transition, only the first action earns it."""
        if not self.settings.munchausen:
            return 0.0
        quantiles = self.choices.rows(self.critic.head(features, self.levels(features), weights))
        scaled = self.scaled_log_policy(quantiles, self.choices.legal(obs)).gather(1, taken).clamp_(-1, 0)
        return self.settings.munchausen * self.choices.mean(scaled, self.choices.weights(obs))

    def next_quantiles(self, next_obs: Packed, legal: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Samples (B, N) of the soft value under the target network's own softmax policy, with no double-Q step."""
        features = self.target_critic(self.target_encoder(next_obs))
        head = self.target_critic.head
        quantiles = self.choices.rows(head(features, self.levels(features), head.draw(True)))
        scaled = self.scaled_log_policy(quantiles, legal)
        chances = (scaled / self.settings.softmax_temperature).exp_()
        finite = scaled if legal is None else scaled.masked_fill(~legal, 0)  # as 0·∞ is NaN
        return self.choices.mean((chances[:, :, None] * (quantiles - finite[:, :, None])).sum(1), weights)

    def scaled_log_policy(self, quantiles: Tensor, legal: Tensor | None) -> Tensor:
        """T·log softmax(Q / T) over the legal choices, as rows of `Choices`."""
        temperature = self.settings.softmax_temperature
        return only_legal(quantiles.mean(2) / temperature, legal).log_softmax(1) * temperature

    def levels(self, features: Tensor) -> Tensor:
        return torch.rand(features.shape[0], self.settings.quantiles, device=features.device)


def priority(quantiles: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """|δ| reduced as the loss is: summed over the quantiles, and averaged over the targets and branches."""
    return weighted((targets[:, :, None] - quantiles[:, :, None]).abs_(), weights).mean((0, 2)).sum(1)
