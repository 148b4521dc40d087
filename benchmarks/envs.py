"""Try the envs of Gymnasium, Gymnasium-Robotics, EnvPool, ALE and PettingZoo, and write the table in docs/tried.md.

    python -m benchmarks.envs                    # one id of each family, but for those that have passed or are refused
    python -m benchmarks.envs 'Fetch|Pong'       # only those that match, whatever they gave before
    python -m benchmarks.envs --every-id Ant     # every id of a family, and not only its first
    python -m benchmarks.envs --page             # try nothing, and write the table again

For each id, `init` writes a config, 200 steps train, and a plain loop over the package's own env plays the stored
actions again. Each id has a process of its own, so a segfault or a hang counts as a crash. The exit status is 1 if any
crashed or differed. Results are kept in --results.

Beside the `dev` extra, some ids need `pip install pymunk jax flax multi-agent-ale-py`. The last needs its ROMs, and
EnvPool's Procgen needs Qt 5 (`apt install libqt5gui5`).
"""

import argparse
import gc
import io
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import yaml

import distreplay
from benchmarks.env_families import Task, families
from benchmarks.plain_loops import Differs, compare
from distreplay.cli.configs import init
from distreplay.collecting.env_loop import EnvLoop
from distreplay.core.errors import InputError
from distreplay.core.recorder import Recorder
from distreplay.datasets import read_dataset
from distreplay.envs.randomness import env_seed
from distreplay.envs.registry import find_vector_env
from distreplay.envs.rendering import use_headless_defaults

PAGE = Path(__file__).parent.parent / "docs/tried.md"
STEPS = 200
EPISODE_STEPS = 20  # so that the steps cross resets, and hindsight has whole episodes to learn from
SECONDS = 600
SHORT_RUN = (
    f"runtime.mode=serial run.env_steps={STEPS} run.stop_at=null replay.min_size=100 replay.capacity=2000 "
    f"learner.batch_size=4 learner.updates_per_step=0.03 eval.every_steps={STEPS} eval.episodes=1 eval.max_steps=3 "
    "eval.video=false eval.confirm_episodes=0 workers.random_steps=160"
).split()
SMALL_BTR = ["agent.encoder.channels=[2,2]", "agent.hidden=[16]"]  # the network for large images takes minutes
SHORTENED = {  # in the table's causes
    r"in it the (\w+)_space of.*": r"their \1 spaces differ.",
    r"has \d+ values, but the action .* in all": "has a flag for each combination of choices, not for each choice",
    r'File ".*" does not exist': "its .cfg file must be named in env.kwargs",
    r"/\S*/site-packages/": "",
}
ALE_VECTOR = ["env.vector=true", "env.atari=false", "env.frame_stack=1"]


class Watch:
    """Notes what a stored episode does not say: the worker's seeds, and the row of the env that played it."""

    def __init__(self):
        self.seeds = None
        self.rows = {}  # by the episode's id

    def __enter__(self):
        reset, begin = EnvLoop.reset, Recorder.begin

        def watched_reset(loop, seeds, *args):
            if "(worker" in loop.envs.name:
                self.seeds = [env_seed(seed) for seed in seeds]
            return reset(loop, seeds, *args)

        def watched_begin(recorder, envs, ids, obs):
            self.rows.update(zip(ids.tolist(), envs.tolist(), strict=True))
            return begin(recorder, envs, ids, obs)

        self._patches = (
            mock.patch.object(EnvLoop, "reset", watched_reset),
            mock.patch.object(Recorder, "begin", watched_begin),
        )
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *_):
        for patch in self._patches:
            patch.stop()


def attempt(task, folder):
    """Return the verdict on a task, and its cause."""
    file = folder / "config.yaml"
    limit = EPISODE_STEPS
    try:
        init(task.env_id, file)
    except InputError as error:
        return "refused", str(error)
    if task.kind == "envpool":
        limit = min(limit, find_vector_env(task.env_id)[0].max_episode_steps or limit)
    overrides = ALE_VECTOR if task.kind == "ale vector" else [f"env.max_episode_steps={limit}"]
    config = yaml.safe_load(file.read_text())
    if config["agent"]["name"] == "btr":
        overrides = [*overrides, *SMALL_BTR]
    with Watch() as watch:
        summary = distreplay.train(file, *SHORT_RUN, *overrides, f"run.dir={folder / 'run'}")
    by_row = defaultdict(list)
    for episode in sorted(read_dataset(folder / "run"), key=lambda episode: (episode.id, episode.start)):
        by_row[watch.rows[episode.id]].append(episode)
    try:
        compared = compare(task, config["env"], limit, watch.seeds, by_row)
    except Differs as error:
        return "differs", str(error)
    if compared != STEPS or not summary["updates"]:
        return "differs", f"{compared} steps were stored, and {summary['updates']} updates made."
    return "passes", ""


