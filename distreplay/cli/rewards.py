"""The command that fits a reward to videos."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from distreplay.errors import InputError
from distreplay.files import make_folder
from distreplay.imports import require_extra


def fit_reward(
    source: Annotated[Path, Argument(metavar="VIDEOS", help="A folder of videos, or a Minari dataset.")],
    out: Annotated[Path, Option(help="The file to write, for reward.path. A plot goes beside it, as a .png.")],
    objective: Annotated[Literal["tcc", "classifier"] | None, Option(help="Left out: tcc.")] = None,
    encoder: Annotated[
        str | None, Option(help="module:function of a frozen encoder, in place of training one.")
    ] = None,
    encoder_arg: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="For that function; repeatable.")
    ] = None,
    size: Annotated[str, Option(help="What frames are resized to: one side, or HEIGHTxWIDTH.")] = "64",
    key: Annotated[str | None, Option(help="Which of a dataset's images to use, where it has several.")] = None,
    updates: Annotated[int, Option(min=1)] = 2000,
    subgoals: Annotated[int, Option(min=1, max=100)] = 3,
    seed: Annotated[int, Option(min=0)] = 0,
    device: Annotated[Literal["cpu", "cuda"], Option()] = "cpu",
) -> None:
    """Learn a reward from videos of a task being done."""
    from distreplay.config.scalars import read_scalar
    from distreplay.rewards.plot import plot_curves
    from distreplay.rewards.settings import MAX_SIDE
    from distreplay.rewards.videos import read_videos

    picture = out.with_suffix(".png") if out.name else out
    if picture == out:
        raise InputError(f"--out must name a file that is not a .png, such as reward.safetensors, not {out}.")
    for path in (out, picture):
        if os.path.lexists(path):
            raise InputError(f"{path} exists. Remove it, or choose another path.")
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

    from distreplay.machine import usable_cpus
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
    plot_curves(picture, result.curves, result.tau)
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
