"""Commands that make datasets and videos, and fit priors and rewards to them."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from distreplay.cli.progress import Show, counted, progress_line
from distreplay.cli.runs import Overrides, Which
from distreplay.core.errors import InputError
from distreplay.core.files import make_folder, new_folder, refuse_existing
from distreplay.core.imports import import_path, require_extra

SCRIPTED = ("random", "pendulum", "maze", "dot")
MAX_UPDATES = 1_000_000_000

Source = Annotated[Path, Argument(metavar="DATASET", help="A Minari dataset, a saved buffer or a run's folder.")]
Seed = Annotated[int, Option(min=0, max=2**64 - 1)]
Split = Annotated[bool, Option("--split", help="End an episode at each terminated or truncated flag inside it.")]
NewDataset = Annotated[Path, Option(help="The folder to make.")]


def collect(
    source: Annotated[str, Argument(metavar="SOURCE", help="A run's folder; or with --policy, a config or preset.")],
    out: NewDataset,
    overrides: Overrides = None,
    policy: Annotated[str | None, Option(help=f"{', '.join(SCRIPTED)}, or your own module:function.")] = None,
    episodes: Annotated[int, Option(min=1, max=100_000_000)] = 100,
    seed: Seed = 0,
    noise: Annotated[float, Option(min=0, max=1, help="Gaussian, where actions span -1..1; or a random rate.")] = 0.0,
    which: Which = "best",
    videos: Annotated[
        Literal["gif", "mp4"] | None,
        Option(case_sensitive=False, help="Write a video of each episode, and no dataset."),
    ] = None,
    frames: Annotated[bool, Option("--frames", help="Keep each step's rendered frame, for a learned reward.")] = False,
) -> None:
    """Record episodes of a saved or scripted policy as a Minari dataset, or as videos."""
    from dataclasses import replace

    import numpy as np

    from distreplay.checkpoint.folder import RunFolder
    from distreplay.checks.preflight import policy_factory
    from distreplay.collecting.collect import Collector
    from distreplay.collecting.messages import Score
    from distreplay.config.schema import load_config
    from distreplay.datasets import write_dataset
    from distreplay.datasets.recording import Recording
    from distreplay.envs.build import EnvFactory
    from distreplay.envs.randomness import GlobalRandom
    from distreplay.envs.rendering import frame_rate, why_no_frames
    from distreplay.envs.schedule import last_levels

    folder = RunFolder(source)
    is_run = os.path.isfile(folder.config)
    if not is_run and policy is None:
        raise InputError(f"{source} is not a run's folder, so it has no saved policy. Give a --policy.")
    config = load_config(folder.config if is_run else source, overrides or ())
    settings = replace(config.env, schedule=last_levels(config.env.schedule))
    factory = EnvFactory(settings) if policy else policy_factory(config, settings, folder.reward)
    score = Score([], [], 0)
    film = bool(videos) or frames
    dropped = [key for key, how in config.replay.storage.items() if how == "drop"]
    written = 0
    with (
        GlobalRandom(seed),
        progress_line() as show,
        # A saved policy follows masks only if its run did.
        closing(Collector(factory, film=film, dropped=dropped, find_masks=bool(policy))) as collector,
    ):
        env = collector.shown_env()
        if film and (fault := why_no_frames(env)):
            option = "--videos" if videos else "--frames"
            raise InputError(f"{option} needs rgb_array frames, but {config.env.id} {fault}")
        if frames and not collector.description.shows_last_frames:
            raise InputError(f"--frames needs each episode's last state, and {config.env.id} resets itself from it.")
        if policy:
            legalize = np.random.default_rng(seed) if policy.lower() == "random" else None
            actor = collector.actor_of(_scripted(policy)(env), legalize)
        else:
            actor = _saved_actor(source, which, collector)

        def on_step(length: int) -> None:
            show(f"Episode {len(score.outcomes) + 1:,} of {episodes:,}, step {length:,}")

        def recorded() -> Iterator[Any]:
            nonlocal written
            for played, outcome in collector.play(actor, episodes, seed, noise, config.eval.max_steps, on_step):
                score.outcomes.append(outcome)
                if videos:  # of a team, that of the agent who played longest
                    played = sorted(played, key=len)[-1:]
                written += len(played)
                yield from played

        if videos:
            steps = _write_videos(out, recorded(), videos, frame_rate(env), show)
        else:
            kept = map(_with_frames, recorded()) if frames else recorded()
            action = collector.description.action
            steps = write_dataset(out, kept, collector.shown, action, recording=Recording.of(config))
    success = "" if score.success is None else f", success {score.success:.0%}"
    print(f"Wrote {written:,} episodes ({steps:,} steps) to {out}: return {score.mean_return:.1f}{success}.")


def _with_frames(episode: Any) -> Any:
    """Turn an episode's film into the field that a learned reward reads: the frame after each action."""
    import numpy as np

    from distreplay.rewards.plan import FRAME

    episode.extra = {FRAME: np.array(episode.extra["frames"][1:])}
    return episode


