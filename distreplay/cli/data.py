"""Commands that make and use datasets."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from distreplay.cli.runs import Overrides, Which
from distreplay.errors import InputError

Source = Annotated[Path, Argument(metavar="DATASET", help="A Minari dataset, a saved buffer or a run's folder.")]
NewDataset = Annotated[Path, Option(help="The folder of the new Minari dataset.")]


def collect(
    source: Annotated[str, Argument(metavar="SOURCE", help="A run's folder; or with --policy, a config or preset.")],
    out: NewDataset,
    overrides: Overrides = None,
    policy: Annotated[str | None, Option(help="random, pendulum, maze, or your own module:function.")] = None,
    episodes: Annotated[int, Option(min=1)] = 100,
    seed: Annotated[int, Option(min=0)] = 0,
    noise: Annotated[float, Option(min=0, max=1, help="Gaussian, where actions span -1..1; or a random rate.")] = 0.0,
    which: Which = "best",
) -> None:
    """Record episodes of a saved or scripted policy as a Minari dataset."""
    from distreplay.checkpoint.folder import RunFolder
    from distreplay.config.schema import load_config
    from distreplay.datasets import write_dataset
    from distreplay.envs.build import EnvFactory
    from distreplay.loops.messages import Score
    from distreplay.loops.playing import Player
    from distreplay.loops.record import record

    folder = RunFolder(source)
    is_run = os.path.isfile(folder.config)
    if not is_run and policy is None:
        raise InputError(f"{source} is not a run's folder, so it has no saved policy. Give a --policy.")
    config = load_config(folder.config if is_run else source, overrides or ())
    player = Player(EnvFactory(config.env), "collect")
    score = Score([], [], 0)
    try:
        if policy is None:
            from distreplay.policy import load_policy

            act: Callable[[Any], Any] = load_policy(source, which)
        else:
            act = _scripted(policy)(player.env)

        def recorded() -> Iterator[Any]:
            for episode, outcome in record(player, act, episodes, seed, noise, config.eval.max_steps):
                score.outcomes.append(outcome)
                yield episode

        steps = write_dataset(out, recorded(), player.env.observation_space, player.env.action_space)
    finally:
        player.env.close()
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

    from distreplay.agents.fit_prior import fit_prior as fit
    from distreplay.agents.prior_file import write_prior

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
    import sys

    from distreplay.envs.registry import load_module

    module, _, function = name.rpartition(":")
    module, found = module or "distreplay.envs.scripted", None
    if all(part.isidentifier() for part in module.split(".")):
        try:
            load_module(module, name, os.getcwd())
            found = getattr(sys.modules[module], function, None)
        except InputError:
            found = None
    if not callable(found):
        raise InputError(
            f"--policy {name} was not found. Give random, pendulum or maze; or module:function, where the function "
            "takes the env and returns a function from an observation to an action."
        )
    return found
