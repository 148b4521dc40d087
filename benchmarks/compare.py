"""distreplay and its peers, turn about. `make bench` installs them and runs this.

It writes the table in docs/performance.md, its plot, and the single measurements to docs/performance.json. With the
names of some parts, it measures those and keeps the others.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import machine
from distreplay.loops.hardware import cpu_has_bfloat16

ROOT = Path(__file__).parent.parent
PAGE, DATA, PLOT = (ROOT / f"docs/performance.{kind}" for kind in ("md", "json", "svg"))
ROUNDS, RUNS, SEEDS = 7, 3, 5
NAMES = {"sb3": "Stable-Baselines3", "tianshou": "Tianshou", "torchrl": "TorchRL", "rllib": "RLlib", "cpprb": "cpprb"}


@contextlib.contextmanager
def contender(script, name, *arguments):
    """Its HOME keeps a peer's Ray from asking the cloud metadata addresses, and Ray listens on loopback only."""
    own = Path(sys.prefix, "peers", name.split("_")[0], "bin/python")
    line = [own if own.exists() else sys.executable, ROOT / "benchmarks/peers" / script, name, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as errors:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        quiet = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables = os.environ | quiet | ({"OMP_NUM_THREADS": "1"} if script == "buffers.py" else {})
        with subprocess.Popen(
            line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=variables, text=True
        ) as process:

            def ask(question=None):
                if question:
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


def whole_run(name, *arguments):
    with contender("trainers.py", name, *arguments) as ask:
        return ask()


def train(*words):
    """Seconds from the command to its end, and its summary."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "distreplay", "train", *words, f"run.dir={folder}"], check=True, capture_output=True
        )
        return time.perf_counter() - start, json.loads(Path(folder, "summary.json").read_text())


def sac():
    precisions = ["bfloat16", "float32"] if cpu_has_bfloat16() else ["float32"]
    entries = [(name, threads) for threads in (1, 2) for name in ("sb3_sac", "distreplay_sac")]
    entries = [(*e, *p) for e in entries for p in ([[x] for x in precisions] if "distreplay" in e[0] else [[]])]
    rounds = [[whole_run(*entry) for entry in entries] for _ in range(RUNS)]
    found = {" ".join(map(str, entry)): [one[i] for one in rounds] for i, entry in enumerate(entries)}
    return found | {f"rllib_sac {threads}": [whole_run("rllib_sac", threads)] for threads in (1, 2)}


def reach():
    found = {"distreplay": [], "sb3": []}
    for seed in range(SEEDS):
        seconds, summary = train("fetch_reach_her", f"run.seed={seed}")
        assert summary["status"] == "solved"
        found["distreplay"].append(seconds)
        start = time.perf_counter()
        assert whole_run("sb3_reach", seed) < 50_000
        found["sb3"].append(time.perf_counter() - start)
    return found


def start_up():
    runs = [train("pendulum_sac", "run.env_steps=600")[1] for _ in range(RUNS + 1)]
    return {"distreplay": [summary["first_update_seconds"] for summary in runs[1:]]}


PARTS = {
    "draw": lambda: race(distreplay=2000, distreplay_10m=2000, tianshou=1000, cpprb=1000, torchrl=500),
    "shards": lambda: race(distreplay_shards=4000, distreplay_shards_blocking=100, cpprb=2000, torchrl_ray=100),
    "hindsight": lambda: race(distreplay_hindsight=1000, sb3_hindsight=300),
    "insert": lambda: race(distreplay_insert=1000, cpprb_insert=1000),
    "sac": sac,
    "waiting": lambda: {"distreplay": [100 * whole_run("distreplay_sac", 1, "auto", "off") for _ in range(RUNS)]},
    "reach": reach,
    "start": start_up,
}


def rows(data):
    """The work, its unit, our values, and each peer's."""

    def of(part, name):
        return data[part]["values"][name]

    draws = {NAMES[name]: of("draw", name) for name in ("tianshou", "cpprb", "torchrl")}
    yield "Draw by priority and update, 1M steps", "µs", of("draw", "distreplay"), draws
    yield "The same, 10M steps", "µs", of("draw", "distreplay_10m"), {"itself at 1M": of("draw", "distreplay")}
    remote = {"cpprb in-process": of("shards", "cpprb"), "TorchRL on Ray": of("shards", "torchrl_ray")}
    yield "The same, 1M steps, `batches` from 2 Ray shards", "µs", of("shards", "distreplay_shards"), remote
    yield "The same, blocking `sample`", "µs", of("shards", "distreplay_shards_blocking"), {}
    plain = {"Stable-Baselines3's plain draw": of("hindsight", "sb3_hindsight")}
    yield "Hindsight, priorities and 3-step returns", "µs", of("hindsight", "distreplay_hindsight"), plain
    inserts = {"cpprb": of("insert", "cpprb_insert")}
    yield "Insert 1,000 steps with priorities", "µs", of("insert", "distreplay_insert"), inserts
    for key, ours in data["sac"]["values"].items():
        if key.startswith("distreplay"):
            _, threads, precision = key.split()
            peers = {NAMES[name]: of("sac", f"{name}_sac {threads}") for name in ("sb3", "rllib")}
            yield f"SAC in a whole run, {threads} thread{'s' * (threads != '1')}, {precision}", "updates/s", ours, peers
    yield "The learner's wait for batches, no rate limit", "%", of("waiting", "distreplay"), {}
    yield "FetchReach to 95%, start-up included", "s", of("reach", "distreplay"), {NAMES["sb3"]: of("reach", "sb3")}
    yield "From the command to the first update", "s", of("start", "distreplay"), {}


def spread(values):
    def shown(value):
        return f"{value:,.{int(median(values) < 20)}f}"

    return shown(median(values)) + (f" ({shown(min(values))}–{shown(max(values))})" if len(values) > 1 else "")


def report(data):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    lines, bars = ["| work | unit | distreplay | peer | its figure | times as fast |", "|---" * 6 + "|"], {}
    for work, unit, ours, peers in rows(data):
        start = f"| {work} | {unit} | {spread(ours)} |"
        for peer, theirs in peers.items() or [("", None)]:
            ratio = theirs and (median(theirs) / median(ours)) ** (-1 if unit == "updates/s" else 1)
            lines.append(f"{start} {peer} | {spread(theirs)} | {ratio:.2f} |" if peer else f"{start} | | |")
            start = "| | | |"
            if peer and not peer.startswith("itself"):
                bars[f"{work.replace('`', '').replace('The same', 'Draw and update')}\nagainst {peer}"] = ratio
    machines = "; ".join(dict.fromkeys(part["machine"] for part in data.values()))
    table = "\n".join([f"{machines}.", "", *lines])
    PAGE.write_text(re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: table + "\n", PAGE.read_text()))
    print(table)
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
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - PARTS.keys():
        parser.error(f"{unknown.pop()} is not a part")
    data = json.loads(DATA.read_text()) if DATA.exists() else {}
    for part in chosen:
        values = {name: [round(value, 2) for value in found] for name, found in PARTS[part]().items()}
        data[part] = {"machine": machine(), "values": values}
        print(part, {name: spread(found) for name, found in values.items()}, flush=True)
        DATA.write_text("{\n" + ",\n".join(f' "{name}": {json.dumps(one)}' for name, one in data.items()) + "\n}\n")
    if data.keys() == PARTS.keys():
        report(data)


if __name__ == "__main__":
    main()
