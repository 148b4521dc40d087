"""distreplay and its peers, turn about. `make bench` installs them and runs this.

It writes the table in docs/performance.md, its plot, and the single measurements to docs/performance.json. With the
names of some parts, it measures those and keeps the others. The slow parts run only when they are named.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean, median

from benchmarks.common import machine
from distreplay import __version__

ROOT, PEERS = Path(__file__).parent.parent, Path(sys.prefix, "peers")
PAGE, DATA, PLOT = (ROOT / f"docs/performance.{kind}" for kind in ("md", "json", "svg"))
ROUNDS, RUNS = 7, 3
ENVIRONMENTS = {"sbx": "fast", "rltools": "fast", "tianshou": "tianshou", "torchrl": "torchrl", "rllib": "rllib"}
SB3, SBX_STEPS_A_CALL = "Stable-Baselines3", (8, 40)
AS_PEERS_STOP = "eval.confirm_episodes=0"  # at the first evaluation that reaches the score


def environment(cache=PEERS / "cache"):
    """Everyone may keep bytecode and compiled code, which a first start leaves for the next."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return variables | {"XDG_CACHE_HOME": str(cache), "DISTREPLAY_BUILDS_END_WITH_RUN": "1"}  # and disturb no other


@contextlib.contextmanager
def contender(script, name, *arguments, **where):
    """Its HOME keeps a peer's Ray from asking the cloud metadata addresses, and Ray listens on loopback only."""
    own = ENVIRONMENTS.get(name.split("_")[0])
    line = [PEERS / own / "bin/python" if own else sys.executable, ROOT / "benchmarks/peers" / script, name]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as errors:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        quiet = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables = environment(**where) | quiet | ({"OMP_NUM_THREADS": "1"} if script == "buffers.py" else {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen([*line, *map(str, arguments)], env=variables, text=True, **pipes) as process:

            def ask(question=""):
                print(question, file=process.stdin, flush=True)
                for answer in process.stdout:
                    if answer.startswith("result "):
                        return float(answer.split()[1])
                errors.seek(0)
                sys.exit(f"{name} failed:\n{errors.read()[-3000:]}")

            yield ask
            process.communicate()


def race(**calls):
    """Microseconds a call, in each round. The first round warms up, and is dropped."""
    with contextlib.ExitStack() as stack:
        asks = {name: stack.enter_context(contender("buffers.py", name)) for name in calls}
        for ask in asks.values():
            ask(1)
        rounds = [{name: ask(calls[name]) * 1e6 for name, ask in asks.items()} for _ in range(ROUNDS + 1)]
    return {name: [times[name] for times in rounds[1:]] for name in calls}


def turns(measures):
    """The figures of each function in a dict, from RUNS rounds in which they take turns."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(RUNS)]
    return {name: [figures[name] for figures in rounds] for name in measures}


def whole_run(name, *arguments, **where):
    with contender("trainers.py", name, *arguments, **where) as ask:
        return ask()


def train(*words, cache):
    """Run `distreplay train`, and return its summary."""
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "distreplay", "train", *words, f"run.dir={folder}"]
        if (done := subprocess.run(line, capture_output=True, text=True, env=environment(cache))).returncode:
            sys.exit(f"distreplay failed:\n{done.stderr[-3000:]}")
        return json.loads(Path(folder, "summary.json").read_text())


def second_starts(**commands):
    """The figures of each `command(seed, cache)`. Every run finds in its cache just what one first start left there.

    That start has the seed None, and may end as soon as it has compiled.
    """
    with tempfile.TemporaryDirectory() as folder:
        cache, first = Path(folder, "cache"), Path(folder, "first")
        cache.mkdir()
        for command in commands.values():
            command(None, cache)
        shutil.copytree(cache, first, symlinks=True)
        found = {name: [] for name in commands}
        for seed in range(RUNS):
            for name, command in commands.items():
                shutil.rmtree(cache)
                shutil.copytree(first, cache, symlinks=True)
                found[name].append(command(seed, cache))
                print(f"seed {seed}, {name}: {found[name][-1]:.1f}", file=sys.stderr, flush=True)
    return found


def row(work, unit, ours, peers=None):
    """A row of the table, with our figures and each peer's. In a unit that ends in /s, more is better."""

    def rounded(values):
        return [round(value, 2) for value in values]

    peers = {peer: rounded(values) for peer, values in (peers or {}).items()}
    return {"work": work, "unit": unit, "ours": rounded(ours), "peers": peers}


# Each part yields its rows. All the figures of a row come from one run of the part.


def sac(width):
    """Each peer has both cores, and counts with the fastest of its settings. The peers compute in float32."""
    from distreplay.learning.hardware import cpu_has_bfloat16

    precisions = ["bfloat16", "float32"] if cpu_has_bfloat16() else ["float32"]
    settings = [("SBX", "sbx_sac", steps) for steps in SBX_STEPS_A_CALL]
    settings += [("RLtools", "rltools_sac", threads) for threads in (1, 2)]
    with contextlib.ExitStack() as stack:
        measures = {precision: partial(whole_run, "distreplay_sac", width, precision) for precision in precisions}
        for peer, name, setting in settings:
            measures[peer, setting] = stack.enter_context(contender("trainers.py", name, width, setting))
            measures[peer, setting]()  # only once it is warm does the next one start
        found = turns(measures)
    ours = {precision: found.pop(precision) for precision in precisions}
    peers = {}
    for (peer, _), values in found.items():
        peers[peer] = max(peers.get(peer, values), values, key=median)
    for precision, values in ours.items():
        yield row(f"SAC in a whole run on HalfCheetah, {width} × {width}, in {precision}", "updates/s", values, peers)


def recurrent():
    found = turns({compiled: partial(whole_run, "distreplay_r2d2", compiled) for compiled in ("true", "false")})
    yield row("A whole run of `memory_r2d2`, compiled", "updates/s", found["true"], {"itself, eager": found["false"]})


def reach(peer, name):
    def ours(seed, cache):
        start = time.perf_counter()
        summary = train("fetch_reach_her", f"run.seed={seed or 0}", "learner.compile=true", AS_PEERS_STOP, cache=cache)
        assert summary["status"] == "solved"
        return time.perf_counter() - start

    def theirs(seed, cache):
        start = time.perf_counter()
        assert whole_run(name, seed or 0, cache=cache) <= 50_000
        return time.perf_counter() - start

    found = second_starts(ours=ours, theirs=theirs)
    yield row("FetchReach to 95%, start-up included, second start", "s", found["ours"], {peer: found["theirs"]})


def cheetah():
    """All three are scored alike. A run that misses the score ends the part, as it has no time to count."""
    every, episodes, short, most = 2500, 5, 7500, 200_000

    def timed(solves, seed, cache):
        start = time.perf_counter()
        assert solves(seed or 0, short if seed is None else most, cache) or seed is None, f"seed {seed} missed"
        return time.perf_counter() - start

    def ours(preset, seed, steps, cache):
        words = f"eval.every_steps={every} eval.episodes={episodes} run.seed={seed} run.env_steps={steps}"
        return train(preset, *words.split(), "learner.compile=true", AS_PEERS_STOP, cache=cache)["status"] == "solved"

    def sbx(seed, steps, cache):
        return whole_run("sbx_cheetah", seed, every, episodes, steps, cache=cache) <= steps

    runs = {"xqc": partial(ours, "halfcheetah_xqc"), "`halfcheetah_sac`": partial(ours, "halfcheetah_sac"), "SBX": sbx}
    found = second_starts(**{name: partial(timed, solves) for name, solves in runs.items()})
    yield row("HalfCheetah to 5,000 with `xqc`, start-up included, second start", "s", found.pop("xqc"), found)


def start_up():
    def ours(_, cache):
        return train("pendulum_sac", "run.env_steps=600", cache=cache)["first_update_seconds"]

    yield row("From the command to the first update, second start", "s", second_starts(ours=ours)["ours"])


def first_start():
    found = sides("first_runs", "compiled")["compiled"]
    yield row("From a first start with no cache to the compiled update, `halfcheetah_xqc`", "s", found)


def second_trial():
    yield row("A second trial of a search over `agent.lr`", "builds", sides("first_runs", "trial")["trial"])


def collect():
    """A worker against the very envs that it steps, so 1 is the most."""
    from benchmarks.collect import PAIRS, TASKS, measure

    for task, (_, env_id, count) in TASKS.items():
        found = measure(task)
        for prefix, (ours, alone) in PAIRS.items():
            yield row(f"One worker on {count} × `{prefix}{env_id}`", "steps/s", found[ours], {alone: found[alone]})


def sides(benchmark, *names):
    """The figures of each side of a module in benchmarks/speed, which take turns in processes of their own."""

    def measure(side):
        line = [sys.executable, "-m", f"benchmarks.speed.{benchmark}", side]
        if (done := subprocess.run(line, capture_output=True, text=True, env=environment(), cwd=ROOT)).returncode:
            sys.exit(f"{benchmark} {side} failed:\n{done.stderr[-3000:]}")
        return float(done.stdout.split()[-1])

    return turns({side: partial(measure, side) for side in names})


def many_envs():
    found = sides("many_envs", "run", "plain")
    work = "4,096 envs in torch, 8 batches of 8,192 for each step of them, an update that does nothing"
    yield row(work, "steps/s", found["run"], {"the plain loop": found["plain"]})


def atari_batches():
    found = sides("atari_batches", "run", "bare")
    work = "Batches of 512 Atari steps with priorities and n = 3, an update that does nothing"
    yield row(work, "batches/s", found["run"], {"a bare gather": found["bare"]})


def draw():
    found = race(distreplay=2000, distreplay_10m=2000, cpprb=1000)
    yield row("Draw by priority and update, 1M steps", "µs", found["distreplay"], {"cpprb": found["cpprb"]})
    yield row("Draw and update, 10M steps", "µs", found["distreplay_10m"], {"itself at 1M": found["distreplay"]})


def shards():
    found = race(distreplay_shards=2000, distreplay_shards_sample=200, distreplay_shards_blocking=200, cpprb=1000)
    yield row("`batches` from 2 Ray shards", "µs", found["distreplay_shards"], {"cpprb in-process": found["cpprb"]})
    yield row("A blocking `sample` from 2 Ray shards", "µs", found["distreplay_shards_sample"])
    yield row("The same, and `update_priorities`", "µs", found["distreplay_shards_blocking"])


def many_shards():
    from benchmarks.speed.shards import measure

    few, many = (by_role.sum(1).tolist() for by_role in measure().values())
    yield row("CPU of all processes for a batch of 256 from 16 shards", "µs", many, {"itself with 2": few})


def insert():
    ours, theirs = race(distreplay_insert=1000, cpprb_insert=1000).values()
    yield row("Insert 1,000 steps with priorities", "µs", ours, {"cpprb": theirs})


def hindsight():
    def turn(ask):
        """Microseconds a call, over at least 20 s."""
        seconds = []
        while sum(seconds) * 1000 < 20:
            seconds.append(ask(1000))
        return mean(seconds) * 1e6

    with contender("buffers.py", "distreplay_hindsight") as us, contender("buffers.py", "sb3_hindsight") as them:
        for ask in (us, them):
            ask(1000)
        ours, theirs = turns({"ours": partial(turn, us), SB3: partial(turn, them)}).values()
    yield row("Hindsight, priorities and 3-step returns", "µs", ours, {f"{SB3}'s plain draw": theirs})


def waiting():
    found = [whole_run("distreplay_waiting") for _ in range(RUNS)]
    yield row("The learner's wait for batches, no rate limit", "%", found)


def tianshou():
    ours, theirs = race(distreplay=2000, tianshou=1000).values()
    yield row("Draw by priority and update, 1M steps", "µs", ours, {"Tianshou": theirs})


def torchrl():
    found = race(distreplay=2000, torchrl=500, distreplay_shards=2000, torchrl_ray=100)
    yield row("Draw by priority and update, 1M steps", "µs", found["distreplay"], {"TorchRL": found["torchrl"]})
    yield row("`batches` from 2 Ray shards", "µs", found["distreplay_shards"], {"TorchRL on Ray": found["torchrl_ray"]})


def slow_sac(peer, name):
    """The peer counts with the faster of one thread and two."""
    theirs = {threads: partial(whole_run, name, threads) for threads in (1, 2)}
    found = turns({"ours": partial(whole_run, "distreplay_sac", 256), **theirs})
    best = max(found[1], found[2], key=median)
    yield row("SAC in a whole run on HalfCheetah, 256 × 256", "updates/s", found["ours"], {peer: best})


PARTS = {
    "sac": partial(sac, 256),
    "sac64": partial(sac, 64),
    "recurrent": recurrent,
    "reach": partial(reach, "SBX", "sbx_reach"),
    "start": start_up,
    "first_start": first_start,
    "second_trial": second_trial,
    "collect": collect,
    "many_envs": many_envs,
    "atari_batches": atari_batches,
    "insert": insert,
    "draw": draw,
    "shards": shards,
    "many_shards": many_shards,
    "hindsight": hindsight,
}
SLOW_PARTS = {
    "cheetah": cheetah,
    "waiting": waiting,
    "sb3": partial(slow_sac, SB3, "sb3_sac"),
    "sb3_reach": partial(reach, SB3, "sb3_reach"),
    "tianshou": tianshou,
    "torchrl": torchrl,
    "rllib": partial(slow_sac, "RLlib", "rllib_sac"),
}


def spread(values):
    def shown(value):
        return f"{value:,.{int(median(values) < 20)}f}"

    return shown(median(values)) + (f" ({shown(min(values))}–{shown(max(values))})" if len(values) > 1 else "")


def times_as_fast(row, peer):
    ratio = median(row["ours"]) / median(row["peers"][peer])
    return ratio if row["unit"].endswith("/s") else 1 / ratio


def table(rows):
    lines = ["| work | unit | distreplay | peer | its figure | times as fast |", "|---" * 6 + "|"]
    for row in rows:
        peers = [f"{peer} | {spread(theirs)} | {times_as_fast(row, peer):.2f}" for peer, theirs in row["peers"].items()]
        lines.append(f"| {row['work']} | {row['unit']} | {spread(row['ours'])} | {peers[0] if peers else '| |'} |")
        lines += [f"| | | | {cells} |" for cells in peers[1:]]
    return "\n".join(lines)


def report(data):
    """Write a table for each machine and version, and plot the first."""
    groups = {}
    for part in data.values():
        groups.setdefault(part["machine"], []).extend(part["rows"])
    tables = "\n".join(f"{where}.\n\n{table(rows)}\n" for where, rows in groups.items())
    PAGE.write_text(re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: tables, PAGE.read_text()))
    plot(next(iter(groups.values())))


def plot(rows):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    pairs = [(row, peer) for row in rows for peer in row["peers"] if not peer.startswith("itself")]
    bars = {f"{row['work'].replace('`', '')}\nagainst {peer}": times_as_fast(row, peer) for row, peer in pairs}
    with rc_context({"svg.fonttype": "none", "font.size": 8}):
        figure = Figure(figsize=(8, 0.4 * len(bars) + 0.6), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(
            axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1),
            [f"{r:.1f}×" for r in bars.values()],
            padding=3,
        )
        axes.set(xscale="log", xlabel="times as fast")
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(PLOT, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}; and the slow {', '.join(SLOW_PARTS)}")
    chosen, parts = parser.parse_args().parts or list(PARTS), PARTS | SLOW_PARTS
    if unknown := set(chosen) - parts.keys():
        parser.error(f"{unknown.pop()} is not a part")
    data = json.loads(DATA.read_text()) if DATA.exists() else {}
    for part in chosen:
        start = time.perf_counter()
        data[part] = {"machine": f"distreplay {__version__} on {machine()}", "rows": list(parts[part]())}
        print(f"{part}, in {time.perf_counter() - start:.0f} s:\n{table(data[part]['rows'])}\n", flush=True)
        data = {name: data[name] for name in parts if name in data}
        DATA.write_text("{\n" + ",\n".join(f' "{name}": {json.dumps(one)}' for name, one in data.items()) + "\n}\n")
    report(data)
    print(f"{data[chosen[0]]['machine']}.\n\n{table(row for part in chosen for row in data[part]['rows'])}")


if __name__ == "__main__":
    main()
