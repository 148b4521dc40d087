"""Gymnasium's same-step vector env, made to speak as older libraries and hand-written simulators do."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from distreplay.core.imports import import_path


class Dialect(VectorEnv):
    """`key` names the last observations, which come as `objects`, a `list`, a `batch` or only those that `ended`.

    `final_info` comes as a `dict` of arrays, as `dicts`, or `merged` into the info. With `infos`, the info is a list.
    """

    def __init__(self, env, declares=None, key="final_obs", obs="objects", final_info="dict", infos=False, dtype=None):
        self.env = DictInfoToList(env)
        self.num_envs = env.num_envs
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.observation_space = env.observation_space
        self.metadata = {"autoreset_mode": AutoresetMode(declares)} if declares else {}
        self.key, self.obs, self.final_info, self.infos, self.dtype = key, obs, final_info, infos, dtype
        if hasattr(env.envs[0], "compute_reward"):
            self.compute_reward = env.envs[0].compute_reward

    def reset(self, *, seed=None, options=None):
        assert options is None
        assert seed is None or (type(seed) is int and np.int32(seed + self.num_envs))
        obs, infos = self.env.reset(seed=seed)
        return self.cast(obs), infos if self.infos else self.joined(infos)

    def step(self, actions):
        obs, *results, infos = self.env.step(each(np.asarray, actions))
        ended = results[1] | results[2]
        finals = [self.cast(info.pop("final_obs", None)) for info in infos]
        lasts = [info.pop("final_info", None) for info in infos]
        if self.final_info == "merged":
            infos = [info if last is None else last for info, last in zip(infos, lasts, strict=True)]
        if self.infos:
            for env in np.flatnonzero(ended):
                infos[env][self.key] = finals[env]
                if self.final_info != "merged":
                    infos[env]["final_info"] = lasts[env]
        else:
            infos = self.joined(infos)
            if ended.any():
                infos |= {self.key: self.last_observations(finals, ended), f"_{self.key}": ended}
            if ended.any() and self.final_info != "merged":
                infos["final_info"] = np.array(lasts, object) if self.final_info == "dicts" else self.joined(lasts)
                infos["_final_info"] = ended
        if self.dtype:
            results = [self.cast(column[:, None]) for column in results]
        return self.cast(obs), *results, infos

    def last_observations(self, finals, ended):
        given = [final for final in finals if final is not None]
        if self.obs in ("objects", "list"):
            return finals if self.obs == "list" else np.fromiter(finals, object)
        rows = given if self.obs == "ended" else [given[0] if final is None else final for final in finals]
        return each(lambda *leaves: np.stack(leaves), *rows)

    def joined(self, infos):
        joined = {}
        for env, info in enumerate(infos):
            self._add_info(joined, info or {}, env)
        return joined

    def cast(self, value):
        if value is None or self.dtype is None:
            return value
        if self.dtype == "bfloat16":
            return each(lambda leaf: torch.tensor(leaf).bfloat16(), value)
        return each(lambda leaf: leaf.astype(self.dtype), value)


def each(function, *values):
    if isinstance(values[0], dict):
        return {key: function(*(value[key] for value in values)) for key in values[0]}
    return function(*values)


def dialect(num_envs, task="CartPole-v1", features=None, **options):
    def make():
        return import_path(task, "task")(features) if ":" in task else gymnasium.make(task, max_episode_steps=3)

    return Dialect(SyncVectorEnv([make] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP), **options)


def said_to_be_disabled(num_envs):
    return dialect(num_envs, declares="Disabled")


class KeepsItsLast(gymnasium.Wrapper):
    """A plain env that also puts an episode's last observation into its info."""

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {"terminal_observation": obs} if terminated or truncated else info


def next_step_with_the_key(num_envs, hidden=False):
    """With `hidden`, nothing shows that it is Gymnasium's own vector env."""
    env = SyncVectorEnv([lambda: KeepsItsLast(gymnasium.make("CartPole-v1", max_episode_steps=3))] * num_envs)
    return type("Hidden", (VectorWrapper,), {"unwrapped": None})(env) if hidden else env


class NarrowSeeds(gymnasium.Env):
    """Observes its seed, which it keeps in an int32."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.kept = np.array([seed], np.int32) / 2**31
        return self.kept, {}

    def step(self, action):
        return self.kept, 0.0, True, False, {}
