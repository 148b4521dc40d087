"""Plain loops over each package's own envs, which play stored actions again and compare what comes back.

They use nothing of distreplay. `by_row` has the episodes that each env, or each agent of each game, played in turn.
"""

import importlib
from collections.abc import Mapping

import gymnasium
import numpy as np
from gymnasium import wrappers

MASKS = ("action_mask", "legal_action_mask")


class Differs(Exception):
    """What was stored is not what the plain loop got."""


class Tape:
    """One row's stored episodes. Call `begin` at each reset, and `action` and `check` for each step."""

    def __init__(self, episodes, name):
        self._episodes = list(episodes)
        self._name = name
        self._episode = None
        self._step = 0
        self.left = sum(map(len, episodes))
        self.compared = 0

    def begin(self, obs, info):
        if self.left:
            self._episode = self._episodes.pop(0)
            self._step = 0
            self._same_obs(obs, info)

    def action(self):
        return row(self._episode.action, self._step)

    def check(self, obs, reward, terminated, truncated, info):
        episode = self._episode
        self._same("reward", episode.reward[self._step], reward)
        self._step += 1
        self.left -= 1
        self.compared += 1
        self._same_obs(obs, {} if terminated else info)
        is_last = self._step == len(episode)
        self._same("terminated", is_last and episode.terminated, bool(terminated))
        if self.left:  # the run's end cuts the last episode off
            self._same("the episode's end", is_last, bool(terminated or truncated))

    def drop_last_step(self):
        if self.left > 1:
            raise Differs(f"{self._name} has {self.left} steps more than the others of its game.")
        self.compared += self.left
        self.left = 0

    def _same_obs(self, obs, info):
        given = leaves(obs)
        for path, stored in leaves(row(self._episode.obs, self._step)).items():
            if path in given:
                self._same(path, stored, given[path])
            elif path not in MASKS:
                raise Differs(f"{self._name} has no {path}.")
            elif path in info:  # which is stored beside the observation
                self._same(path, stored, info[path])

    def _same(self, what, stored, given):
        stored = np.ravel(stored)
        given = np.ravel(given)
        if stored.dtype.kind == "f":
            given = given.astype(stored.dtype)
        if not np.array_equal(stored, given):
            with np.printoptions(threshold=20):
                raise Differs(f"{what} of {self._name} at step {self._step} is {given}, but {stored} was stored.")


class OneOfAPool:
    """One env of an EnvPool, which is stepped and reset by itself."""

    def __init__(self, pool, index, limit):
        self._pool = pool
        self._ids = np.array([index])
        self._limit = limit

    def reset(self, seed=None):
        self._steps = 0
        return row(self._pool.reset(self._ids), 0)

    def step(self, action):
        obs, reward, terminated, truncated, info = row(self._pool.step(np.asarray(action)[None], self._ids), 0)
        self._steps += 1
        return obs, reward, terminated, truncated or self._steps == self._limit, info


def row(value, index):
    """One row of each array in a nested value."""
    if isinstance(value, Mapping):
        return {key: row(part, index) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(row(part, index) for part in value)
    return None if value is None else value[index]


def leaves(value, path=""):
    if not isinstance(value, Mapping | tuple):
        return {} if value is None else {path or "obs": value}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {name: leaf for key, part in parts for name, leaf in leaves(part, f"{path}/{key}".lstrip("/")).items()}


def compare(task, settings, limit, seeds, by_row):
    """Raise `Differs`, or return the number of steps that are equal. `settings` is the config's `env`."""
    tapes = {index: Tape(episodes, f"row {index}") for index, episodes in by_row.items()}
    if task.kind == "plain":
        for index, tape in tapes.items():
            _play_plain(_make(task.env_id, settings, limit), seeds[index], tape)
    elif task.kind == "parallel":
        _play_games(task.env_id, limit, seeds, tapes)
    elif task.kind == "envpool":
        import envpool

        options = {"num_envs": len(seeds), "seed": seeds[0], "max_episode_steps": limit, **settings["kwargs"]}
        pool = envpool.make_gymnasium(task.env_id.removeprefix("envpool:"), num_threads=1, **options)
        for index, tape in tapes.items():
            _play_plain(OneOfAPool(pool, index, limit), None, tape)
    else:
        _play_vector(gymnasium.make_vec(task.env_id, len(seeds), reward_clipping=False), seeds[0], tapes)
    return sum(tape.compared for tape in tapes.values())


def _make(env_id, settings, limit):
    if not settings.get("atari"):
        return gymnasium.make(env_id, max_episode_steps=limit)
    env = wrappers.AtariPreprocessing(gymnasium.make(env_id, frameskip=1))
    return wrappers.FrameStackObservation(wrappers.TimeLimit(env, limit), settings["frame_stack"])


def _play_plain(env, seed, tape):
    tape.begin(*env.reset(seed=seed))
    while tape.left:
        result = env.step(tape.action())
        tape.check(*result)
        if result[2] or result[3]:
            tape.begin(*env.reset())


def _play_vector(env, seed, tapes):
    """With next-step autoreset. An env that is being reset, or has no steps left, repeats an action."""
    obs, _ = env.reset(seed=seed)
    for index, tape in tapes.items():
        tape.begin(row(obs, index), {})
    actions = [None] * env.num_envs
    resetting = np.zeros(env.num_envs, bool)
    while any(tape.left for tape in tapes.values()):
        acting = [index for index, tape in tapes.items() if tape.left and not resetting[index]]
        for index in acting:
            actions[index] = tapes[index].action()
        obs, reward, terminated, truncated, _ = env.step(np.stack(actions))
        for index in acting:
            tapes[index].check(row(obs, index), reward[index], terminated[index], truncated[index], {})
        for index in np.flatnonzero(resetting):
            tapes[index].begin(row(obs, index), {})
        resetting = terminated | truncated


def _play_games(env_id, limit, seeds, tapes):
    module, _, name = env_id.partition(":")
    for game, seed in enumerate(seeds):
        env = getattr(importlib.import_module(module), name)()
        size = len(env.possible_agents)
        own = {agent: tapes.get(game * size + index) for index, agent in enumerate(env.possible_agents)}
        while any(tape and tape.left for tape in own.values()):
            _play_game(env, seed, limit, own)
            seed = None


def _play_game(env, seed, limit, tapes):
    obs, infos = env.reset(seed=seed)
    for agent in env.agents:
        tapes[agent].begin(obs[agent], infos[agent])
    for step in range(limit):
        acting = list(env.agents)
        if not acting:
            return
        if not all(tapes[agent].left for agent in acting):  # the budget ended in this turn, and some actions are gone
            for tape in tapes.values():
                tape.drop_last_step()
            return
        obs, rewards, terminations, truncations, infos = env.step({agent: tapes[agent].action() for agent in acting})
        for agent in acting:
            truncated = truncations[agent] or step == limit - 1
            tapes[agent].check(obs[agent], rewards[agent], terminations[agent], truncated, infos[agent])
        if not any(tape.left for tape in tapes.values()):
            return
