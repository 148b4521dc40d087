"""Commands that make and use datasets."""

import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from distreplay.cli.runs import Overrides, Which
from distreplay.errors import InputError
from distreplay.files import new_folder

SCRIPTED = ("random", "pendulum", "maze", "dot")

Source = Annotated[Path, Argument(metavar="DATASET", help="A Minari dataset, a saved buffer or a run's folder.")]
NewDataset = Annotated[Path, Option(help="The folder to make.")]


def collect(
    source: Annotated[str, Argument(metavar="SOURCE", help="A run's folder; or with --policy, a config or preset.")],
    out: NewDataset,
    overrides: Overrides = None,
    policy: Annotated[str | None, Option(help=f"{', '.join(SCRIPTED)}, or your own module:function.")] = None,
    episodes: Annotated[int, Option(min=1)] = 100,
    seed: Annotated[int, Option(min=0)] = 0,
    noise: Annotated[float, Option(min=0, max=1, help="Gaussian, where actions span -1..1; or a random rate.")] = 0.0,
    which: Which = "best",
    videos: Annotated[
        Literal["gif", "mp4"] | None, Option(help="Write a video of each episode, and no dataset.")
    ] = None,
) -> None:
    """Record episodes of a saved or scripted policy as a Minari dataset, or as videos."""
    from distreplay.checkpoint.folder import RunFolder
    from distreplay.config.schema import load_config
    from distreplay.datasets import write_dataset
    from distreplay.envs.build import EnvFactory, can_render
    from distreplay.loops.env_runner import EnvRunner
    from distreplay.loops.messages import Score
    from distreplay.loops.record import record
    from distreplay.runtime.checks.preflight import env_and_reward

    folder = RunFolder(source)
    is_run = os.path.isfile(folder.config)
    if not is_run and policy is None:
        raise InputError(f"{source} is not a run's folder, so it has no saved policy. Give a --policy.")
    config = load_config(folder.config if is_run else source, overrides or ())
    factory = EnvFactory(config.env) if policy else env_and_reward(config, folder.reward)[0]
    runner = EnvRunner(factory, "collect", render=bool(videos))
    score = Score([], [], 0)
    try:
        if videos and not can_render(runner.env):
            raise InputError(f"--videos needs rgb_array frames, and {config.env.id} cannot draw them here.")
        if policy is None:
            from distreplay.policy import load_policy

            act: Callable[[Any], Any] = load_policy(source, which)
        else:
            act = _scripted(policy)(runner.env)

        def recorded() -> Iterator[Any]:
            for episode, outcome in record(runner, act, episodes, seed, noise, config.eval.max_steps, bool(videos)):
                score.outcomes.append(outcome)
                yield episode

        if videos:
            steps = _write_videos(out, recorded(), videos, runner.env.metadata.get("render_fps") or 30)
        else:
            steps = write_dataset(out, recorded(), runner.env.observation_space, runner.env.action_space)
    finally:
        runner.env.close()
    success = "" if score.success is None else f", success {score.success:.0%}"
    print(f"Wrote {episodes:,} episodes ({steps:,} steps) to {out}: return {score.mean_return:.1f}{success}.")


def fit_prior(
    dataset: Source,
    out: Annotated[Path, Option(help="The file to write, for agent.prior.path.")],
    history: Annotated[int, Option(min=1, max=1000, help="How many past actions it reads.")] = 1,
    updates: Annotated[int, Option(min=1)] = 1500,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Fit a state-free action prior to a dataset's actions."""
    from distreplay.datasets import read_dataset

    if os.path.lexists(out):
        raise InputError(f"{out} exists. Remove it, or choose another path.")
    data = read_dataset(dataset)
    import torch

    from distreplay.agents.prior.file import write_prior
    from distreplay.agents.prior.fit import fit_prior as fit

    torch.set_num_threads(1)
    prior, report = fit([episode.action for episode in data], data.action, history=history, updates=updates, seed=seed)
    write_prior(out, prior)
    print(f"Wrote {out}: " + ", ".join(f"{name.replace('_', ' ')} {value:.5g}" for name, value in report.items()) + ".")


def export(dataset: Source, out: NewDataset) -> None:
    """Write a saved buffer, or a run's replay, as a Minari dataset."""
    from distreplay.datasets import read_dataset, write_dataset

    data = read_dataset(dataset)
    print(f"Wrote {write_dataset(out, data, data.obs, data.action):,} steps to {out}.")


def _scripted(name: str) -> Callable[[Any], Callable[[Any], Any]]:
    from distreplay.imports import import_path

    if ":" not in name and name not in SCRIPTED:
        raise InputError(
            f"--policy {name} was not found. Give {', '.join(SCRIPTED)}; or module:function, where the function "
            "takes the env and returns a function from an observation to an action."
        )
    make = import_path(name if ":" in name else f"distreplay.envs.scripted:{name}", "--policy")
    try:
        inspect.signature(make).bind("env")
    except (TypeError, ValueError):
        raise InputError(f"--policy {name} must take one argument, the env, and return the policy.") from None
    return make


def _write_videos(folder: Path, episodes: Iterator[Any], kind: str, fps: float) -> int:
    from distreplay.media import write_video

    steps = 0
    with new_folder(folder) as new:
        for number, episode in enumerate(episodes):
            write_video(new / f"episode-{number}.{kind}", episode.extra["frames"], fps)
            steps += len(episode)
    return steps
