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
import shlex
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import machine
from distreplay.metrics.curves import read_scores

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
    line = f"minatar_btr env.id=MinAtar/{game}-v1 run.stop_at={dqn}"
    published = f"MinAtar's DQN about {dqn} at 1,000,000"
    return Task(f"MinAtar {game}, `btr`", line, dqn, published, ((1_000_000, dqn),))


def to_success(title, line, target, published="none"):
    return Task(title, f"{line} run.stop_at={target}", target, published, metric="eval_success")


def late_reward(title, overrides=""):
    """The maze with one-step targets, so that its one reward has far to travel. `make data` fits the prior."""
    return to_success(f"Maze, {title}", f"maze_prior replay.n_step=1 run.env_steps=40_000 {overrides}".strip(), 0.9)


def to_return(title, line, target, published="none"):
    return Task(title, f"{line} run.stop_at={target}", target, published)


def no_memory(env, steps):
    """The control of a task that needs memory."""
    return f"cartpole_dqn env.id={env} run.env_steps={steps} eval.every_steps=5000 eval.episodes=50 eval.envs=50"


def keeping(*entries):
    return f"'env.wrappers=[{{name: \"distreplay.envs.memory:KeepEntries\", args: {{entries: {list(entries)}}}}}]'"


def popgym(key, name):
    env = f"popgym:popgym-{name}Easy-v0"
    return {
        key: to_return(f"POPGym {name}, `r2d2`", f"examples/memory/popgym.yaml env.id={env}", 0.95),
        f"{key}_dqn": to_return(f"POPGym {name}, `dqn`", no_memory(env, "100_000"), 0.95),
    }


def imitation(critic, actor):
    return f"agent.self_imitation.critic_weight={critic} agent.self_imitation.actor_weight={actor}"


SUCCESS, SHORT = " run.stop_metric=success", "run.env_steps=50_000 eval.every_steps=2000"
BLIND_WALK = "examples/memory/blind_walk.yaml run.env_steps=100_000"
MINIGRID = (
    "minigrid:MiniGrid-MemoryS7-v0 env.wrappers=[minigrid.wrappers:OneHotPartialObsWrapper] agent.images=[] "
    "agent.normalize=true replay.storage.mission=drop eval.max_steps=60 learner.updates_per_step=0.125"
)
PUSH = (
    "fetch_pick_tqc env.id=FetchPush-v4 agent.temperature_lr=0 replay.n_step=3 replay.priority.alpha=0.8 "
    "learner.updates_per_step=0.25"
)
PPO_LSTM = "PPO-LSTM {} at 100,000"
TASKS = {
    "halfcheetah": mujoco("HalfCheetah", 5000, 6754, (4212, 6156)),
    "hopper": mujoco("Hopper", 1103, 2735, (530, 1103)),
    "ant": mujoco("Ant", 747, 1249, (448, 747)),
    "fetch_push": to_success("FetchPush, `tqc`", PUSH, 0.9, "TQC, a return of −8.8 at 1,000,000"),
    "fetch_pick": to_success("FetchPickAndPlace, `tqc`", "fetch_pick_tqc", 0.8, "TQC, a return of −9.3 at 1,000,000"),
    "parking": to_success(
        "Parking, `tqc`", "examples/other_envs/parking.yaml", 0.9, "TQC, a return of −6.8 at 100,000"
    ),
    "asterix": minatar("Asterix", 7),
    "breakout": minatar("Breakout", 9),
    "freeway": minatar("Freeway", 48),
    "seaquest": minatar("Seaquest", 1),
    "space_invaders": minatar("SpaceInvaders", 33),
    "bitflip_50": to_success("50 bits, `dqn`", "bitflip_50", 0.95),
    "maze_imitation": late_reward("self-imitation", imitation(2, 0.1)),
    "maze_zero_weights": late_reward("its weights at 0", imitation(0, 0)),
    "maze_plain": late_reward("plain `sac`"),
    "cue": to_success("Cue, `r2d2`", "memory_r2d2", 0.95),
    "cue_dqn": to_success("Cue, `dqn`", no_memory("distreplay/Cue-v0", "50_000") + SUCCESS, 0.95),
    **popgym("repeat_previous", "RepeatPrevious"),
    **popgym("repeat_first", "RepeatFirst"),
    "minigrid": to_return("MiniGrid MemoryS7, `r2d2`", "examples/memory/minigrid.yaml", 0.9),
    "minigrid_dqn": to_return("MiniGrid MemoryS7, `dqn`", no_memory(MINIGRID, "150_000"), 0.9),
    "cartpole": to_return("CartPole, no velocity, `r2d2`", "examples/memory/cartpole.yaml", 475, PPO_LSTM.format(500)),
    "cartpole_dqn": to_return("CartPole, no velocity, `dqn`", f"cartpole_dqn {keeping(0, 2)} {SHORT}", 475),
    "pendulum": to_return(
        "Pendulum, no velocity, `recurrent_sac`", "pendulum_recurrent", -200, PPO_LSTM.format("−218")
    ),
    "pendulum_sac": to_return("Pendulum, no velocity, `sac`", f"pendulum_sac {keeping(0, 1)} {SHORT}", -200),
    "blind_walk": to_success("Blind walk, `r2d2` and hindsight", BLIND_WALK, 0.9),
    "blind_walk_r2d2": to_success(
        "Blind walk, `r2d2` alone", f"{BLIND_WALK} replay.hindsight=null replay.storage.achieved_goal=drop", 0.9
    ),
    "blind_walk_dqn": to_success(
        "Blind walk, `dqn` and hindsight",
        no_memory("distreplay/BlindWalk-v0", "100_000") + f"{SUCCESS} replay.hindsight.internal_keys=[achieved_goal]",
        0.9,
    ),
    "taxi": to_return("Taxi with masks, `dqn`", "examples/actions/taxi.yaml", 7),
    "dials": to_success("Six dials, `dqn`", "examples/actions/dials.yaml", 0.95),
    "grasp": to_success("Arm and gripper, `sac`", "examples/actions/grasp.yaml", 0.95),
    "spread": Task("MPE simple_spread, `dqn`", "examples/actions/spread.yaml", -60, "none"),
}

