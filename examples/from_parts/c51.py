"""An agent from existing parts: dueling C51. It takes any observation, torso and encoder, and a schedule of lr."""

import torch

from distreplay.agents.parts import Categorical, QAgent, dueling, make_torso


class C51(QAgent):
    traceable = True

    def __init__(self, settings, obs, action, atoms=51, low=-10.0, high=10.0):
        leaf = action.leaves["action"]
        choices = int(leaf.high - leaf.low) + 1
        super().__init__(settings, obs, lambda features: make_torso(settings, features, (1 + choices) * atoms))
        self.head = Categorical(atoms, low, high)
        self.first = int(leaf.low)

    def act(self, obs, explore):
        logits = self.logits(self.critic, self.encoder(self.inputs.clean(obs)))
        return self.head.value(logits).argmax(1) + self.first

    def update(self, batch):
        obs, next_obs = self.inputs.augmented(batch)
        with torch.no_grad():
            moved = batch.reward[:, None] + batch.discount[:, None] * self.head.atoms
            target = self.head.project(self.best_next(next_obs).softmax(1), moved)
        logits = pick(self.logits(self.critic, self.encoder(obs)), batch.action - self.first)
        loss = (self.head.loss(logits, target) * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        return self.finish(self.head.value(logits)[None], self.head.mean(target), loss)

    def q(self, features, action):
        """With `next_value`, this gives new steps their first priorities."""
        return self.head.value(pick(self.logits(self.critic, features), action - self.first))[None]

    def next_value(self, next_obs):
        return self.head.value(self.best_next(next_obs))

    def best_next(self, next_obs):
        logits = self.logits(self.target_critic, self.target_encoder(next_obs))
        return pick(logits, self.head.value(logits).argmax(1))

    def logits(self, critic, features):
        """(B, actions, atoms)"""
        return dueling(critic(features).view(len(features), -1, self.head.width))


def pick(logits, action):
    return logits.take_along_dim(action.long().view(-1, 1, 1), 1)[:, 0]
