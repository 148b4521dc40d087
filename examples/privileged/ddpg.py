"""An agent from existing parts, whose critic sees more than its actor."""

import torch

from distreplay.agents.parts import BoxActions, QAgent, make_torso


class DDPG(QAgent):
    traceable = True

    def __init__(self, settings, obs, action):
        actions = BoxActions(action.leaves["action"])
        super().__init__(settings, obs, lambda features: make_torso(settings, features + actions.width, 1))
        self.actions = actions
        self.actor = make_torso(settings, self.encoder.actor_width, actions.width)
        self.optimizers["actor"] = self.adam(self.actor)

    def act(self, obs, explore):
        action = self.propose(self.encoder(self.inputs.clean(obs)))
        if explore:
            action = action + 0.3 * torch.randn_like(action)
        return self.actions.to_env(action)

    def update(self, batch):
        obs, next_obs = self.inputs.augmented(batch)
        target = self.target(batch, next_obs)
        features = self.encoder(obs)
        q = self.q(features, batch.action)
        loss = ((q - target).square() * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        features = features.detach()
        self.optimizers["actor"].minimize(-value(self.critic, features, self.propose(features)).mean())
        return self.finish(q, target, loss)

    def propose(self, features):
        return self.actor(self.encoder.for_actor(features)).tanh()

    def q(self, features, action):
        return value(self.critic, features, self.actions.from_env(action))[None]

    def next_value(self, next_obs):
        features = self.target_encoder(next_obs)
        return value(self.target_critic, features, self.propose(features))


def value(critic, features, action):
    return critic(torch.cat([features, action], 1)).squeeze(1)
