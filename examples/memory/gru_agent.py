"""A recurrent agent of your own: Q-learning on a GRU, for a vector observation and a Discrete action."""

import torch

from distreplay import Agent, Update
from distreplay.agents.parts import TargetNetworks


class Network(torch.nn.Module):
    def __init__(self, inputs, width, choices):
        super().__init__()
        self.gru, self.head = torch.nn.GRU(inputs, width, batch_first=True), torch.nn.Linear(width, choices)

    def forward(self, obs, memory):
        out, memory = self.gru(obs.float(), memory[None])
        return self.head(out), memory[0]


class GRUAgent(Agent):
    learner_only = ("target",)

    def __init__(self, settings, obs, action):
        super().__init__()
        self.memory_size, self.tau = settings.hidden[0], settings.tau
        self.network = Network(obs.leaves["obs"].shape[0], self.memory_size, int(action.leaves["action"].high) + 1)
        self.targets = TargetNetworks()
        self.target = self.targets.add(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), settings.lr)

    def act_recurrent(self, obs, memory, explore):
        q, memory = self.network(obs["obs"][:, None], memory)
        return q[:, 0].argmax(1), memory

    def update(self, batch):
        with torch.no_grad():
            target = batch.returns(self.target(batch.obs["obs"], batch.memory)[0][:, 1:].amax(2))
        q = self.network(batch.obs["obs"], batch.memory)[0][:, :-1].gather(2, batch.action[..., None])[..., 0]
        error = (q - target) * batch.trained
        loss = (error.square().sum(1) * batch.weight).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.targets.move(self.tau)
        return Update(error.detach().abs(), {"loss/critic": loss.detach()})
