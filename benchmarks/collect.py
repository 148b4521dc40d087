"""How many steps a second one worker collects, beside what its envs make alone.

    python -m benchmarks.collect

The worker acts with a fresh policy and stores its steps in a shard in its own process, on one thread, in leases of the
size that a run gives. The envs alone get random actions that were drawn beforehand, and store nothing. Only true
transitions count on both sides, so a step that only resets an env does not. The contenders take turns.
"""

import argparse
import contextlib
import statistics
import time
import warnings
from importlib.util import find_spec

import gymnasium
import numpy as np

from benchmarks.common import machine
from distreplay.config.schema import load_config
from distreplay.loops.env_runner import random_actions
from distreplay.loops.messages import Lease, Snapshot, Weights
from distreplay.loops.rollout import RolloutWorker
from distreplay.loops.tensors import TorchStream, make_agent
from distreplay.replay.storage.shard import Shard
from distreplay.rpc import LocalHandle
from distreplay.runtime.checks.preflight import prepare
from distreplay.runtime.driver.scheduler import LEASE_SECONDS, largest_lease
from distreplay.spaces import Space

# The preset, Gymnasium's id and the number of envs.
TASKS = {"cartpole": ("cartpole_vector", "CartPole-v1", 256), "halfcheetah": ("halfcheetah_sac", "HalfCheetah-v5", 16)}


def worker(stack, preset, overrides):
    """Return a function that has a worker take one lease, and returns its steps."""
    setup = prepare(load_config(preset, ["workers.random_steps=0", *overrides]).resolved())
    shards = [LocalHandle(Shard(plan)) for plan in setup.replay.shard_plans(setup.seed("shard"))]
    settings = setup.config.workers
    actor = RolloutWorker(setup.factory, setup.agent, settings, setup.replay, shards, 0, 0, setup.seed("worker"))
    stack.callback(actor.close)
    snapshot = Snapshot.of(Weights(0, make_agent(setup.agent, TorchStream(0)).weights()))

    def take():
        result = actor.collect(Lease(largest_lease(settings.envs), 0, 1.5 * LEASE_SECONDS[0]), snapshot)
        if result.error:
            raise result.error
        return result.steps

    return take


def vector_alone(stack, env):
    """Return a function that steps a vector env with next-step autoreset, and returns its true transitions."""
    stack.callback(env.close)
    rng, space = np.random.default_rng(0), Space.of(env.single_action_space, "action")
    actions = [random_actions(space, env.num_envs, rng) for _ in range(100)]
    env.reset()

    def take():
        resets = 0
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            resets += np.count_nonzero(terminated | truncated)
        return len(actions) * env.num_envs - resets

    return take


def plain_alone(stack, env_id, count):
    """The same for plain envs in a bare loop, which is faster than `SyncVectorEnv`."""
    envs = [stack.enter_context(gymnasium.make(env_id)) for _ in range(count)]
    rng, space = np.random.default_rng(0), Space.of(envs[0].action_space, "action")
    actions = [random_actions(space, count, rng) for _ in range(100)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def take():
        for row in actions:
            for env, action in zip(envs, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        return len(actions) * count

    return take


def measure(task, seconds=0.5, rounds=5, overrides=(), clock=time.perf_counter):
    """Return the median steps a second of each contender, by name."""
    preset, env_id, count = TASKS[task]
    overrides = [f"workers.envs={count}", *overrides]
    with contextlib.ExitStack() as stack:
        native = gymnasium.spec(env_id).vector_entry_point
        contenders = {"worker": worker(stack, preset, overrides)}
        contenders["envs alone"] = (
            vector_alone(stack, gymnasium.make_vec(env_id, count)) if native else plain_alone(stack, env_id, count)
        )
        if find_spec("envpool"):
            import envpool

            contenders["worker on EnvPool"] = worker(stack, preset, [f"env.id=envpool:{env_id}", *overrides])
            with warnings.catch_warnings(action="ignore"):
                pool = envpool.make(env_id, env_type="gymnasium", num_envs=count, num_threads=1)
                contenders["EnvPool alone"] = vector_alone(stack, pool)
        rates = {name: [] for name in contenders}
        for _ in range(rounds + 1):
            for name, take in contenders.items():
                start, steps = clock(), 0
                while (elapsed := clock() - start) < seconds:
                    steps += take()
                rates[name].append(steps / elapsed)
    return {name: statistics.median(found[1:]) for name, found in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"{machine()}\n\n| task | envs | worker, steps/s | envs alone | share |\n" + "|---" * 5 + "|")
    for task in args.tasks:
        rates, (_, env_id, count) = measure(task, args.seconds, args.rounds, args.overrides), TASKS[task]
        for prefix, ours, alone in (("", "worker", "envs alone"), ("envpool:", "worker on EnvPool", "EnvPool alone")):
            if ours in rates:
                figures = f"{rates[ours]:,.0f} | {rates[alone]:,.0f} | {rates[ours] / rates[alone]:.2f}"
                print(f"| `{prefix}{env_id}` | {count} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
