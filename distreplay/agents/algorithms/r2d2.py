"""R2D2 (Kapturowski et al. 2019): double, dueling DQN with a recurrent core and rescaled values."""

import torch
from torch import Tensor

from distreplay.agents.algorithms.recurrent_agent import RecurrentAgent, Unrolled, make_core
from distreplay.agents.algorithms.recurrent_settings import R2D2Settings
from distreplay.agents.base import Obs, SequenceBatch, Update
from distreplay.agents.choices import Choices, only_legal, weighted
from distreplay.agents.mixed_actions import MixedActions
from distreplay.agents.networks.recurrent import Recurrent
from distreplay.agents.networks.torsos import make_torso
from distreplay.core.spaces import Space

EPSILON = 1e-3  # the slope that keeps the rescaling's inverse smooth


class R2D2(RecurrentAgent[Recurrent]):
    """Values, and so `agent/q` and the priorities, are rescaled."""

    settings: R2D2Settings

    def __init__(self, settings: R2D2Settings, obs: Space, action: Space) -> None:
        actions = MixedActions(action)

        def make_critic(features: int) -> Recurrent:
            torso = make_torso(settings, 2 * settings.cell_width, 1 + actions.width)
            return Recurrent(make_core(settings, features, actions), torso)

        super().__init__(settings, obs, make_critic)
        self.actions = actions
        self.choices = Choices(action)
        self.memory_size = self.critic.core.state_size + actions.width

    @torch.no_grad()
    def act_recurrent(self, obs: Obs, memory: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Return the greedy action, also when exploring: the worker adds the ε-greedy random actions."""
        q, memory = self.step(obs, memory)
        return self.choices.to_env(only_legal(q, self.choices.legal(obs)).argmax(1)), memory

    def action_value(self, obs: Obs, action: Tensor, memory: Tensor | None = None) -> Tensor:
        assert memory is not None
        q = weighted(self.choices.picked(self.step(obs, memory)[0], action), self.choices.weights(obs)).mean(0)
        return unsquash(q).float() if self.settings.rescale else q

    def step(self, obs: Obs, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The values of all choices after one observation, as rows of `Choices`, and the memory then."""
        state, previous = memory.split([self.critic.core.state_size, self.actions.width], 1)
        out, state = self.critic.core(self.encoder(self.inputs.clean(obs))[:, None], previous[:, None], state)
        return self.choices.dueling(self.critic.torso(out[:, 0])), torch.cat([state, previous], 1)

    def update(self, batch: SequenceBatch) -> Update:  # type: ignore[override]
        rows, steps = batch.mask.shape
        unrolled = self.prepare(batch)
        choices = self.choices
        weights = choices.weights(unrolled.obs)
        every = self.unroll(self.critic, self.encoder(unrolled.packed), unrolled, batch.memory)
        with torch.no_grad():
            later = self.unroll(self.target_critic, self.target_encoder(unrolled.packed), unrolled, batch.memory)
            best = only_legal(every, choices.legal(unrolled.obs)).argmax(1, keepdim=True)
            values = choices.mean(later.gather(1, best), weights).view(rows, -1)[:, 1:]
            target = squash(batch.returns(unsquash(values))).float() if self.settings.rescale else batch.returns(values)
        acted = every.view(rows, steps + 1, -1, choices.width)[:, :-1].flatten(0, 2)
        q = choices.picked(acted, unrolled.action).reshape(-1, rows, steps)
        squares = (q - target).square()
        if weights is not None:
            weights = weights.reshape(-1, rows, steps + 1)[..., :-1]
            squares, q, target = squares * weights, q * weights, target * weights
        loss = ((squares.mean(0) * batch.trained).sum(1) * batch.weight).mean() / 2
        self.optimizers["critic"].minimize(loss)
        return self.finish_sequences(batch, q, target, loss)

    def unroll(self, critic: Recurrent, features: Tensor, unrolled: Unrolled, memory: Tensor) -> Tensor:
        """The values of all choices after each observation, as rows of `Choices`."""
        features = features.view(*unrolled.previous.shape[:2], -1)
        out, _ = critic.core(features, unrolled.previous, memory[:, : critic.core.state_size])
        return self.choices.dueling(critic.torso(out.flatten(0, 1)))


def squash(x: Tensor) -> Tensor:
    """h(x) of Pohlen et al. (2018)."""
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + EPSILON * x


def unsquash(x: Tensor) -> Tensor:
    """The inverse of `squash`, in float64: in float32 its subtraction would lose small values."""
    x = x.double()
    return x.sign() * ((((1 + 4 * EPSILON * (x.abs() + 1 + EPSILON)).sqrt() - 1) / (2 * EPSILON)).square() - 1)
