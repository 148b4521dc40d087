"""A goal env, and wrappers and faults that make its goal functions disagree with it."""

import gymnasium
import numpy as np
from gymnasium import spaces

RADIUS = 0.05


class Reach(gymnasium.Env):
    """A point in a square, with a reward of 0 within RADIUS of the goal, else −1, or with `dense` minus the distance.

    From episode `easy_from` on, the third step lands on the goal, which random steps never reach.
    `scale`, `bonus`, `crash` and `ends` change its rewards and ends without the knowledge of its functions.
    A crash happens at step `crash_at` of the env's life.
    """

    def __init__(self, easy_from=None, dense=False, scale=1, bonus=0, crash=0, crash_at=0, ends=None, says_ends=False):
        point = spaces.Box(-9, 9, (2,))
        self.observation_space = spaces.Dict(achieved_goal=point, desired_goal=point)
        self.action_space = spaces.Box(-1, 1, (2,))
        self.easy_from, self.dense, self.scale, self.bonus = easy_from, dense, scale, bonus
        self.crash, self.crash_at, self.says_ends = crash, crash_at, says_ends
        self.ends = says_ends if ends is None else ends
        self.episodes = self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(0, 0.2, (2, 2)) + np.array([[0], [0.7]])
        self.episodes, self.steps = self.episodes + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.steps, self.total = self.steps + 1, self.total + 1
        lands = self.easy_from is not None and self.episodes >= self.easy_from and self.steps == 3
        self.position = self.goal.copy() if lands else self.position + 0.06 * np.float64(action)
        distance = np.linalg.norm(self.position - self.goal)
        reached = bool(distance < RADIUS)
        reward = self.scale * (-distance if self.dense else reached - 1) + self.bonus * reached
        reward -= self.crash * (self.total == self.crash_at)
        return self.observe(), reward, self.ends and reached, self.steps == 5, {"is_success": reached, "effort": 0.25}

    def compute_reward(self, achieved, desired, info):
        distance = np.linalg.norm(achieved - desired, axis=-1)
        return -distance if self.dense else (distance < RADIUS) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return self.says_ends & (np.linalg.norm(achieved - desired, axis=-1) < RADIUS)

    def observe(self):
        return {"achieved_goal": np.float32(self.position), "desired_goal": np.float32(self.goal)}


class Units(gymnasium.ObservationWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def observation(self, obs):
        return {key: value * np.float32(self.factor) for key, value in obs.items()}


class UnitsUndone(Units):
    def compute_reward(self, achieved, desired, info):
        return self.unwrapped.compute_reward(achieved / self.factor, desired / self.factor, info)


class Changed(gymnasium.Wrapper):
    """Adds a `bonus` at the goal and a `cost` of the action, and with `ends` decides whether the goal ends it."""

    def __init__(self, env, bonus=0, cost=0, ends=None):
        super().__init__(env)
        self.bonus, self.cost, self.ends = bonus, cost, ends

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward += self.bonus * info["is_success"] - self.cost * np.square(action).sum()
        return obs, reward, terminated if self.ends is None else self.ends and info["is_success"], truncated, info


def from_success(obs, action, next_obs, reward, info):
    return info["is_success"] - 1.0


class Blind(Reach):
    """Its reward function ignores the goal that it is given."""

    def compute_reward(self, achieved, desired, info):
        return info["is_success"] - 1.0


class Crashing(Reach):
    def __init__(self):
        super().__init__(crash=5, crash_at=600)


def with_bonus():
    return Changed(Reach(), bonus=10)


class KeepsGoal(gymnasium.Wrapper):
    """Pays the env's own reward, for the goal that it saw at the reset."""

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.kept = obs["desired_goal"].copy()
        return obs, info

    def step(self, action):
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, self.unwrapped.compute_reward(obs["achieved_goal"], self.kept, info), terminated, truncated, info
