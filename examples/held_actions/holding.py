"""An actor with a state of its own: Q-learning that chooses an action, and for how many steps to hold it.

Q(s, a, k) is the value of taking `a` for k steps and then choosing again. Each choice costs a little, so the agent
learns to hold an action for as long as that does no harm. One stored step trains every k:

    Q(s, a, k) = r + γ Q(s′, a, k − 1)            Q(s, a, 1) = r + γ (max Q(s′) − cost)
"""

import torch

from distreplay.agents.parts import QAgent, make_torso


class HoldingAgent(QAgent):
    traceable = True
    memory_size = 2  # the action, and for how many more steps it holds

    def __init__(self, settings, obs, action, longest=16, cost=0.1, epsilon=0.1):
        choices = int(action.leaves["action"].high) + 1
        super().__init__(settings, obs, lambda features: make_torso(settings, features, choices * longest))
        self.longest = longest
        self.cost = cost
        self.epsilon = epsilon

    def act_recurrent(self, obs, memory, explore):
        q = self.critic(self.encoder(self.inputs.clean(obs)))
        if explore:  # a random action for a random time, which goes much further than one at each step
            q = torch.where(torch.rand_like(q[:, :1]) < self.epsilon, torch.rand_like(q), q)
        best = q.argmax(1)
        chosen = torch.stack([best // self.longest, best % self.longest + 1], 1).float()
        action, steps_left = torch.where(memory[:, 1:] > 0, memory, chosen).unbind(1)
        return action.long(), torch.stack([action, steps_left - 1], 1)

    def update(self, batch):
        obs, next_obs = self.inputs.augmented(batch)
        with torch.no_grad():
            next_q = self.target_critic(self.target_encoder(next_obs))
            best = self.critic(self.encoder(next_obs)).argmax(1, keepdim=True)
            choosing = next_q.gather(1, best) - self.cost
            holding = self.by_hold(next_q, batch.action)[:, :-1]
            target = batch.reward[:, None] + batch.discount[:, None] * torch.cat([choosing, holding], 1)
        q = self.by_hold(self.critic(self.encoder(obs)), batch.action)
        loss = (torch.nn.functional.huber_loss(q, target, reduction="none").mean(1) * batch.weight).mean()
        self.optimizers["critic"].minimize(loss)
        return self.finish(q.T, target.T, loss)

    def by_hold(self, q, action):
        """The values (B, longest) of holding each row's action."""
        return q.view(len(q), -1, self.longest).take_along_dim(action.view(-1, 1, 1), 1)[:, 0]
