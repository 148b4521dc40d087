"""Batched simulators whose observations say where they are, so that a test can tell every true transition."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv


def length_of(env, episode):
    return 1 + (3 * env + 5 * episode) % 9


def terminates(env, episode):
    return (env + episode) % 3 > 0


class Counter(VectorEnv):
    """Observes (env, episode, step). It returns the same arrays at every call, or with `tensors` the same tensors."""

    single_observation_space, single_action_space = spaces.Box(0, 1e6, (3,)), spaces.Discrete(3)

    def __init__(self, num_envs, mode="NextStep", tensors=False, fault=None, render_mode=None):
        self.num_envs, self.mode, self.tensors, self.fault = num_envs, mode, tensors, fault
        self.metadata = {} if fault == "no-mode" else {"autoreset_mode": AutoresetMode(mode)}
        self.render_mode, self.taken = render_mode, []  # every true step, as (env, episode, step, action)
        self.obs, self.final = np.zeros((2, num_envs, 3), np.float32)
        self.reward, self.cost, self.final_cost = np.zeros((3, num_envs))
        self.terminated, self.truncated = np.zeros((2, num_envs), bool)

    def reset(self, *, seed=None, options=None):
        if options and self.fault != "ignores-mask":
            self.begin(options["reset_mask"])
        else:
            self.obs[:], self.terminated[:], self.truncated[:] = 0, False, False
            self.obs[:, 0] = range(self.num_envs)
        return self.out(self.obs), {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) == self.tensors
        resets = (self.terminated | self.truncated) & (self.mode == "NextStep")
        assert self.mode != "Disabled" or not (self.terminated | self.truncated).any()
        self.taken += [(*map(int, self.obs[i]), int(actions[i])) for i in np.flatnonzero(~resets)]
        self.obs[:, 2] += 1
        env, episode, step = self.obs.T
        ended = step == length_of(env, episode)
        self.terminated[:], self.truncated[:] = ended & terminates(env, episode), ended & ~terminates(env, episode)
        self.reward[:], self.cost[:] = (10 * step + np.asarray(actions)) * ~resets, step
        self.begin(resets)
        actions[:] = 0
        info = {"cost": self.out(self.cost), "is_success": self.out(self.terminated)}
        if self.fault == "nan" and step[-1] == 2:
            self.obs[-1] = np.nan
        if self.mode == "SameStep":
            self.final[:], self.final_cost[:] = np.where(ended[:, None], self.obs, np.nan), self.cost
            self.obs[ended, 1:], self.cost[ended] = self.obs[ended, 1:] * [1, 0] + [1, 0], -1
            info["final_info"] = {**info, "cost": self.out(self.final_cost)}
            if self.fault != "no-final":
                info["final_obs"] = self.out(self.obs if self.fault == "same-array" else self.final)
            if self.fault == "same-rows":
                info["final_obs"] = list(self.out(self.obs))
        return *map(self.out, (self.obs, self.reward, self.terminated, self.truncated)), info

    def render(self):
        return [np.full((8, 8, 3), 20 * step, np.uint8) for step in self.obs[:, 2]]

    def begin(self, mask):
        self.obs[mask, 1:] = self.obs[mask, 1:] * [1, 0] + [1, 0]
        self.terminated[mask] = self.truncated[mask] = False

    def out(self, array):
        return torch.from_numpy(array) if self.tensors else array


class TwoVerdicts(gymnasium.Wrapper):
    """Adds `is_success` to a `success` that is no number."""

    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"success": {"task": True, "grasp": False}, "is_success": True}


class Reusing(gymnasium.Env):
    """Counts to 3 in one array, which it returns at every call."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, False, self.count[0] == 3, {}


def reusing(num_envs, mode):
    return SyncVectorEnv([Reusing] * num_envs, autoreset_mode=mode)


def plain_by_default(num_envs=1):
    return gymnasium.make("CartPole-v1")


def vector_by_default(num_envs=2):
    return Counter(num_envs)


def synced(num_envs, mode):
    """Gymnasium's own vector of a goal env."""
    return SyncVectorEnv([lambda: gymnasium.make("distreplay/BitFlip-v0", bits=4)] * num_envs, autoreset_mode=mode)


class Line(VectorEnv):
    """A goal env in torch: walk to a point on a line, within five steps."""

    single_observation_space = spaces.Dict(
        {key: spaces.Box(-9, 9, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.DISABLED}
        self.at, self.goal, self.steps = torch.zeros(3, num_envs, 1)

    def reset(self, *, seed=None, options=None):
        mask = options["reset_mask"] if options else slice(None)
        self.at[mask], self.steps[mask], self.goal[mask] = 0, 0, torch.randint(1, 4, self.goal[mask].shape).float()
        return self.observe(), {}

    def step(self, actions):
        self.at += actions[:, None] - 1
        self.steps += 1
        reward = self.compute_reward(self.at, self.goal, {})
        return self.observe(), reward, torch.zeros(self.num_envs), self.steps == 5, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -torch.ne(achieved, desired).any(-1).float()

    def observe(self):
        return {"observation": self.steps, "achieved_goal": self.at, "desired_goal": self.goal}


class OnDevice(VectorEnv):
    """Observes (env, calls of `step`) in one tensor. Env i ends after every i+2 steps, and resets in the same step.

    A last observation is half a step on from the next episode's first. `faults` maps a call to the value that env 1
    then gives. With `view`, the last observations are a view of the observation: the `batch`, or its `rows`.
    """

    single_observation_space = spaces.Box(0, 1000, (2,))
    single_action_space = spaces.Box(-1000, 1000, (2,))

    def __init__(self, num_envs, device="cpu", dtype="float32", faults=(), view=None):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.obs = torch.zeros(2, num_envs, dtype=getattr(torch, dtype), device=device).T
        self.faults = {int(call): float(value) for call, value in faults}
        self.view = view

    def reset(self, *, seed=None, options=None):
        self.calls = 0
        return self.observe(), {}

    def step(self, actions):
        assert actions.device == self.obs.device
        self.calls += 1
        obs = self.observe()
        ended = self.calls % (obs[:, 0] + 2) == 0
        last = {None: obs.clone(), "batch": obs[:], "rows": list(obs)}[self.view]
        if not self.view:
            last[:, 1] = self.calls + 0.5
        return obs, torch.ones_like(ended), torch.zeros_like(ended), ended, {"final_obs": last}

    def observe(self):
        self.obs[:, 0] = torch.arange(self.num_envs, device=self.obs.device)
        self.obs[:, 1] = self.calls
        if self.calls in self.faults and self.num_envs > 1:
            self.obs[1, 1] = self.faults[self.calls]
        return self.obs
