"""One game of several agents, which comes in each of the styles in which PettingZoo envs are written."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LENGTH = 9  # when all that are still in play are truncated
# Each life's agent, the time at which it joins, and that at which it ends. Agent 4 never plays.
LIVES = (0, 0, 2), (1, 0, LENGTH), (2, 3, 5), (0, 5, 7), (3, 7, LENGTH)
STYLES = "tidy", "flags stay", "flag once", "listed alone", "vanish", "everyone"


def lives_of(style):
    """Under a flag that is raised once, an agent that stays listed cannot be seen to come back."""
    return [life for life in LIVES if style != "flag once" or life != (0, 5, 7)]


def pay(agent, time):
    return float(100 * agent + time)


def doubled(obs, action, next_obs, reward, info):
    return 2 * reward + 1


class Shifts(ParallelEnv):
    """An agent sees (its number, the time), and if it is `strict` may take only the action `time % 3`. With `pays_all`,
    every possible agent gets a reward at every step.

    tidy: an agent leaves `agents` as it ends. flags stay: it stays listed and flagged, and its action is looked up.
    flag once: it stays listed, and is flagged for one step. listed alone: it stays listed, and leaves the results.
    vanish: one that terminates is gone from that very step's observations and flags. everyone: the truncation is under
    the key `__all__`.
    """

    metadata: ClassVar = {"render_modes": []}
    possible_agents = (0, 1, 2, 3, 4)

    def __init__(self, style="tidy", pays_all=False, strict=True):
        self.style = style
        self.pays_all = pays_all
        self.strict = strict

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = self.playing()
        return self.observe(self.agents)

    def step(self, actions):
        acted = self.playing()
        assert sorted(actions) == acted
        assert not self.strict or {*actions.values()} == {self.time % 3}
        assert self.style != "flags stay" or all(actions[agent] == self.time % 3 for agent in self.agents)
        self.time += 1
        playing = self.playing()
        stays = self.style in ("flags stay", "flag once", "listed alone")
        self.agents = sorted({*self.agents, *playing}) if stays else playing
        shown = self.agents if self.style in ("flags stay", "flag once") else sorted({*acted, *playing})
        is_over = self.time == LENGTH
        if self.style == "vanish" and not is_over:
            shown = playing
        flagged = {*(shown if self.style == "flags stay" else acted)} - {*playing}
        terminations = {agent: agent in flagged and not (is_over and agent in acted) for agent in shown}
        truncations = {"__all__": is_over} if self.style == "everyone" else dict.fromkeys(shown, is_over)
        rewards = {agent: pay(agent, self.time) for agent in (self.possible_agents if self.pays_all else acted)}
        obs, infos = self.observe(shown)
        return obs, rewards, terminations, truncations, infos

    def playing(self):
        return sorted(agent for agent, start, end in lives_of(self.style) if start <= self.time < end)

    def observe(self, agents):
        infos = {agent: {"action_mask": np.arange(3) == self.time % 3} for agent in agents}
        return {agent: np.float32([agent, self.time]) for agent in agents}, infos


class Informed(Shifts):
    """Each agent's observation also has the agents that are in play, as `privileged_state`."""

    def observation_space(self, agent):
        return spaces.Dict(state=super().observation_space(agent), privileged_state=spaces.MultiBinary(5))

    def reset(self, seed=None, options=None):
        obs, info = super().reset(seed, options)
        return self.informed(obs), info

    def step(self, actions):
        obs, *rest = super().step(actions)
        return self.informed(obs), *rest

    def informed(self, obs):
        in_play = np.isin(self.possible_agents, self.agents).astype(np.int8)
        return {agent: {"state": state, "privileged_state": in_play} for agent, state in obs.items()}
