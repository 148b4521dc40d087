"""Spaces, small agents and random batches for the agents' tests."""

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces

from distreplay.agents.algorithms.registry import ALGORITHMS
from distreplay.agents.base import Transitions, Windows
from distreplay.agents.batch_specs import OfWindows
from distreplay.agents.build import build_agent
from distreplay.agents.networks.settings import EncoderSettings
from distreplay.agents.networks.torsos import BatchNormMLP, ResidualMLP
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space

RECURRENT = {kind.name: kind for kind in ALGORITHMS if kind().recurrence}
SETTINGS = {kind.name: kind for kind in ALGORITHMS if kind.name not in RECURRENT}
ENCODER = EncoderSettings(channels=(4, 4), kernels=(3, 3), strides=(2, 2), latent=8)


def vector(*shape, dtype=np.float32):
    return spaces.Box(-1, 1, shape, dtype)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Case:
    """A small agent, and random batches of its spaces. Batches leave torch's generator alone."""

    def __init__(self, name, obs=None, action=None, seed=0, fitted_prior=None, **options):
        if obs is None:
            obs = image(16, 20, 3) if name in ("drq", "ksl") else vector(5)
        kind = (SETTINGS | RECURRENT)[name]
        if action is None:
            action = spaces.Discrete(3) if kind.action_kind == "discrete" else vector(2)
        self.obs, self.action = Space.of(obs), Space.of(action, "action")
        self.settings = kind(**{"hidden": (16, 16), "encoder": ENCODER, **options})
        self.rng = np.random.default_rng(0)
        torch.manual_seed(seed)
        self.agent = build_agent(self.settings, self.obs, self.action, prior=fitted_prior)

    def draw(self, space, *lead):
        return {path: torch.from_numpy(self._values(leaf, lead)) for path, leaf in space.leaves.items()}

    def batch(self, rows=8):
        reward, discount, weight = torch.from_numpy(self.rng.random((3, rows), np.float32))
        obs, next_obs = self.draw(self.obs, rows), self.draw(self.obs, rows)
        extra = {"running_return": 3 * reward - discount} if self.settings.batch_specs["main"].running_return else {}
        return Transitions(obs, self.actions(rows), reward, next_obs, discount, weight, extra)

    def actions(self, *lead):
        drawn = {path: x.numpy() for path, x in self.draw(self.action, *lead).items()}
        return torch.from_numpy(ActionParts(self.action).join(self.action.nest(drawn), lead))

    def further(self, rows=8):
        """The batches that the agent declares beside its main one, by name."""
        specs = self.settings.batch_specs
        return {name: self._further(spec, rows) for name, spec in specs.items() if name != "main"}

    def update(self):
        return self.agent.update(self.batch(), **self.further())

    def _further(self, spec, rows):
        if isinstance(spec, OfWindows):
            obs = self.draw(self.obs, rows, spec.length + 1)
            action = self.actions(rows, spec.length)
            ones = torch.ones(rows, spec.length)
            return Windows(obs, action, reward=0 * ones, discount=ones, mask=ones.bool(), weight=torch.ones(rows))
        steps = self.batch(rows)
        steps.extra = {"return_to_go": steps.reward * 3, "final_discount": steps.discount}
        steps.final_obs = steps.next_obs
        return steps

    def _values(self, leaf, lead):
        shape = (*lead, *leaf.shape)
        if leaf.dtype.kind == "f":
            return self.rng.uniform(leaf.low, leaf.high, shape).astype(leaf.dtype)
        return self.rng.integers(leaf.low.astype(int), leaf.high.astype(int) + 1, shape).astype(leaf.dtype)


def changed(before, after):
    """The names of the arrays that differ."""
    assert before.keys() == after.keys()
    return {name for name in before if not np.array_equal(before[name], after[name])}


def masked(case, batch):
    if case.settings.batch_specs["main"].bootstrap_mask:
        mask = torch.from_numpy(case.rng.random((len(batch.reward), case.settings.members)) < 0.5)
        batch.extra["mask"] = mask | ~mask.any(1, keepdim=True)
    return batch


def drift(*networks):
    with torch.no_grad():
        for parameter in (p for network in networks for p in network.parameters()):
            parameter.add_(0.3 * torch.randn_like(parameter))


def plain_torso(torso, inputs, by_batch):
    """A torso with norms, one member at a time in torch's own layers. It moves no statistics."""

    def one(member):
        def norm(layer, x, eps):
            scale, bias = layer.scale[member][0], layer.bias[member][0]
            if not isinstance(torso, BatchNormMLP | ResidualMLP):
                return F.layer_norm(x, x.shape[1:], scale, bias)
            running = (None, None) if by_batch else (layer.mean[member][0], layer.variance[member][0])
            return F.batch_norm(x, *running, scale, bias, by_batch, eps=eps)

        def layer(index, x, eps):
            return norm(torso.norms[index], x @ torso.linears[index].weight[member], eps).relu()

        if isinstance(torso, ResidualMLP):
            x = norm(torso.input_norm, inputs, 1e-5) @ torso.embedding.weight[member]
            for index in range(0, len(torso.linears), 2):
                x = x + layer(index + 1, layer(index, x, 1e-5), 1e-5)
            x = F.rms_norm(x, x.shape[1:], torso.final_norm.scale[member][0], 1e-6)
        else:
            x = norm(torso.input_norm, inputs, 1e-3) if isinstance(torso, BatchNormMLP) else inputs
            for index in range(len(torso.linears)):
                x = layer(index, x, 1e-3)
        return x @ torso.weight[member] + torso.bias[member]

    return one(...) if torso.members is None else torch.stack([one(member) for member in range(torso.members)])