INTRODUCTION = """# Results

`python -m benchmarks.results` trains these tasks on Ray, and writes this page. Name tasks to train only those. If it is
stopped, the same command goes on from there. With `--jobs`, tasks share the cores, and their minutes are upper bounds.

Each figure is the median over seeds, with the least and the most in brackets. A score is the mean over one evaluation's
episodes, of the policy without exploration. The [test](scores.md#the-test) is the best policy's score on fresh
episodes. A row with no test stopped at the first evaluation that reached its target, which flatters its last score.
Minutes include start-up, and any confirmation and test.
Only the MuJoCo and MPE runs go on past their target.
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
| PPO-LSTM | the same file | one run each |
| MinAtar's DQN | a plot in kenjyoung/MinAtar, read to about 10% | means of 30 runs, with exploration on |
"""


def measure(task, seeds, folder, jobs):
    """Train what is missing of a task, and return its record."""
    words = ["sweep", *shlex.split(task.line), "--seeds", str(seeds), "--out", str(folder)]
    if status := subprocess.run([sys.executable, "-m", "distreplay", *words]).returncode:
        sys.exit(status)
    runs = []
    for seed in range(seeds):
        columns = read_scores(folder / f"seed-{seed}/eval.csv")
        names = {"steps": "env_steps", "seconds": "seconds", "score": task.metric}
        run = {name: columns[column].round(3).tolist() for name, column in names.items()}
        summary = json.loads((folder / f"seed-{seed}/summary.json").read_text())
        run["test"] = round(summary[task.metric.replace("eval", "test")], 3)
        if "run.stop_at" in task.line:
            is_solved = summary["status"] == "solved"
            run["confirmed"] = {"steps": summary["eval_at"], "seconds": summary["seconds"]} if is_solved else None
        runs.append(run)
    shared = f", up to {jobs} runs at a time" * (jobs > 1)
    return {"line": task.line, "machine": machine() + shared, "runs": runs}


def spread(values, form):
    """The median and the range. Infinity stands for a target that was not reached."""
    median, least, most = (
        form.format(value) if math.isfinite(value) else "never"
        for value in (statistics.median(values), min(values), max(values))
    )
    return "never" if least == "never" else f"{median} ({least} to {most})"


def to_target(run, target, column):
    if "confirmed" in run:
        return run["confirmed"][column] if run["confirmed"] else math.inf
    return next((value for value, score in zip(run[column], run["score"], strict=True) if score >= target), math.inf)


def row(task, record):
    form = "{:.0%}" if task.metric == "eval_success" else "{:,.0f}" if abs(task.target) > 100 else "{:.3g}"
    runs = record["runs"]
    cells = (
        task.title,
        len(runs),
        spread([run["test"] for run in runs], form) if "test" in runs[0] else "none",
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
        lines += ["| task | seeds | test | last score | at steps | published | target | steps to it | minutes to it |"]
        lines += ["|---" * 9 + "|", *(row(TASKS[name], record) for name, record in records.items()), ""]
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
    parser.add_argument("--jobs", type=int, choices=range(1, 65), default=1, metavar="N", help="tasks at a time")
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
    pool, chosen = ThreadPoolExecutor(args.jobs), () if args.page else args.tasks or TASKS
    names = {pool.submit(measure, TASKS[name], args.seeds, args.out / name, args.jobs): name for name in chosen}
    try:
        for done in as_completed(names):
            records[name := names[done]] = done.result()
            write(records, args.docs)
            print(row(TASKS[name], records[name]), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
