"""Blind Cliffwalk (Schaul et al. 2016) through the real buffer: updates until Q is right, with and without priorities.

python -m benchmarks.cliffwalk --plot docs/cliffwalk.svg
"""

import argparse
import itertools

import numpy as np
from gymnasium.spaces import Discrete

from distreplay import Episode, Prioritized, ReplayBuffer


def updates_needed(n, prioritized, seed):
    """One transition an update, with a table for Q. Priorities start equal, and there are no importance weights."""
    rng, gamma = np.random.default_rng(seed), 1 - 1 / n
    right, priority = np.arange(n) % 2, Prioritized(alpha=1, eps=1e-4) if prioritized else None
    replay = ReplayBuffer(Discrete(n + 1), Discrete(2), 3 * 2**n, priority=priority, gamma=gamma, seed=seed)
    for actions in rng.permutation(list(itertools.product((0, 1), repeat=n))):
        wrong = np.flatnonzero(actions != right)
        steps = wrong[0] + 1 if len(wrong) else n
        reward = np.append(np.zeros(steps - 1), not len(wrong))
        replay.add(Episode(obs=np.arange(steps + 1), action=actions[:steps], reward=reward, terminated=True))
    q, true = rng.normal(0, 0.1, (n + 1, 2)), np.zeros((n, 2))
    true[np.arange(n), right] = gamma ** np.arange(n)[::-1]
    size = 1 if prioritized else 4096  # uniform draws do not depend on the updates, so many can be made at once
    for start in itertools.count(1, size):
        batch = replay.sample(size)
        rows = zip(batch.obs, batch.action, batch.reward, batch.discount, batch.next_obs, strict=True)
        for count, (state, action, reward, discount, after) in enumerate(rows, start):
            error = reward + discount * max(q[after]) - q[state, action]
            q[state, action] += error / 4
            if abs(error) > 1e-6 and np.mean((q[:n] - true) ** 2) < 1e-3:
                return count
        if prioritized:
            replay.update_priorities(batch.key, [abs(error)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", help="an .svg to write")
    path, chains = parser.parse_args().plot, (4, 6, 8, 10, 12)
    found = np.array([[[updates_needed(n, by, seed) for seed in range(5)] for n in chains] for by in (False, True)])
    print("| states | uniform | prioritized | ratio |\n|---|---|---|---|")
    for n, uniform, prioritized in zip(chains, *np.median(found, 2), strict=True):
        print(f"| {n} | {uniform:,.0f} | {prioritized:,.0f} | {uniform / prioritized:.1f} |")
    if path:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        with rc_context({"svg.fonttype": "none"}):
            figure = Figure(figsize=(6, 3.2), layout="constrained")
            axes = figure.subplots()
            for label, counts in zip(("uniform", "prioritized"), found, strict=True):
                axes.plot(chains, np.median(counts, 1), "o-", label=label)
                axes.fill_between(chains, counts.min(1), counts.max(1), alpha=0.2)
            axes.set(xlabel="states in the chain", ylabel="updates", yscale="log", xticks=chains)
            axes.legend(frameon=False)
            figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
