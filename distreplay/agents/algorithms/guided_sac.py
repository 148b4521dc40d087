"""SAC with self-imitation (Oh et al. 2018), a state-free action prior (Bagatella et al. 2022), or both."""

import math

import torch
from torch import Tensor, nn

from distreplay.agents.actions import BoxActions
from distreplay.agents.algorithms.sac import SAC
from distreplay.agents.algorithms.sac_settings import PriorSettings, SACSettings, SelfImitationSettings
from distreplay.agents.base import Obs, Transitions, Update
from distreplay.agents.inputs import Packed
from distreplay.agents.networks.heads import gaussian, q_values, squashed_log_prob
from distreplay.agents.networks.torsos import MLP
from distreplay.agents.prior.file import Prior
from distreplay.agents.prior.flow import Flow
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space


class Mixture(nn.Module):
    """An action prior, and the learned chance λ(s) of exploring with it."""

    def __init__(self, settings: PriorSettings, features: int, action: Space, prior: Prior | None) -> None:
        super().__init__()
        self.path = settings.path
        self.actions = BoxActions(action.leaves[action.root])
        self.logit = MLP(features, settings.hidden, 1)
        self.logit.start_at(math.log(settings.mixing / (1 - settings.mixing)))
        # Until a reward is seen, the policy only exploits the critic's errors, and would always look better.
        self.rewarded = nn.Buffer(torch.zeros(()))
        if prior is not None:
            prior.check(action)
        self.flow = None if prior is None else Flow.frozen(prior)

    def weight(self, features: Tensor) -> Tensor:
        """The probability λ (B,) of taking the prior's action in each state."""
        return self.logit(features).squeeze(1).sigmoid()

    def observe_reward(self, reward: Tensor) -> None:
        """Record whether any reward has been seen. λ is trained only after that."""
        self.rewarded.add_(reward.any()).clamp_(max=1)

    @torch.no_grad()
    def draw(self, past_actions: Tensor | None, rows: int) -> Tensor:
        """Sample the prior's actions (rows, A) in -1..1, given past actions in the env's own scale."""
        flow = self.flow
        actions = self.actions
        if flow is None:
            raise InputError(
                f"This agent was built without its prior, so it can only be evaluated. To explore or learn, "
                f"pass read_prior({str(self.path)!r}) to build_agent."
            )
        shape = (rows, flow.history, *actions.shape)
        if past_actions is None or past_actions.shape != shape:
            found = None if past_actions is None else tuple(past_actions.shape)
            raise InputError(f"The prior {self.path} needs past_actions of shape {shape}, not {found}.")
        return flow.sample(actions.from_env(past_actions.flatten(0, 1)).view(rows, -1))


class GuidedSAC(SAC):
    unsaved = ("mixture.flow.",)
    settings: SACSettings

    def __init__(self, settings: SACSettings, obs: Space, action: Space, prior: Prior | None) -> None:
        super().__init__(settings, obs, action)
        self.mixture: Mixture | None = None
        if settings.prior:
            self.mixture = Mixture(settings.prior, self.encoder.actor_width, action, prior)
            self.optimizers["mixing"] = self.adam(self.mixture, lr=settings.prior.lr)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        mixture = self.mixture
        if mixture is None or not explore:
            return super().act(obs, explore)
        features = self.encoder.actor_features(self.inputs.clean(obs))
        action = mixture.draw(past_actions, len(features))
        from_prior = torch.rand(len(features), device=features.device) < mixture.weight(features)
        if not (from_prior.is_cpu and from_prior.all()):  # asking a GPU would wait for it
            action = action.where(from_prior[:, None], self.propose(features, explore))
        return self.actions.to_env(action)

    def update(self, batch: Transitions, self_imitation: Transitions | None = None) -> Update:
        mixture = self.mixture
        imitation = self.settings.self_imitation
        rows = len(batch.reward)
        drawn = mixture.draw(batch.needed("past_actions", "agent.prior"), rows) if mixture else None
        advantage, critic_loss, actor_loss = self.imitate(imitation, self_imitation) if imitation else (None,) * 3

        obs, next_obs = self.inputs.augmented(batch)
        target = self.target(batch, next_obs)
        features = self.encoder(obs)
        q = self.q(features, batch.action)
        loss = self.fit_critic(q, target, batch.weight, critic_loss)
        if mixture:
            mixture.observe_reward(self.team.mean(batch.reward.abs().sum()))
        if self.due(self.settings.actor_every):
            features = features.detach()
            value = self.improve_policy(features, batch.weight, actor_loss)
            if mixture and drawn is not None:
                with torch.no_grad():
                    gain = q_values(self.critic, features, drawn).amin(0) - value
                self.fit_mixing(mixture, features, gain * batch.weight)
        update = self.finish(q, target, loss)
        if advantage is not None:
            update.priorities["self_imitation"] = advantage
        return update

    def next_value(self, next_obs: Packed) -> Tensor:
        """With self-imitation, values leave the entropy out, as the returns that they are compared with have none."""
        if not self.settings.self_imitation:
            return super().next_value(next_obs)
        action, _ = self.sample(self.encoder.actor_features(next_obs))
        return q_values(self.target_critic, self.target_encoder(next_obs), action).amin(0)

    def imitate(self, settings: SelfImitationSettings, steps: Transitions | None) -> tuple[Tensor, Tensor, Tensor]:
        """The advantage (B,) of each of these steps, and the losses of the critics and the actor."""
        user = "agent.self_imitation"
        if steps is None or steps.final_obs is None:
            raise InputError(f"{user} needs a second batch, of Transitions with final_obs.")
        with torch.no_grad():
            beyond = steps.needed("final_discount", user) * self.next_value(self.inputs.clean(steps.final_obs))
            achieved = (steps.needed("return_to_go", user) + beyond).float()
        features = self.encoder(self.inputs.pack([self.inputs.augment(steps.obs)]))
        action = self.actions.from_env(steps.action)
        shortfall = (achieved - q_values(self.critic, features, action)).relu()  # (critics, B)
        advantage = shortfall.detach().mean(0)
        log_prob = squashed_log_prob(*gaussian(self.actor(self.encoder.for_actor(features.detach()))), action)
        critic_loss = (shortfall.square() * steps.weight).mean() * (settings.critic_weight / 2)
        actor_loss = (log_prob * (advantage * steps.weight)).mean() * -settings.actor_weight
        self.metrics["loss/imitation_critic"] = critic_loss.detach()
        self.metrics["loss/imitation_actor"] = actor_loss.detach()
        self.metrics["agent/advantage"] = advantage.mean()
        return advantage, critic_loss, actor_loss

    def fit_mixing(self, mixture: Mixture, features: Tensor, gain: Tensor) -> None:
        """Raise λ·Q(s, prior's action) + (1 - λ)·Q(s, policy's action). `gain` is the first Q minus the second."""
        weight = mixture.weight(self.encoder.for_actor(features))
        self.optimizers["mixing"].minimize(-(weight * gain).mean() * mixture.rewarded)
        self.metrics["agent/mixing"] = weight.detach().mean()
