"""How many steps a second one worker collects, beside what its envs make alone.

    python -m benchmarks.collect

The worker acts with a fresh policy and stores its steps in a shard in its own process, on one thread, in leases of the
size that a run gives: the largest, or with one env the 50 steps of a run with one update a step. It loads the weights
anew for each lease. The envs alone get random actions that were drawn beforehand, and store nothing. Only true
transitions count on both sides, so a step that only resets an env does not. The contenders take turns.
"""

import argparse
import contextlib
import statistics
import time
import warnings

import envpool
import gymnasium
import numpy as np

from benchmarks.common import machine
from distreplay.checks.preflight import prepare
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.runtime.driver.scheduler import LEASE_SECONDS, largest_lease
from tests.support.workers import first_snapshot, local_worker

# The preset, Gymnasium's id and the number of envs.
TASKS = {
    "cartpole": ("cartpole_vector", "CartPole-v1", 256),
    "halfcheetah": ("halfcheetah_sac", "HalfCheetah-v5", 16),
    "halfcheetah1": ("halfcheetah_sac", "HalfCheetah-v5", 1),
}
PAIRS = {"": ("worker", "envs alone"), "envpool:": ("worker on EnvPool", "EnvPool alone")}  # by the id's prefix
SECONDS, ROUNDS = 0.15, 11
LIMITED_LEASE = 50  # steps, as a run with one update a step gives


def worker(stack, preset, overrides):
    """Return a function that has a worker take one lease, and returns its steps."""
    setup = prepare(load_config(preset, ["workers.random_steps=0", *overrides]).resolved())
    settings = setup.config.workers
    actor, _ = local_worker(setup)
    stack.callback(actor.close)
    snapshot = first_snapshot(setup)
    lease = Lease(largest_lease(settings.envs) if settings.envs > 1 else LIMITED_LEASE, 0, 1.5 * LEASE_SECONDS[0])

    def take():
        result = actor.collect(lease, snapshot)
        if result.error:
            raise result.error
        return result.steps

    return take


def vector_alone(stack, env):
    """Return a function that steps a vector env with next-step autoreset, and returns its true transitions."""
    stack.callback(env.close)
    rng, space = np.random.default_rng(0), Space.of(env.single_action_space, "action")
    actions = [ActionParts(space).random(env.num_envs, rng) for _ in range(100)]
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
    actions = [ActionParts(space).random(count, rng) for _ in range(100)]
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


def measure(task, seconds=SECONDS, rounds=ROUNDS, overrides=()):
    """Return each contender's steps a second in every round, by name. A first round warms up, and is dropped."""
    preset, env_id, count = TASKS[task]
    overrides = [f"workers.envs={count}", *overrides]
    with contextlib.ExitStack() as stack:
        native = gymnasium.spec(env_id).vector_entry_point
        contenders = {"worker": worker(stack, preset, overrides)}
        contenders["envs alone"] = (
            vector_alone(stack, gymnasium.make_vec(env_id, count)) if native else plain_alone(stack, env_id, count)
        )
        contenders["worker on EnvPool"] = worker(stack, preset, [f"env.id=envpool:{env_id}", *overrides])
        with warnings.catch_warnings(action="ignore"):
            pool = envpool.make(env_id, env_type="gymnasium", num_envs=count, num_threads=1)
            contenders["EnvPool alone"] = vector_alone(stack, pool)
        rates = {name: [] for name in contenders}
        for _ in range(rounds + 1):
            for name, take in contenders.items():
                start, steps = time.perf_counter(), 0
                while (elapsed := time.perf_counter() - start) < seconds:
                    steps += take()
                rates[name].append(steps / elapsed)
    return {name: found[1:] for name, found in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="of each turn, at least")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    print(f"{machine()}\n\n| task | envs | worker, steps/s | envs alone | share |\n" + "|---" * 5 + "|")
    for task in args.tasks:
        found, (_, env_id, count) = measure(task, args.seconds, args.rounds, args.overrides), TASKS[task]
        for prefix, names in PAIRS.items():
            ours, alone = (statistics.median(found[name]) for name in names)
            print(f"| `{prefix}{env_id}` | {count} | {ours:,.0f} | {alone:,.0f} | {ours / alone:.2f} |", flush=True)


if __name__ == "__main__":
    main()
