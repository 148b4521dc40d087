"""Envs that raise on any action that they did not allow, alone and in teams."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

ACTIONS = {
    "discrete": (spaces.Discrete(5, start=2), [5]),
    "multi": (spaces.MultiDiscrete([3, 2]), [3, 2]),
    "binary": (spaces.MultiBinary(2), [2, 2]),
    "mixed": (spaces.Dict(arm=spaces.Box(0, 2, (2,)), grip=spaces.Discrete(3)), [3]),
    "tuple": (spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]), [3, 2]),
}


class Strict(gymnasium.Env):
    """Its observation starts with the step, and then repeats the mask. An episode's last mask allows nothing."""

    def __init__(self, kind="discrete", place="info", key="action_mask", fault=None):
        (self.action_space, self.sizes), self.place, self.key, self.fault = ACTIONS[kind], place, key, fault
        self.observation_space = spaces.Box(0, 9, (1 + sum(self.sizes),))
        if place == "obs":
            mask = spaces.MultiBinary(sum(self.sizes) + (fault == "shape"))
            self.observation_space = spaces.Dict({"state": self.observation_space, key: mask})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.np_random.integers(3, 8)
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        chosen = np.ravel(action["grip"] if isinstance(action, dict) else action) - getattr(
            self.action_space, "start", 0
        )
        is_legal = all(mask[i] for mask, i in zip(self.masks, chosen, strict=True))
        assert is_legal or self.fault == "no first", f"{action} is illegal"
        self.t += 1
        obs, info = self.observe()
        return obs, float(chosen[0]), self.t == self.length, False, info

    def observe(self):
        live = self.t < self.length and (self.fault, self.t) != ("stuck", 2)
        self.masks = [(self.np_random.permutation(n) < max(n // 2, 1)) * np.int8(live) for n in self.sizes]
        flat = np.concatenate(self.masks)
        state, mask = np.float32([self.t, *flat]), np.append(flat, flat[0]) if self.fault == "shape" else flat
        if self.place == "obs":
            return {"state": state, self.key: mask}, {}
        if (self.fault, self.t) == ("missing", 2) or (self.fault == "no last" and not live):
            return state, {}
        if self.place == "method" or (self.fault, self.t) == ("no first", 0):
            return state, {}
        return state, {self.key: tuple(self.masks) if self.place == "pieces" else mask}


class Asked(Strict):
    """Gives its masks as sb3-contrib's envs do, by a method that knows no state after the end."""

    def __init__(self, kind="discrete", fault=None):
        super().__init__(kind, "method", fault=fault)

    def action_masks(self):
        assert self.t < self.length or self.fault == "empty last"
        return np.concatenate(self.masks).astype(bool).tolist()


class Masker(gymnasium.Wrapper):
    """As sb3-contrib's ActionMasker. Its method has a name of its own, and gives a list with a mask for each branch."""

    def valid_moves(self):
        return self.unwrapped.masks


def asked_vector(num_envs, mode, apart=False):
    kind = gymnasium.vector.AsyncVectorEnv if apart else gymnasium.vector.SyncVectorEnv
    return kind([lambda: Asked(fault="empty last")] * num_envs, autoreset_mode=mode)


class VectorMasker(gymnasium.vector.VectorWrapper):
    def action_masks(self):
        return np.array([one.masks[0] for one in self.unwrapped.envs])


class Units(Strict):
    """Each of its branches is absent half the time, and must then take its first choice."""

    def __init__(self, kind="multi", place="info"):
        super().__init__(kind, place)

    def observe(self):
        self.masks = [np.int8(self.np_random.permutation(n) == 0) * self.np_random.integers(2) for n in self.sizes]
        flat = np.concatenate(self.masks)
        self.masks = [mask if mask.any() else np.arange(len(mask)) == 0 for mask in self.masks]
        state = np.float32([self.t, *flat])
        return ({"state": state, self.key: flat}, {}) if self.place == "obs" else (state, {self.key: flat})


class Corridor(gymnasium.Env):
    """A goal env of 5 cells, where a step into the wall is illegal. At the goal it ends, with the mask `last`.

    With `hints`, a step away from the goal is illegal too. With `doors`, so is standing still in half the episodes.
    """

    cell = spaces.Box(0, 4, (1,))
    observation_space = spaces.Dict(observation=cell, achieved_goal=cell, desired_goal=cell)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, last="true", hints=False, doors=False):
        self.last, self.hints, self.doors = last, hints, doors

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.permutation(5)[:2]
        self.may_stay = not self.doors or self.np_random.random() < 0.5
        return self.observe(), {"action_mask": self.mask()}

    def step(self, action):
        assert self.mask()[action + 1]
        self.place += action
        arrived = self.place == self.goal
        info = {"action_mask": self.mask() * (self.last == "true" or not arrived)}
        return self.observe(), arrived - 1.0, arrived, False, {} if arrived and self.last == "none" else info

    def mask(self):
        low, high = (self.goal, self.goal) if self.hints else (0, 4)
        return np.int8([self.place > low, self.may_stay, self.place < high])

    def observe(self):
        place = np.float32([self.place])
        return {"observation": place, "achieved_goal": place, "desired_goal": np.float32([self.goal])}

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


def strict_vector(num_envs, mode, **options):
    return gymnasium.vector.SyncVectorEnv([lambda: Strict(**options)] * num_envs, autoreset_mode=mode)


def without_final_info(num_envs):
    env = gymnasium.vector.SyncVectorEnv([lambda: TimeLimit(Strict(), 2)] * num_envs, autoreset_mode="SameStep")
    step = env.step
    env.step = lambda actions: (*(got := step(actions))[:4], {k: v for k, v in got[4].items() if "final_info" not in k})
    return env


class Keyed(gymnasium.Env):
    """Its masks are not in the order of its action's parts."""

    action_space = spaces.Dict([("fire", spaces.Discrete(3)), ("move", spaces.Discrete(3))])

    def __init__(self, place, off=0):
        self.masks = {"move": np.float32([1, off, off]), "fire": np.float32([off, off, 1])}
        in_obs = [("action_mask", spaces.Dict([(key, spaces.Box(-9, 1, (3,))) for key in self.masks]))]
        self.observation_space = spaces.Dict([("state", spaces.Discrete(1)), *in_obs * (place == "obs")])
        self.given = {"state": 0, "action_mask": self.masks} if place == "obs" else {"state": 0}
        self.info = {} if place == "obs" else {"action_mask": self.masks}

    def reset(self, *, seed=None, options=None):
        return self.given, self.info

    def step(self, action):
        assert action == {"fire": 2, "move": 0} or self.masks["move"][1]
        return self.given, 0.0, False, False, self.info


def keyed_vector(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([lambda: TimeLimit(Keyed("info"), 3)] * num_envs, autoreset_mode=mode)


class Relay(ParallelEnv):
    """Runner i takes 2i + 2 steps for a reward of i + 1 each, and the last joins after one. It sees (i, its steps)."""

    metadata = {"name": "relay", "render_modes": []}  # noqa: RUF012
    possible_agents = (0, 1, 2)

    def __init__(self, odd=False, render_mode=None):
        self.odd, self.render_mode = odd, render_mode

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3 + (self.odd and agent == 1))

    def reset(self, seed=None, options=None):
        self.agents, self.steps = [0, 1], [0, 0, 0]
        return self.observe(self.agents)

    def step(self, actions):
        assert sorted(actions) == self.agents and all(action != self.steps[i] % 3 for i, action in actions.items())
        for i in actions:
            self.steps[i] += 1
        over, joining = {i: self.steps[i] == 2 * i + 2 for i in actions}, [2] * (self.steps[1] == 1)
        self.agents = [i for i in actions if not over[i]] + joining
        obs, infos = self.observe([*actions, *joining])
        ends = ({i: over[i] and (i == 1) == cut for i in actions} for cut in (False, True))
        return obs, {i: i + 1 for i in actions}, *ends, infos

    def observe(self, agents):
        masks = {i: {"action_mask": np.arange(3) != self.steps[i] % 3} for i in agents}
        return {i: np.float32([i, self.steps[i]]) for i in agents}, masks


def relay_in_turns():
    return parallel_to_aec(Relay())
