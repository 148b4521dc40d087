"""Recurrent SAC (Ni et al. 2022): the actor has a core of its own, and the critics share another."""

import torch
from torch import Tensor

from distreplay.agents.algorithms.mixed_sac import SoftAgent
from distreplay.agents.algorithms.recurrent_agent import RecurrentAgent, make_core
from distreplay.agents.algorithms.recurrent_settings import RecurrentSACSettings
from distreplay.agents.base import Obs, SequenceBatch, Update
from distreplay.agents.mixed_actions import MixedActions
from distreplay.agents.networks.recurrent import Recurrent
from distreplay.agents.networks.torsos import make_torso
from distreplay.core.spaces import Space


class RecurrentSAC(RecurrentAgent[Recurrent], SoftAgent[Recurrent]):
    """Acting runs the critics' core too, so that a sequence has a stored state for both.

    What only critics see joins their features after the core, and so is in no memory: they learn Q(history, state, a).
    """

    settings: RecurrentSACSettings

    def __init__(self, settings: RecurrentSACSettings, obs: Space, action: Space) -> None:
        actions = MixedActions(action)
        width = 2 * settings.cell_width

        def make_critic(features: int) -> Recurrent:
            shared = self.encoder.actor_width
            core = make_core(settings, shared, actions)
            return Recurrent(core, self.make_critics(settings, width + features - shared, actions))

        super().__init__(settings, obs, actions, make_critic)
        torso = make_torso(settings, width, actions.actor_outputs, hidden=settings.actor_layers)
        self.actor = Recurrent(make_core(settings, self.encoder.actor_width, actions), torso)
        self.optimizers["actor"] = self.adam(self.actor, lr=settings.actor_lr)
        self.sizes = [self.actor.core.state_size, self.critic.core.state_size, actions.width]
        self.memory_size = sum(self.sizes)

    @torch.no_grad()
    def act_recurrent(self, obs: Obs, memory: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        of_actor, of_critic, previous = memory.split(self.sizes, 1)
        step = self.encoder.actor_features(self.inputs.clean(obs))[:, None], previous[:, None]
        out, of_actor = self.actor.core(*step, of_actor)
        memory = torch.cat([of_actor, self.critic.core(*step, of_critic)[1], previous], 1)
        return self.actions.act(self.actor.torso(out[:, 0]), self.actions.legal(obs), explore), memory

    def action_value(self, obs: Obs, action: Tensor, memory: Tensor | None = None) -> Tensor:
        assert memory is not None
        _, of_critic, previous = memory.split(self.sizes, 1)
        out = self.unroll(self.critic, self.encoder(self.inputs.clean(obs))[:, None], previous[:, None], of_critic)
        return self.taken_value(self.critic.torso, out[:, 0], action, self.actions.weights(obs)).mean(0)

    def unroll(self, critic: Recurrent, features: Tensor, previous: Tensor, state: Tensor) -> Tensor:
        """What the critics' torso reads (B, T, ...): the outputs of their core, and the features of critics alone."""
        shared = self.encoder.for_actor(features)
        out, _ = critic.core(shared, previous, state)
        return torch.cat([out, features[..., shared.shape[2] :]], 2) if self.settings.critic_only else out

    def update(self, batch: SequenceBatch) -> Update:  # type: ignore[override]
        rows, steps = batch.mask.shape
        obs, packed, action, previous = self.prepare(batch)
        of_actor, of_critic, _ = batch.memory.split(self.sizes, 1)
        features = self.encoder(packed).view(rows, steps + 1, -1)
        due = self.due(self.settings.actor_every)
        with torch.set_grad_enabled(due):
            shared = self.encoder.for_actor(features.detach())
            out = self.actor.torso(self.actor.core(shared, previous, of_actor)[0].flatten(0, 1))
        with torch.no_grad():
            target_features = self.target_encoder(packed).view(rows, steps + 1, -1)
            later = self.unroll(self.target_critic, target_features, previous, of_critic).flatten(0, 1)
            values = self.soft_value(self.target_critic.torso, later, self.draw(out, obs))
            target = batch.returns(values.view(rows, -1)[:, 1:])
        seen = self.unroll(self.critic, features, previous, of_critic)
        weights = self.actions.weights(obs)
        if weights is not None:
            weights = weights.reshape(-1, rows, steps + 1)[..., :-1].flatten(1)
        q = self.taken_value(self.critic.torso, seen[:, :-1].flatten(0, 1), action, weights).view(-1, rows, steps)
        share = batch.trained * batch.weight[:, None] / self.team.mean(batch.trained.sum().float()).clamp(min=1)
        loss = ((q - target).square().mean(0) * share).sum()
        self.optimizers["critic"].minimize(loss)
        if due:  # on the critics' states from before their step, which saves an unroll
            share = torch.nn.functional.pad(share, (0, 1)).flatten()
            self.improve_policy(self.critic.torso, seen.detach().flatten(0, 1), out, obs, share)
        return self.finish_sequences(batch, q, target, loss)