def _saved_actor(run: str, which: str, collector: Any) -> Any:
    from distreplay.checkpoint.load_policy import load_policy
    from distreplay.checks.trial_steps import check_env_fits

    policy = load_policy(run, which)
    check_env_fits(collector.description, policy.plan)
    return policy.actor


def fit_prior(
    dataset: Source,
    out: Annotated[Path, Option(help="The file to write, for agent.prior.path.")],
    history: Annotated[int, Option(min=1, max=1000, help="How many past actions it reads.")] = 1,
    updates: Annotated[int, Option(min=1, max=MAX_UPDATES)] = 1500,
    seed: Seed = 0,
    clip: Annotated[bool, Option("--clip", help="Clip actions that lie outside the dataset's bounds.")] = False,
) -> None:
    """Fit a state-free action prior to a dataset's actions."""
    from distreplay.datasets import read_dataset

    refuse_existing(out)
    data = read_dataset(dataset)
    actions = _actions_of(data, dataset, clip)
    import torch

    from distreplay.agents.prior.file import write_prior
    from distreplay.agents.prior.fit import fit_prior as fit

    torch.set_num_threads(1)
    prior, report = fit(actions, data.action, history=history, updates=updates, seed=seed)
    write_prior(out, prior)
    print(f"Wrote {out}: " + ", ".join(f"{name.replace('_', ' ')} {value:.5g}" for name, value in report.items()) + ".")


def _actions_of(data: Any, path: Path, clip: bool) -> list[Any]:
    """Return each episode's actions. Raises InputError for one that is not finite, or without `clip` out of bounds."""
    from distreplay.datasets.bounds import ROUNDING, Limits

    actions = []
    for number, episode in data.numbered():
        try:
            actions.append(data.action.convert(episode.action, (len(episode),), episode.start))
        except InputError as error:
            raise InputError(f"Episode {number} of {path}: {error}") from None
        if data.action.tree["kind"] == "box" and not clip:
            limits = Limits(data.action.leaves["action"], ROUNDING)
            if found := limits.first_outside("action", actions[-1], episode.start):
                raise InputError(
                    f"Episode {number} of {path}: {found} If the env clips such actions, give --clip. If they are in "
                    "other units, write the dataset again with bounds that hold them."
                )
    return actions


def export(dataset: Source, out: NewDataset, split: Split = False) -> None:
    """Write a saved buffer, or a run's replay, as a Minari dataset."""
    from distreplay.datasets import read_dataset, write_dataset

    data = read_dataset(dataset, split=split)
    print(f"Wrote {write_dataset(out, data, data.obs, data.action):,} steps to {out}.")


