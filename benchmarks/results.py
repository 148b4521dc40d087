"""Train each task over several seeds, and write docs/results.md with its curves.

    python -m benchmarks.results                 # every task
    python -m benchmarks.results hopper ant      # only these; the others keep their rows
    python -m benchmarks.results --page          # train nothing, and write the page again

A task is a `distreplay sweep`, one run at a time. So the same command keeps the finished runs and resumes the others,
and refuses a folder whose runs had other settings. The curves of finished tasks are kept in docs/results.json.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import machine
from distreplay.metrics.curves import read_curve

DOCS = Path(__file__).parent.parent / "docs"
LEAST_SEEDS = 3


@dataclass(frozen=True)
class Task:
    title: str
    line: str  # a preset and its overrides
    target: float  # the score that the steps and minutes are counted to
    published: str
    points: tuple[tuple[int, float], ...] = ()  # published steps and scores, to mark beside the curves
    metric: str = "eval_return"


def mujoco(env, target, xqc, sac):
    line = f"halfcheetah_xqc env.id={env}-v5 run.env_steps=50_000"
    published = f"XQC {xqc:,} at 50,000; SAC {sac[0]:,} at 50,000 and {sac[1]:,} at 100,000"
    return Task(f"{env}, `xqc`", line, target, published, ((50_000, xqc),))


def minatar(game, dqn):
    line, published = f"minatar_btr env.id=MinAtar/{game}-v1", f"MinAtar's DQN about {dqn} at 1,000,000"
    line += f" eval.episodes=50 eval.envs=50 run.stop_at={dqn}"
    return Task(f"MinAtar {game}, `btr`", line, dqn, published, ((1_000_000, dqn),))


def to_success(title, line, target, published="none"):
    return Task(title, f"{line} run.stop_at={target}", target, published, metric="eval_success")


def late_reward(title, overrides=""):
    """The maze with one-step targets, so that its one reward has far to travel. `make data` fits the prior."""
    return to_success(f"Maze, {title}", f"maze_prior replay.n_step=1 run.env_steps=40_000 {overrides}".strip(), 0.9)


def imitation(critic, actor):
    return f"agent.self_imitation.critic_weight={critic} agent.self_imitation.actor_weight={actor}"


TASKS = {
    "halfcheetah": mujoco("HalfCheetah", 5000, 6754, (4212, 6156)),
    "hopper": mujoco("Hopper", 1103, 2735, (530, 1103)),
    "ant": mujoco("Ant", 747, 1249, (448, 747)),
    "fetch_push": to_success(
        "FetchPush, `tqc`", "fetch_pick_tqc env.id=FetchPush-v4", 0.9, "TQC, a return of −8.8 at 1,000,000"
    ),
    "fetch_pick": to_success("FetchPickAndPlace, `tqc`", "fetch_pick_tqc", 0.8, "TQC, a return of −9.3 at 1,000,000"),
    "parking": to_success(
        "Parking, `tqc`", "examples/other_envs/parking.yaml", 0.9, "TQC, a return of −6.8 at 100,000"
    ),
    "breakout": minatar("Breakout", 9),
    "space_invaders": minatar("SpaceInvaders", 33),
    "bitflip_50": to_success("50 bits, `dqn`", "bitflip_50", 0.95),
    "maze_imitation": late_reward("self-imitation", imitation(2, 0.1)),
    "maze_zero_weights": late_reward("its weights at 0", imitation(0, 0)),
    "maze_plain": late_reward("plain `sac`"),
}

INTRODUCTION = """# Results

`python -m benchmarks.results` trains these tasks on Ray, one run at a time, and writes this page. Name tasks to
train only those. If it is stopped, the same command goes on from there.

Each figure is the median over seeds, with the least and the most in brackets. A score is the mean over one evaluation's
episodes, of the policy without exploration. Minutes include start-up. Only the MuJoCo runs go on past their target.
An untrained Ant that barely moves can pass its target, so judge it by its last score.
A first seed also compiles the update.
"""
SOURCES = """## The published figures

They come from other code, larger networks and earlier versions of the envs, so they are only a guide.