def in_a_process(task):
    """`attempt` in a fork of this process, which has imported all that is slow to import."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        began = time.monotonic()
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            try:
                signal.alarm(SECONDS)
                output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
                os.dup2(output, 1)
                os.dup2(output, 2)
                os.chdir(folder)
                (folder / "verdict").write_text(json.dumps(attempt(task, folder)))
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(0)
        _, status, usage = os.wait4(child, 0)
        if (folder / "verdict").exists():
            verdict, cause = json.loads((folder / "verdict").read_text())
        else:
            killed = signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else ""
            verdict, cause = "crashes", (folder / "output").read_text(errors="replace")[-1500:] + killed
    seconds = {"seconds": round(time.monotonic() - began, 1), "cpu": round(usage.ru_utime + usage.ru_stime, 1)}
    return {"verdict": verdict, "cause": cause, **seconds}


def warm_up():
    """Load what every run needs, such as the replay's compiled kernels, once for all the forks."""
    for env_id in ("CartPole-v1", "Pendulum-v1", "distreplay/BitFlip-v0", "distreplay/Dot-v0"):
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            attempt(Task("", "plain", env_id), Path(folder))
    gc.freeze()


def table(found, results):
    counts = defaultdict(Counter)
    causes = defaultdict(list)
    for family in found:
        first = family[0]
        result = results.get(first.name, {"verdict": "untried", "cause": ""})
        counts[first.group].update({"ids": len(family), "families": 1, result["verdict"]: 1})
        if result["verdict"] != "passes":
            name = first.name.removesuffix(":parallel_env")
            causes[result["verdict"], _in_short(result["cause"], first)].append(f"`{name}`")
    columns = ("ids", "families", "passes", "refused", "differs", "crashes")
    lines = ["| package | ids | families | pass | are refused | differ | crash |", "|---" * 7 + "|"]
    for group, count in [*counts.items(), ("**all**", sum(counts.values(), Counter()))]:
        lines.append(f"| {group} | {' | '.join(f'{count[column]:,}' for column in columns)} |")
    lines += ["", "| id | verdict | cause |", "|---|---|---|"]
    lines += [f"| {', '.join(names)} | {verdict} | {cause} |" for (verdict, cause), names in causes.items()]
    return "\n".join(lines)


def _in_short(cause, task):
    """The first sentence of an error, without the id and the sizes that tell one env's from another's."""
    cause = re.sub(r"(env\.id )?'?(envpool:)?" + re.escape(task.env_id.removeprefix("envpool:")) + "'?", "it", cause)
    for pattern, short in SHORTENED.items():
        cause = re.sub(pattern, short, cause)
    sentence = re.split(r"(?<=\.) (?=[A-Z])|\n", cause)[0]
    return sentence[:1].upper() + sentence[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", help="a regular expression for the ids to try")
    parser.add_argument("--every-id", action="store_true")
    parser.add_argument("--page", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("runs/envs.json"))
    args = parser.parse_args()
    use_headless_defaults()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    found = families()
    tasks = [task for family in found for task in (family if args.every_id else family[:1])]
    if args.pattern:
        tasks = [task for task in tasks if re.search(args.pattern, task.name)]
    else:
        tasks = [task for task in tasks if results.get(task.name, {}).get("verdict") not in ("passes", "refused")]
    if tasks and not args.page:
        warm_up()
        args.results.parent.mkdir(parents=True, exist_ok=True)
        for task in tasks:
            result = results[task.name] = in_a_process(task)
            args.results.write_text(json.dumps(results, indent=1))
            print(f"{task.name}: {result['verdict']} in {result['seconds']} s. {result['cause']}", flush=True)
    before, _, rest = PAGE.read_text().partition("<!-- table -->")
    after = rest.partition("<!-- end -->")[2]
    PAGE.write_text(f"{before}<!-- table -->\n{table(found, results)}\n<!-- end -->{after}")
    return int(any(result["verdict"] in ("differs", "crashes") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
