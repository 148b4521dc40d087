"""Train presets on Ray over several seeds, and report when each reached its score.

    python -m benchmarks.learning cartpole_dqn pendulum_sac --seeds 3
    python -m benchmarks.learning "bitflip_her replay.hindsight=null" --seeds 3
    python -m benchmarks.learning maze_sac maze_prior --seeds 5 --plot maze.svg

A run that is already in --out is read and not repeated.
"""

import argparse
import csv
import json
import math
import re
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.common import machine


def run(variant, seed, out):
    folder = out / re.sub(r"[^\w.=-]+", "+", variant) / f"seed-{seed}"
    if not (folder / "summary.json").exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "distreplay", "train", *variant.split()]
        with folder.with_suffix(".log").open("w") as log:
            status = subprocess.run([*command, f"run.seed={seed}", f"run.dir={folder}"], stdout=log, stderr=log)
        if status.returncode not in (0, 75):
            sys.exit(f"{variant} failed with status {status.returncode}; see {log.name}.")
    summary = json.loads((folder / "summary.json").read_text())
    with (folder / "eval.csv").open() as file:
        return {**summary, "curve": list(csv.DictReader(file))}


def steps_to_score(result):
    return result["eval_at"] if result["status"] == "solved" else math.inf


def report(variant, results):
    metric = "eval_return" if results[0]["eval_success"] is None else "eval_success"
    steps = [f"{r['eval_at']:,}" if r["status"] == "solved" else f"not in {r['eval_at']:,}" for r in results]
    cells = (
        variant,
        "; ".join(steps),
        f"{statistics.median(map(steps_to_score, results)):,.0f}",
        "; ".join(f"{r['seconds']:.0f}" for r in results),
        "; ".join(f"{max(float(row[metric]) for row in r['curve']):.3g}" for r in results),
        f"{statistics.median(r['updates_per_second'] for r in results):.0f}",
    )
    print("| " + " | ".join(cells) + " |", flush=True)


def plot(everything, path):
    """The share of seeds that have reached the score, against env steps."""
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    end = max(r["eval_at"] for results in everything.values() for r in results) * 1.04
    for index, (variant, results) in enumerate(everything.items()):
        reached = sorted(step for step in map(steps_to_score, results) if step < math.inf)
        lift = 0.03 * (index - len(everything) / 2)  # so that lines on the same level stay apart
        counts = [count + lift for count in (*range(len(reached) + 1), len(reached))]
        axes.step([0, *reached, end], counts, where="post", label=variant, linewidth=2)
    axes.set(xlabel="env steps", ylabel="seeds that have reached the score", xlim=(0, end))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="+", help="a preset, with any overrides after it in the same quotes")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--plot", type=Path, help="an .svg to write")
    args = parser.parse_args()
    print(machine())
    print("| run | steps to the score | median | seconds | best score | updates/s |\n|---|---|---|---|---|---|")
    everything = {}
    for variant in args.variants:
        everything[variant] = [run(variant, seed, args.out) for seed in range(args.seeds)]
        report(variant, everything[variant])
    if args.plot:
        plot(everything, args.plot)


if __name__ == "__main__":
    main()