| figures | from | |
|---|---|---|
| XQC | `results/xqc.csv` in danielpalenicek/xqc | means of 10 seeds on the v4 tasks, with two updates a step |
| SAC | `results/baseline/sac.csv` in dojeon-ai/SimbaV2 | means of 10 seeds on the v4 tasks |
| TQC | `benchmark.md` in DLR-RM/rl-baselines3-zoo | one run each; it gives returns, not success rates |
| MinAtar's DQN | a plot in kenjyoung/MinAtar, read to about 10% | means of 30 runs, with exploration on |
"""


def measure(task, seeds, folder):
    """Train what is missing of a task, and return its record."""
    words = ["sweep", *task.line.split(), "--seeds", str(seeds), "--out", str(folder)]
    if status := subprocess.run([sys.executable, "-m", "distreplay", *words]).returncode:
        sys.exit(status)
    runs = []
    for seed in range(seeds):
        columns = read_curve(folder / f"seed-{seed}/config.yaml", folder / f"seed-{seed}/eval.csv").columns
        names = {"steps": "env_steps", "seconds": "seconds", "score": task.metric}
        runs.append({name: columns[column].round(3).tolist() for name, column in names.items()})
    return {"line": task.line, "machine": machine(), "runs": runs}


def spread(values, form):
    """The median and the range. Infinity stands for a target that was not reached."""
    median, least, most = (
        form.format(value) if math.isfinite(value) else "never"
        for value in (statistics.median(values), min(values), max(values))
    )
    return "never" if least == "never" else f"{median} ({least} to {most})"


def to_target(run, target, column):
    return next((value for value, score in zip(run[column], run["score"], strict=True) if score >= target), math.inf)


def row(task, record):
    form = "{:.0%}" if task.metric == "eval_success" else "{:,.0f}" if task.target > 100 else "{:.1f}"
    runs = record["runs"]
    cells = (
        task.title,
        len(runs),
        spread([run["score"][-1] for run in runs], form),
        f"{statistics.median(run['steps'][-1] for run in runs):,.0f}",
        task.published,
        form.format(task.target),
        spread([to_target(run, task.target, "steps") for run in runs], "{:,.0f}"),
        spread([to_target(run, task.target, "seconds") / 60 for run in runs], "{:.1f}"),
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def page(records):
    lines = [INTRODUCTION]
    if records:
        lines += [
            "| task | seeds | last score | at steps | published, at steps | target | steps to it | minutes to it |"
        ]
        lines += ["|---" * 8 + "|", *(row(TASKS[name], record) for name, record in records.items()), ""]
        lines += ["![Each seed's score against env steps, with their median and range](results.svg)", ""]
    lines += ["## The runs", "", "| name | `distreplay sweep` of | measured on |", "|---|---|---|"]
    for name, task in TASKS.items():
        lines += [f"| `{name}` | `{task.line}` | {records[name]['machine'] if name in records else 'not measured'} |"]
    return "\n".join([*lines, "", SOURCES])


def plot(records, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "results"})
    columns = min(len(records), 3)
    rows = math.ceil(len(records) / columns)
    figure = Figure(figsize=(3.6 * columns, 2.8 * rows), layout="constrained")
    for index, (name, record) in enumerate(records.items()):
        task, runs, axes = TASKS[name], record["runs"], figure.add_subplot(rows, columns, index + 1)
        steps = np.unique(np.concatenate([run["steps"] for run in runs]))
        steps = steps[steps <= min(run["steps"][-1] for run in runs)]
        scores = np.array([np.interp(steps, run["steps"], run["score"]) for run in runs])
        for run in runs:
            axes.plot(run["steps"], run["score"], color="C0", linewidth=0.6, alpha=0.5)
        axes.fill_between(steps, scores.min(0), scores.max(0), color="C0", alpha=0.15, linewidth=0)
        axes.plot(steps, np.median(scores, 0), color="C0", label="median")
        axes.axhline(task.target, color="grey", linestyle=":", label="target")
        if task.points:
            axes.plot(*zip(*task.points, strict=True), "D", color="C1", label="published")
        axes.set(
            title=task.title.replace("`", ""), xlabel="env steps", ylabel=task.metric.removeprefix("eval_"), xlim=0
        )
        axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, metadata={"Date": None})


def write(records, docs):
    """Write the records, the page and the curves. A record whose task is now another command is left out."""
    records = {name: records[name] for name, task in TASKS.items() if records.get(name, {}).get("line") == task.line}
    (docs / "results.json").write_text(json.dumps(records) + "\n")
    (docs / "results.md").write_text(page(records), encoding="utf-8")
    if records:
        plot(records, docs / "results.svg")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--seeds", type=int, default=LEAST_SEEDS, help=f"at least {LEAST_SEEDS}")
    parser.add_argument("--out", type=Path, default=Path("runs/results"), help="the folder of the runs")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of the page")
    parser.add_argument("--page", action="store_true", help="train nothing")
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.tasks if name not in TASKS]:
        parser.error(f"{unknown[0]} is not a task. They are {', '.join(TASKS)}.")
    if args.seeds < LEAST_SEEDS:
        parser.error(f"--seeds must be at least {LEAST_SEEDS}, so that a median and a range say something.")
    args.docs.mkdir(parents=True, exist_ok=True)
    kept = args.docs / "results.json"
    records = json.loads(kept.read_text()) if kept.exists() else {}
    write(records, args.docs)
    for name in () if args.page else args.tasks or TASKS:
        records[name] = measure(TASKS[name], args.seeds, args.out / name)
        write(records, args.docs)
        print(row(TASKS[name], records[name]), flush=True)


if __name__ == "__main__":
    main()
