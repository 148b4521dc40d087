"""Env steps a second with thousands of envs in torch, in a whole run whose update does nothing, and in a plain loop.

    python -m benchmarks.speed.many_envs run [--set KEY=VALUE ...]
    python -m benchmarks.speed.many_envs plain

Both take eight uniform batches of 8,192 from a million steps, for each step of 4,096 envs. The run has its envs and
its shard beside the learner, and writes its journal. The plain loop has one thread, and checks and saves nothing.
Each is timed only once its ring is full.
"""

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from benchmarks.speed.idle import SECONDS, call_rate, main, steady_rate

ENVS = 4096
OBS_SIZE = 100
ACTION_SIZE = 29
EPISODE_STEPS = 1000
CAPACITY = 1_000_000
BATCH_SIZE = 8192
BATCHES = 8  # for each step of all envs

RUN = f"env.id=benchmarks.speed.many_envs:Drift env.vector=true workers.envs={ENVS} workers.random_steps=0"
RUN += f" replay.capacity={CAPACITY} replay.min_size={BATCH_SIZE} replay.priority=null replay.n_step=1"
RUN += f" learner.batch_size={BATCH_SIZE} learner.updates_per_step={BATCHES / ENVS} learner.device=cpu"
BESIDE = "replay.on_learner=true workers.on_learner=true"


class Drift(VectorEnv):
    """Each observation moves a little at each step. Episodes are staggered, so a few end in every step."""

    single_observation_space = spaces.Box(-float("inf"), float("inf"), (OBS_SIZE,))
    single_action_space = spaces.Box(-1, 1, (ACTION_SIZE,))

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._never = torch.zeros(num_envs, dtype=torch.bool)

    def reset(self, *, seed=None, options=None):
        self._first = torch.randn(self.num_envs, OBS_SIZE)
        self._obs = self._first.clone()
        self._steps = torch.arange(self.num_envs) % EPISODE_STEPS
        return self._obs, {}

    def step(self, actions):
        self._obs += 0.001
        self._steps += 1
        truncated = self._steps == EPISODE_STEPS
        ended = truncated.nonzero()[:, 0]
        info = {"final_obs": self._obs[ended]}
        self._obs[ended] = self._first[ended]
        self._steps[ended] = 0
        return self._obs, 1 - actions[:, 0], self._never, truncated, info


def plain_steps():
    """Yield after each step of all envs, and its batches."""
    env = Drift(ENVS)
    size = CAPACITY // ENVS * ENVS
    shapes = {"obs": [OBS_SIZE], "action": [ACTION_SIZE], "reward": [], "next_obs": [OBS_SIZE], "discount": []}
    ring = {name: torch.zeros(size, *shape) for name, shape in shapes.items()}
    obs, _ = env.reset()
    written = 0
    while True:
        rows = {name: column[written % size :][:ENVS] for name, column in ring.items()}
        rows["obs"][:] = obs
        action = torch.zeros(ENVS, ACTION_SIZE)
        obs, reward, terminated, truncated, info = env.step(action)
        rows["action"][:] = action
        rows["reward"][:] = reward
        rows["next_obs"][:] = obs
        rows["next_obs"][terminated | truncated] = info["final_obs"]
        rows["discount"][:] = 0.99 * ~terminated
        written += ENVS
        for _ in range(BATCHES):
            drawn = torch.randint(min(written, size), (BATCH_SIZE,))
            batch = {name: column.index_select(0, drawn) for name, column in ring.items()}
        yield batch


def plain_rate(seconds=SECONDS):
    torch.set_num_threads(1)
    steps = plain_steps()

    for _ in range(CAPACITY // ENVS):
        next(steps)
    return ENVS * call_rate(lambda: next(steps), seconds)


def run_rate(seconds=SECONDS, overrides=""):
    return steady_rate({}, f"{RUN} {BESIDE} {overrides}", "env_steps", seconds, after_steps=CAPACITY)


if __name__ == "__main__":
    main(__doc__, run_rate, "plain", plain_rate)
