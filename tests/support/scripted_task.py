"""A task and an agent that follow a script, and a twin in plain Python that says what they must give.

An episode's *variant* is its seed's parity, and then alternates. Variant 0 terminates with a success after 7 steps.
Variant 1 is cut off after 4. An action moves the position on, and the reward is minus the distance to the goal.
"""

from typing import ClassVar, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from pettingzoo import ParallelEnv

from distreplay import Agent, Update

LENGTHS = 7, 4
GOAL = 9
STACK = 3
N_STEP = 3
GAMMA = 0.5


def legal_moves(step):
    return [move != step % 3 for move in range(3)]


class Scripted(gymnasium.Env):
    def __init__(self, features=()):
        self.features = features
        box = spaces.Box(0, 99, (1,))
        parts = {"state": spaces.Box(0, 99, (2,))}
        if "hindsight" in features:
            parts |= {"achieved_goal": box, "desired_goal": box}
        if "images" in features:
            parts["camera"] = spaces.Box(0, 255, (32, 32, 3), np.uint8)
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Discrete(3)
        if "mixed" in features:
            self.action_space = spaces.Dict({"move": spaces.Discrete(3), "push": spaces.Box(0, 4, (1,))})
        self.variant = 0

    def reset(self, *, seed=None, options=None):
        self.variant = (self.variant + 1 if seed is None else seed) % 2
        self.steps = 0
        self.position = 0
        return self.observe(), self.info()

    def step(self, action):
        move, push = (action["move"], round(float(action["push"][0]))) if "mixed" in self.features else (action, 0)
        assert "masks" not in self.features or legal_moves(self.steps)[move]
        self.position += int(move) + 1 + push
        self.steps += 1
        over = self.steps == LENGTHS[self.variant]
        terminated = over and self.variant == 0
        info = self.info() | {"is_success": terminated}
        return self.observe(), -abs(self.position - GOAL), terminated, over and not terminated, info

    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired).sum(-1)

    def info(self):
        return {"action_mask": np.array(legal_moves(self.steps), np.int8)} if "masks" in self.features else {}

    def observe(self):
        every = {
            "state": np.array([self.variant, self.position], np.float32),
            "achieved_goal": np.array([self.position], np.float32),
            "desired_goal": np.array([GOAL], np.float32),
            "camera": np.full((32, 32, 3), self.position, np.uint8),
        }
        return {key: every[key] for key in self.observation_space}


class Asked(Scripted):
    """Gives its masks by a method."""

    def info(self):
        return {}

    def action_masks(self):
        return legal_moves(self.steps)


class InTensors(VectorWrapper):
    """Gives and takes tensors on `device`. Last observations are a batch of them, with zeros for the other envs."""

    def __init__(self, env, device):
        super().__init__(env)
        self.device = device

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed, options=options)
        return self.sent(obs), info

    def step(self, actions):
        obs, *results, info = self.env.step(self.fetched(actions))
        if "final_obs" in info:
            lasts = [last or {key: 0 * leaf[0] for key, leaf in obs.items()} for last in info["final_obs"]]
            info["final_obs"] = self.sent({key: np.array([last[key] for last in lasts]) for key in obs})
        return self.sent(obs), *map(self.sent, results), info

    def sent(self, value):
        if isinstance(value, dict):
            return {key: self.sent(leaf) for key, leaf in value.items()}
        return torch.tensor(value, device=self.device)

    def fetched(self, value):
        if isinstance(value, dict):
            return {key: self.fetched(leaf) for key, leaf in value.items()}
        assert value.device.type == self.device
        return value.cpu().numpy()


def vector(num_envs, features, mode, tensors=None, asked=False):
    task = Asked if asked else Scripted
    env = SyncVectorEnv([lambda: task(features)] * num_envs, autoreset_mode=AutoresetMode(mode))
    return InTensors(env, tensors) if tensors else env


