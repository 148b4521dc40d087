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
    """Each seed's success against env steps, up to where it stopped."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (variant, results) in enumerate(everything.items()):
        label = f"{variant.split()[0]} ({len(results)})"
        for result in results:
            steps, success = ([float(row[name]) for row in result["curve"]] for name in ("env_steps", "eval_success"))
            lifted = [value + 0.008 * index for value in success]  # so that lines on one level stay apart
            axes.plot(steps, lifted, color=f"C{index}", label=label, marker="o", markevery=[-1], alpha=0.8)
            label = None
    axes.set(xlabel="env steps", ylabel="success", xlim=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, title="preset (seeds)")
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="+", help="a preset, then any overrides and @SEEDS, in one pair of quotes")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--plot", type=Path, help="an .svg to write")
    args = parser.parse_args()
    print(machine())
    print("| run | steps to the score | median | seconds | best score | updates/s |\n|---|---|---|---|---|---|")
    everything = {}
    for variant in args.variants:
        variant, _, seeds = variant.partition(" @")
        everything[variant] = [run(variant, seed, args.out) for seed in range(int(seeds or args.seeds))]
        report(variant, everything[variant])
    if args.plot:
        plot(everything, args.plot)


if __name__ == "__main__":
    main()
