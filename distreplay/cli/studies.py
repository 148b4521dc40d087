"""Commands that run many seeds, and look at what runs left."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from distreplay.cli.runs import Address, ConfigName, Overrides
from distreplay.core.errors import InputError, Unreadable
from distreplay.core.files import is_uri, make_folder, replace_file
from distreplay.core.imports import require_extra

if TYPE_CHECKING:
    from distreplay.collecting.messages import Score
    from distreplay.config.schema import Config
    from distreplay.runtime.needs import Needs


def sweep(
    config: ConfigName,
    overrides: Overrides = None,
    seeds: Annotated[int, Option(min=1, help="How many, from run.seed on; 1,000 runs in all at most.")] = 3,
    grid: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="Values to try; repeatable.")] = None,
    out: Annotated[str | None, Option(help="A folder or a bucket's URI. Left out: runs/<CONFIG>-sweep.")] = None,
    parallel: Annotated[int | None, Option(min=1, help="Runs at a time. Left out: 1, or with --slurm all.")] = None,
    address: Address = None,
    slurm: Annotated[bool, Option("--slurm", help="Write a SLURM array for sbatch, and run nothing.")] = False,
    ranges: Annotated[
        list[str] | None, Option("--range", metavar="KEY=[log:]LOW..HIGH", help="For Optuna to search; repeatable.")
    ] = None,
    trials: Annotated[int | None, Option(min=1, help="Settings for Optuna to try. Left out: 20 with --range.")] = None,
    prune: Annotated[bool, Option(help="In a search, stop the trials that score below the median.")] = True,
) -> None:
    """Train over seeds and a grid, or search ranges for the best settings. Run it again to go on after a stop."""
    from distreplay.runtime.jobs import sweep as sweeps

    if address and slurm:
        raise InputError("--address and --slurm both say where to run. Give one.")
    default = f"runs/{Path(config).stem}-sweep"
    if ranges or trials:
        trials, out = trials or 20, out or default
        if address or slurm or is_uri(out):
            raise InputError("A search runs from this machine, into a folder. For a cluster, set runtime.address.")
        if trials * seeds > sweeps.MAX_TRIALS or not (ranges or grid):
            raise InputError(f"A search needs a --range or a --grid, and at most {sweeps.MAX_TRIALS:,} runs.")
        require_extra("optuna", "search", "A search")
        from distreplay.runtime.jobs.search import Search
        from distreplay.runtime.jobs.search_space import SearchSpace

        space = SearchSpace(config, overrides or (), ranges or (), grid or (), seeds, Path(out).expanduser())
        _check(space.ends(), parallel)
        raise Exit(Search(space, parallel or 1, _play_best).run(trials, prune))
    runs = sweeps.plan(config, overrides or (), grid or (), seeds, out := out or default)
    parallel = parallel and min(
        parallel, sweeps.MAX_TRIALS
    )  # more would change nothing, and may be too many for sbatch
    if any(trial.config.env.exclusive for trial in runs):
        parallel = parallel or 1
    if not address or is_uri(out):
        sweeps.refuse_other_runs(runs)
    logs = Path(default if is_uri(out) else out).expanduser()
    if address:
        from distreplay.runtime.jobs.dashboard import Jobs

        _refuse_parallel([trial.config for trial in runs], parallel)
        with sweeps.alone_in(out if is_uri(out) else f"{address.rstrip('/')}/{out}", local=False):
            raise Exit(sweeps.run_on(Jobs(address), runs, parallel or 1))
    needs = _check([trial.config for trial in runs[::seeds]], parallel, slurm)
    if not slurm:
        from distreplay.runtime.jobs.survivors import Survivors

        with sweeps.alone_in(out, local=not is_uri(out)):
            raise Exit(sweeps.run_here(runs, logs, parallel or 1, Survivors()))
    from distreplay.runtime.jobs.slurm import array_script

    text = array_script(runs, logs, parallel or 0, needs)
    script = make_folder(logs) / "sweep.sbatch"
    replace_file(script, text.encode())
    print(f"Wrote an array of {len(runs)} runs. Start or resume it with: sbatch {shlex.quote(str(script))}")


def _check(configs: Sequence["Config"], parallel: int | None, slurm: bool = False) -> list["Needs"]:
    """Check each config. An exclusive env is left to its runs, but for the one look that sizes SLURM's tasks."""
    from distreplay.checks.exclusive import refuse_second_instance
    from distreplay.core.imports import look_in
    from distreplay.envs.build import EnvFactory
    from distreplay.runtime.launch import check

    _refuse_parallel(configs, parallel)
    exclusive = [config for config in configs if config.env.is_exclusive]
    for config in exclusive:
        look_in(config.run.code)
        refuse_second_instance(config, EnvFactory(config.env))
    built = [config for config in configs if not config.env.is_exclusive]
    if slurm and exclusive:
        built.append(max(exclusive, key=lambda config: config.replay.capacity))
    return [check(config.resolved(), here=not slurm) for config in built]