def fit_reward(
    source: Annotated[Path, Argument(metavar="VIDEOS", help="A folder of videos, or a Minari dataset.")],
    out: Annotated[Path, Option(help="The file to write, for reward.path. A plot goes beside it, as a .png.")],
    objective: Annotated[
        Literal["tcc", "classifier"] | None, Option(case_sensitive=False, help="Left out: tcc.")
    ] = None,
    encoder: Annotated[
        str | None, Option(help="module:function of a frozen encoder, in place of training one.")
    ] = None,
    encoder_arg: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="For that function; repeatable.")
    ] = None,
    size: Annotated[str, Option(help="What frames are resized to: one side, or HEIGHTxWIDTH.")] = "64",
    key: Annotated[str | None, Option(help="Which of a dataset's images to use, where it has several.")] = None,
    updates: Annotated[int, Option(min=1, max=MAX_UPDATES)] = 2000,
    subgoals: Annotated[int, Option(min=1, max=100)] = 3,
    seed: Seed = 0,
    device: Annotated[Literal["cpu", "cuda"], Option(case_sensitive=False)] = "cpu",
) -> None:
    """Learn a reward from videos of a task being done."""
    from distreplay.config.scalars import read_scalar
    from distreplay.rewards.settings import MAX_SIDE
    from distreplay.rewards.videos import read_videos

    picture = out.with_suffix(".png") if out.name else out
    if picture == out:
        raise InputError(f"--out must name a file that is not a .png, such as reward.safetensors, not {out}.")
    refuse_existing(out, picture)
    if encoder and objective:
        raise InputError("--objective trains an encoder, and --encoder names a frozen one. Give one of them.")
    pairs = [text.partition("=") for text in encoder_arg or ()]
    if (pairs and not encoder) or not all(equals for _, equals, _ in pairs):
        raise InputError("Each --encoder-arg is NAME=VALUE, and needs an --encoder.")
    sides = size.lower().replace("×", "x").split("x")
    if len(sides) > 2 or not all(side.strip().isdecimal() and 8 <= int(side) <= MAX_SIDE for side in sides):
        raise InputError(f"--size must be one side or HEIGHTxWIDTH, from 8 to {MAX_SIDE}, not {size!r}.")
    shape = int(sides[0]), int(sides[-1])
    require_extra("matplotlib", "video", "fit-reward")
    is_dataset = os.path.isfile(source / "data/metadata.json") or os.path.isfile(source / "metadata.json")
    videos = _from_dataset(source, key, shape) if is_dataset else read_videos(source, shape)
    make_folder(out.parent)

    import torch
    from rich.console import Console
    from rich.progress import Progress

    from distreplay.core.machine import usable_cpus
    from distreplay.rewards import fit
    from distreplay.rewards.encoder import frozen_encoder
    from distreplay.rewards.model import write_model

    torch.set_num_threads(max(usable_cpus() // 2, 1))
    frozen = frozen_encoder(encoder, {name: read_scalar(value) for name, _, value in pairs}) if encoder else None
    with Progress(console=Console(stderr=True), disable=frozen is not None) as bar:
        task = bar.add_task(f"Fitting to {len(videos)} videos", total=updates)
        options: dict[str, Any] = {"updates": updates, "subgoals": subgoals, "seed": seed, "device": device}
        result = fit.fit_reward(
            videos,
            objective or "tcc",
            encoder=frozen,
            progress=lambda done: bar.update(task, completed=done),
            **options,
        )
    write_model(out, result.model)
    result.plot(picture)
    print(f"Wrote {out} and {picture}. Kendall's τ on {len(result.curves)} held-out videos: {result.tau:.3f}.")


def _from_dataset(source: Path, key: str | None, size: tuple[int, int]) -> list[Any]:
    from distreplay.agents.preprocessing.images import find_images
    from distreplay.datasets import read_dataset
    from distreplay.rewards.videos import make_video

    data = read_dataset(source)
    images = find_images(data.obs, "auto", None)
    if key not in images and (key is not None or len(images) != 1):
        raise InputError(f"--key must name one image of {source}, which has {list(images) or 'none'}: {data.obs}.")
    key = key or next(iter(images))

    def frames(values: Any) -> Any:
        image, shape = images[key], data.obs.leaves[key].shape
        values = values if values.dtype == "uint8" else (values.clip(0, 1) * 255).round().astype("uint8")
        if len(shape) == 4:  # a stack: its newest frame
            values = values[:, -1]
        if image.channels_last or values.ndim == 3:
            return values[..., -3:] if values.ndim == 4 else values
        return values[:, -image.colours :].transpose(0, 2, 3, 1)

    return [
        make_video(f"episode {i} of {source}", frames(data.obs.flatten(e.obs)[key]), size) for i, e in enumerate(data)
    ]


def _scripted(name: str) -> Callable[[Any], Callable[[Any], Any]]:
    if ":" not in name and name.lower() not in SCRIPTED:
        raise InputError(
            f"--policy {name} was not found. Give {', '.join(SCRIPTED)}; or module:function, where the function "
            "takes the env and returns a function from an observation to an action."
        )
    make = import_path(name if ":" in name else f"distreplay.envs.tasks.scripted:{name.lower()}", "--policy")
    try:
        inspect.signature(make).bind("env")
    except (TypeError, ValueError):
        raise InputError(f"--policy {name} must take one argument, the env, and return the policy.") from None
    return make


def _write_videos(folder: Path, episodes: Iterator[Any], kind: str, fps: float, show: Show) -> int:
    from distreplay.core.media import write_video

    steps = 0
    with new_folder(folder) as new:
        for number, episode in enumerate(episodes):
            write_video(new / f"episode-{number}.{kind}", counted(episode.extra["frames"], show), fps)
            steps += len(episode)
    return steps
