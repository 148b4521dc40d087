"""Spaces, small agents and random batches for the agents' tests."""

import numpy as np
import torch
from gymnasium import spaces

from distreplay.agents.algorithms.registry import ALGORITHMS
from distreplay.agents.base import Transitions, Windows
from distreplay.agents.batch_specs import OfWindows
from distreplay.agents.build import build_agent
from distreplay.agents.networks.settings import EncoderSettings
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
