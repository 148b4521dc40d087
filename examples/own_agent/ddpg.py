"""An agent of your own: DDPG in plain torch. Shards, priorities, checkpoints and metrics come with the run."""

import copy

import torch
from torch import nn

from distreplay import Agent, Update


def mlp(inputs, hidden, outputs):
    layers = []
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class DDPG(Agent):
    critic_parts = ("critic", "target")  # optional: act reads neither, so workers can do without their weights

    def __init__(self, settings, obs, action, noise=0.1):
        super().__init__()
        (states,), (actions,) = obs.leaves["obs"].shape, action.leaves["action"].shape
        self.tau, self.noise = settings.tau, noise
        self.limit = float(action.leaves["action"].high.max())  # for actions from -limit to limit
        self.actor = nn.Sequential(mlp(states, settings.hidden, actions), nn.Tanh())
        self.critic = mlp(states + actions, settings.hidden, 1)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), settings.lr)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), settings.lr)

    def act(self, obs, explore):
        action = self.actor(obs["obs"].float())
        if explore:
            action = (action + self.noise * torch.randn_like(action)).clamp(-1, 1)
        return action * self.limit

    def update(self, batch):
        error = self.error(batch)
        critic_loss = (batch.weight * error**2).mean()
        descend(self.critic_optimizer, critic_loss)
        actor_loss = -value(self.critic, batch.obs, self.act(batch.obs, False)).mean()
        descend(self.actor_optimizer, actor_loss)
        for target, own in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            target.lerp_(own.detach(), self.tau)
        return Update(td_error=error.abs(), metrics={"loss/critic": critic_loss, "loss/actor": actor_loss})

    def td_error(self, batch):
        """Optional: with it, workers give new steps their first priorities."""
        return self.error(batch).abs()

    def error(self, batch):
        with torch.no_grad():
            target = batch.reward + batch.discount * value(self.target, batch.next_obs, self.act(batch.next_obs, False))
        return value(self.critic, batch.obs, batch.action) - target


def value(critic, obs, action):
    return critic(torch.cat([obs["obs"], action], 1).float()).squeeze(1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