class Pair(ParallelEnv):
    """Two agents, who play the two variants side by side."""

    metadata: ClassVar = {}
    compute_reward = Scripted.compute_reward

    def __init__(self, features=()):
        self.tasks = {"long": Scripted(features), "short": Scripted(features)}
        self.possible_agents = list(self.tasks)

    def observation_space(self, agent):
        return self.tasks[agent].observation_space

    def action_space(self, agent):
        return self.tasks[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.tasks)
        return self.by_agent({agent: self.tasks[agent].reset(seed=i) for i, agent in enumerate(self.agents)})

    def step(self, actions):
        results = {agent: self.tasks[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, result in results.items() if not any(result[2:4])]
        return self.by_agent(results)

    def by_agent(self, results):
        return tuple(dict(zip(results, values, strict=True)) for values in zip(*results.values(), strict=True))


class LingeringPair(Pair):
    """Never takes an agent off its list, and gives the last results of one that has ended again, with no reward."""

    def step(self, actions):
        for agent, result in self.results.items():
            self.results[agent] = (result[0], 0, *result[2:])
        self.results |= {agent: self.tasks[agent].step(action) for agent, action in actions.items()}
        return self.by_agent(self.results)

    def reset(self, seed=None, options=None):
        self.results = {}
        return super().reset()


class AskedPair(Pair):
    def __init__(self, features=()):
        super().__init__(features)
        self.tasks = {agent: Asked(features) for agent in self.tasks}

    def action_masks(self, agent):
        return self.tasks[agent].action_masks()


class ScriptedAgent(Agent):
    """Its move depends on each frame of its stack, its memory and its mask. Its updates change nothing."""

    def __init__(self, settings, obs, action):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.is_mixed = "move" in action.leaves
        self.memory_size = 1 if settings.sequences else 0

    def act(self, obs, explore):
        return self.choose(obs, 0)

    def act_recurrent(self, obs, memory, explore):
        return self.choose(obs, memory[:, 0]), memory

    def remember_action(self, memory, action):
        return 2 * memory + (action[:, :1] if self.is_mixed else action[:, None]).float()

    def choose(self, obs, memory):
        positions = obs["camera"][..., 5, 5, 1] if "camera" in obs else obs["state"][..., 1]
        total = (positions.float().reshape(positions.shape[0], -1).sum(1) + memory).long()
        move = total % 3
        if "action_mask" in obs:
            is_legal = obs["action_mask"].long().gather(1, move[:, None])[:, 0] > 0
            move = torch.where(is_legal, move, (move + 1) % 3)
        return torch.stack([move, total % 2], 1).double() if self.is_mixed else move

    def update(self, batch):
        return Update(torch.zeros_like(batch.reward), {})


class Row(NamedTuple):
    """A step as a batch has it, with its n-step return."""

    variant: int
    step: int
    frames: tuple  # the positions in its stack, oldest first
    legal: tuple | None
    memory: float | None
    action: tuple
    reward: float
    discount: float
    next_frames: tuple


class Played(NamedTuple):
    rows: list
    actions: list
    rewards: list


def twin(features, variant):
    """What one episode must be."""
    frames = [(0,) * (STACK if "stack" in features else 1)]
    memories, actions, rewards = [0], [], []
    for step in range(LENGTHS[variant]):
        total = sum(frames[-1]) + ("memory" in features) * memories[-1]
        move = total % 3
        if "masks" in features and not legal_moves(step)[move]:
            move = (move + 1) % 3
        actions.append((move, total % 2) if "mixed" in features else (move,))
        memories.append(2 * memories[-1] + move)
        frames.append((*frames[-1][1:], frames[-1][-1] + 1 + sum(actions[-1])))
        rewards.append(-abs(frames[-1][-1] - GOAL))
    rows = []
    for step, action in enumerate(actions):
        ahead = rewards[step : step + (N_STEP if "n_step" in features else 1)]
        ends = variant == 0 and step + len(ahead) == LENGTHS[0]
        row = Row(
            variant=variant,
            step=step,
            frames=frames[step],
            legal=tuple(legal_moves(step)) if "masks" in features else None,
            memory=memories[step] if "memory" in features else None,
            action=action,
            reward=sum(GAMMA**k * reward for k, reward in enumerate(ahead)),
            discount=0 if ends else GAMMA ** len(ahead),
            next_frames=frames[step + len(ahead)],
        )
        rows.append(row)
    return Played(rows, actions, rewards)
