"""Envs with the loose types, bad values, wrappers and randomness that users' own envs have."""

import random

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from distreplay import Agent, Update

LOW, HIGH = [0, -1, -3], [1, 1, -1]


class Mission(spaces.Space):
    """Like MiniGrid's MissionSpace: text, in a space that Gymnasium does not know."""

    def sample(self, mask=None):
        return "go"

    def contains(self, x):
        return isinstance(x, str)


class Counter(gymnasium.Env):
    """Counts to 5, and pays 5 a step. `observe` and `pack` shape what it returns."""

    observation_space, action_space = spaces.Box(0, 9, (2,)), spaces.Box(-1, 1, (1,))
    length = 5

    def observe(self):
        return np.full(2, self.count, np.float32)

    def pack(self, value):
        return value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), self.pack(5.0), self.pack(self.count == self.length), self.pack(False), {}


class Told(Counter):
    def __init__(self, space="Text", nest="Dict"):
        parts = {"state": Counter.observation_space, "mission": spaces.Text(9) if space == "Text" else Mission()}
        self.observation_space = spaces.Dict(parts) if nest == "Dict" else spaces.Tuple(parts.values())

    def observe(self):
        parts = {"state": super().observe(), "mission": "g"}
        return parts if isinstance(self.observation_space, spaces.Dict) else tuple(parts.values())


class Boxed(Counter):
    """Every single value comes in an array or a tensor, but for the count at a reset."""

    observation_space = spaces.Dict(
        count=spaces.Discrete(6), odd=spaces.Box(0, 1, (2,), bool), twice=spaces.Box(0, 10, (1,), np.int32)
    )

    def __init__(self, kind="array"):
        self.kind = kind

    def pack(self, value):
        if self.kind == "array":
            return np.array([value])
        return torch.tensor([value], requires_grad=isinstance(value, float))

    def observe(self):
        count = self.count
        return {"count": count and self.pack(count), "odd": [count % 2, 0], "twice": self.pack(2.0 * count)[0]}


class Dials(Counter):
    """Takes whole numbers or booleans. It observes the last action, and pays its sum."""

    observation_space = spaces.Box(-3, 1, (3,), np.int64)

    def __init__(self, switches=False):
        self.action_space = spaces.Box(0, 1, (3,), bool) if switches else spaces.Box(*np.array([LOW, HIGH]), dtype=int)

    def observe(self):
        return np.zeros(3, int)

    def step(self, action):
        assert action in self.action_space
        return action.astype(int), action.sum(), *super().step(action)[2:]


class Constant(Agent):
    """Always chooses the same floats."""

    def __init__(self, settings, obs, action, value):
        super().__init__()
        self.value = torch.nn.Buffer(torch.tensor(value))

    def act(self, obs, explore):
        return self.value.expand(len(obs["obs"]), -1)

    def update(self, batch):
        return Update(batch.reward.abs(), {})


def nearly(env):
    return lambda obs: [0.9, -0.6, -1.9]


FAULTS = {
    "reward-none": lambda r: (r[0], None, *r[2:]),
    "reward-text": lambda r: (r[0], "1.5", *r[2:]),
    "reward-two": lambda r: (r[0], np.ones(2), *r[2:]),
    "reward-huge": lambda r: (r[0], 1e300, *r[2:]),
    "reward-nan": lambda r: (r[0], np.nan, *r[2:]),
    "terminated-text": lambda r: (*r[:2], "no", *r[3:]),
    "terminated-two": lambda r: (*r[:2], np.zeros(2, bool), *r[3:]),
    "truncated-none": lambda r: (*r[:3], None, r[4]),
    "truncated-nan": lambda r: (*r[:3], np.nan, r[4]),
    "info-none": lambda r: (*r[:-1], None),
    "is_success-text": lambda r: (*r[:-1], {"is_success": "False"}),
    "cost-missing": lambda r: (*r[:-1], {}),
    "cost-nan": lambda r: (*r[:-1], {"cost": np.nan}),
    "obs-none": lambda r: (None, *r[1:]),
    "obs-text": lambda r: (["a", "b"], *r[1:]),
    "obs-ragged": lambda r: ([1, [2, 3]], *r[1:]),
    "obs-short": lambda r: (r[0][:1], *r[1:]),
    "obs-huge": lambda r: (np.full(2, 1e300), *r[1:]),
    "obs-negative": lambda r: (-r[0], *r[1:]),
    "values-fewer": lambda r: r[:-1],
    "NoneType-alone": lambda r: None,
}


class Faulty(Counter):
    """Returns one of `FAULTS` in episode number `episode`: from its reset, or else from its third step."""

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, fault, in_reset=False, episode=30):
        self.fault, self.at, self.episodes = FAULTS[fault], (episode, 0 if in_reset else 3), 0

    def observe(self):
        return super().observe() / 5

    def spoil(self, result):
        return self.fault(result) if (self.episodes, self.count) == self.at else result

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return self.spoil(super().reset(seed=seed))

    def step(self, action):
        return self.spoil((*super().step(action)[:4], {"cost": 1.0}))


class Global(Counter):
    """Draws from the global generators as it is built, at each reset and at each step."""

    def __init__(self):
        self.offset = random.random()

    def observe(self):
        return np.array([random.random(), np.random.random()], np.float32)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.offset + obs.sum() + np.random.randn() + torch.rand(()), *rest


class SeedsItself(Global):
    def __init__(self):
        random.seed(0), np.random.seed(0)
        super().__init__()


class SeedsTorch(gymnasium.Wrapper):
    """Seeds all of torch's generators at each reset, as simulators on a GPU do."""

    def reset(self, **options):
        torch.manual_seed(0)
        return self.env.reset(**options)


class GoalsSeedTorch(gymnasium.Wrapper):
    """Seeds torch whenever it is asked for goals, as one that finds them by a seeded reset does."""

    def sample_goals(self, n):
        torch.manual_seed(0)
        return self.env.unwrapped.sample_goals(n)


class NoGradients(gymnasium.Wrapper):
    """Turns torch's gradients off for good, as a simulator's script may."""

    def step(self, action):
        torch.set_grad_enabled(False)
        return self.env.step(action)


class Logging(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {**info, "paid": float(reward)}


class Centred(gymnasium.ObservationWrapper):
    total = seen = 0

    def observation(self, obs):
        self.total, self.seen = self.total + obs, self.seen + 1
        return obs - self.total / self.seen


class Noisy(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs + np.random.default_rng().random()


class SeededNoise(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rng = np.random.default_rng(0)

    def observation(self, obs):
        return obs + self.rng.random()


class ScaledByMean(gymnasium.RewardWrapper):
    total = seen = 1

    def reward(self, reward):
        self.total, self.seen = self.total + abs(reward), self.seen + 1
        return reward * self.seen / self.total


def one(obs, action, next_obs, reward, info):
    return 1


gymnasium.register("Faulty-v0", Faulty, max_episode_steps=9)
