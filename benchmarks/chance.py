"""The scores of uniformly random actions, as the controls of the tasks in examples/actions.

python -m benchmarks.chance
"""

from pathlib import Path

import gymnasium
import numpy as np
from mpe2 import simple_spread_v4

from distreplay.checks.preflight import policy_factory
from distreplay.config.schema import load_config

SEEDS, EPISODES = 3, 200
EXAMPLES = Path(__file__).parent.parent / "examples/actions"


def alone(env, rng, success):
    """One episode's success or return. It keeps to the env's mask."""
    (_, info), total, ended = env.reset(seed=int(rng.integers(2**31))), 0.0, False
    env.action_space.seed(int(rng.integers(2**31)))
    while not ended:
        _, reward, terminated, truncated, info = env.step(env.action_space.sample(info.get("action_mask")))
        total, ended = total + reward, terminated or truncated
    return info["is_success"] if success else total


def team(env, rng):
    env.reset(seed=int(rng.integers(2**31)))
    total = 0.0
    while env.agents:
        total += sum(env.step({agent: rng.integers(env.action_space(agent).n) for agent in env.agents})[1].values())
    return total


if __name__ == "__main__":
    taxi, spread = gymnasium.make("Taxi-v4"), simple_spread_v4.parallel_env()
    configs = [load_config(EXAMPLES / f"{name}.yaml") for name in ("dials", "grasp")]
    dials, grasp = (policy_factory(config, config.env)() for config in configs)
    tasks = {
        "Taxi, return": lambda rng: alone(taxi, rng, False),
        "six dials, success": lambda rng: alone(dials, rng, True),
        "arm and gripper, success": lambda rng: alone(grasp, rng, True),
        "simple_spread, return": lambda rng: team(spread, rng),
    }
    for name, play in tasks.items():
        scores = [np.mean([play(rng) for _ in range(EPISODES)]) for rng in map(np.random.default_rng, range(SEEDS))]
        print(f"| {name} | {'; '.join(f'{score:.3g}' for score in scores)} |", flush=True)