def _refuse_parallel(configs: Sequence["Config"], parallel: int | None) -> None:
    if parallel and parallel > 1 and any(config.env.exclusive for config in configs):
        raise InputError(f"--parallel is {parallel}, but with env.exclusive only one run at a time can have the env.")


def _play_best(run_dir: str, episodes: int, seed: int) -> "Score":
    """An exclusive env gets a process of its own each time, as some cannot be built twice in one."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    from distreplay.checkpoint.folder import RunFolder
    from distreplay.config.schema import load_config

    if not load_config(RunFolder(run_dir).config).env.is_exclusive:
        return _play_here(run_dir, episodes, seed)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_play_here, run_dir, episodes, seed).result()


def _play_here(run_dir: str, episodes: int, seed: int) -> "Score":
    from distreplay.cli.saved_policy import SavedPolicy

    return SavedPolicy(run_dir).play(episodes, seed)


def plot(
    runs: Annotated[list[str], Argument(metavar="RUN_DIR...", help="Runs, or folders that hold runs at any depth.")],
    out: Annotated[Path, Option(help="A .png, .svg or .pdf to write.")] = Path("curves.png"),
    metric: Annotated[
        str | None,
        Option(help="return, success, or a curve such as loss/critic. Left out: success, where all have it."),
    ] = None,
    x: Annotated[Literal["env_steps", "updates", "seconds"] | None, Option(help="Left out: env steps.")] = None,
) -> None:
    """Draw learning curves. Runs that differ only in their seed make one curve, with their range."""
    import numpy as np

    from distreplay.checkpoint.mirrored import readable, runs_below
    from distreplay.config.reader import read_config
    from distreplay.config.schema import Config
    from distreplay.metrics.curves import Curve, draw, grouped, read_scores, with_events
    from distreplay.runtime.jobs.sweep import settings_of

    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out must end in .png, .svg or .pdf, not {out.name!r}.")
    curves: list[Curve] = []
    tag = None if metric in (None, "return", "success") else metric
    for location in dict.fromkeys(run for top in runs for run in runs_below(top)):
        with readable(location, () if tag else ("config.yaml", "eval.csv")) as folder:
            try:
                columns = read_scores(folder.scores)
                config = read_config(Config, folder.config)
            except Unreadable:
                raise
            except InputError as error:
                print(f"{location} is left out. {error}")
                continue
            if columns:
                curve = Curve(settings_of(config), columns, str(config.run.seed))
                curves.append(with_events(curve, folder.path, tag) if tag else curve)
    if not curves:
        raise InputError(f"No run in {', '.join(runs)} has an evaluation yet.")
    succeeds = not tag and all(np.isfinite(curve.columns["eval_success"]).all() for curve in curves)
    if metric == "success" and not succeeds:
        raise InputError("Not every run's env reports success. Use --metric return.")
    along = x or ("env_steps" if all(curve.columns["env_steps"].any() for curve in curves) else "updates")
    make_folder(out.parent)
    draw(groups := grouped(curves), out, along, tag or f"eval_{metric or ('success' if succeeds else 'return')}")
    for label, group in groups.items():
        if len({curve.seed for curve in group}) < len(group):
            print(f"Runs of {label} share a seed too. If their code differs, which no setting shows, plot them apart.")
    print(f"Wrote {out}: {len(curves)} runs in {len(groups)} curve{'s' * (len(groups) > 1)}.")


def inspect(
    path: Annotated[str, Argument(metavar="PATH", help="A run, one of its checkpoints, or a saved replay.")],
    verify: Annotated[bool, Option("--verify", help="Also check every stored step against its checksum.")] = False,
) -> None:
    """Describe a checkpoint or a saved replay, as JSON."""
    from distreplay.checkpoint.describe import describe
    from distreplay.checkpoint.mirrored import readable

    if not is_uri(path):
        print(json.dumps(describe(Path(os.path.expanduser(path)), verify), indent=2, ensure_ascii=False))
        return
    if verify:
        raise InputError("--verify reads the whole replay, which stays in its bucket. A resume checks it.")
    with readable(path) as folder:
        print(json.dumps(describe(folder.path), indent=2, ensure_ascii=False))
