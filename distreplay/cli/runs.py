"""Commands that start, check, resume and score runs."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from distreplay.cli.progress import counted, progress_line
from distreplay.core.errors import InputError
from distreplay.core.files import is_uri

if TYPE_CHECKING:
    from distreplay.config.schema import Config

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or the name of a preset.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as run.seed=1.")]
RunDir = Annotated[str, Argument(metavar="RUN_DIR", help="The folder of a run, or its bucket's URI.")]
Resume = Annotated[bool, Option("--resume", help="Go on if run.dir holds this run; else start it.")]
SameTask = Annotated[
    bool, Option("--same-task", help="Changed env settings, such as an address, leave the resumed task as it was.")
]
Address = Annotated[str | None, Option(help="A cluster's dashboard, such as http://127.0.0.1:8265.")]
Which = Annotated[
    Literal["best", "last"], Option(case_sensitive=False, help="The best policy by its evaluations, or the last saved.")
]


def settings_to_train(config: str, overrides: Sequence[str], resume: bool, same_task: bool) -> "Config":
    """Read the config of `train` or `submit`, which may also be the config.yaml of a run in a bucket."""
    from distreplay.config.schema import load_config

    if same_task and not resume:
        raise InputError("--same-task is for a resume. Add --resume.")
    if not (is_uri(config) and config.endswith("/config.yaml")):
        return load_config(config, overrides)
    from distreplay.checkpoint.mirrored import readable

    with readable(config.removesuffix("/config.yaml"), ("config.yaml",)) as folder:
        return load_config(folder.config, overrides)


def train(config: ConfigName, overrides: Overrides = None, resume: Resume = False, same_task: SameTask = False) -> None:
    """Train an agent."""
    settings = settings_to_train(config, overrides or (), resume, same_task)
    from distreplay.runtime.ray.forkserver import fork_server_for

    with fork_server_for(settings):
        from distreplay.runtime import launch

        raise Exit(launch.train(settings, Path(config).stem, resume, launch.process_start(), same_task=same_task))


def check(config: ConfigName, overrides: Overrides = None, address: Address = None) -> None:
    """Validate a config. Print it resolved, with its network, what it needs, and whether its cluster has that."""
    from distreplay.config.reader import dump
    from distreplay.config.schema import load_config

    settings = load_config(config, overrides or ()).resolved()
    from distreplay.runtime import launch
    from distreplay.runtime.cluster_fit import describe_fit

    needs = launch.check(settings.with_settings(runtime={"address": "auto"}) if address else settings)
    lines = [*str(needs.setup.network).splitlines(), *str(needs).splitlines(), *describe_fit(needs, address)]
    found = needs.setup.config
    agent = {"images": found.agent.images, "critic_only": found.agent.critic_only}
    print(dump(settings.with_settings(agent=agent, replay={"storage": found.replay.storage})))
    print("\n".join(f"# {line}" for line in lines))


def resume(run_dir: RunDir, overrides: Overrides = None, same_task: SameTask = False) -> None:
    """Go on from a run's newest whole checkpoint."""
    from distreplay.runtime import launch

    raise Exit(launch.resume(run_dir, overrides or (), launch.process_start(), same_task))


def eval(
    run_dir: RunDir,
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Of env or eval, such as env.kwargs.g=12.")
    ] = None,
    episodes: Annotated[
        int | None, Option(min=1, max=1_000_000, help="Left out: eval.confirm_episodes; with --repeat, eval.episodes.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Of the fresh episodes. Left out: a new one each time.")] = None,
    repeat: Annotated[bool, Option("--repeat", help="Play the episodes of the run's evaluations again.")] = False,
    which: Which = "best",
    video: Annotated[Path | None, Option(help="Write the first episode to this .mp4 or .gif.")] = None,
    sample: Annotated[bool, Option("--sample", help="Draw each action from the policy.")] = False,
) -> None:
    """Score a saved policy on fresh episodes, and print the result as JSON."""
    import numpy as np

    from distreplay.core.intervals import estimate
    from distreplay.core.media import check_video_path, write_video

    if video:
        check_video_path(video)
    if repeat and seed is not None:
        raise InputError("--repeat plays the run's own episodes, and --seed fresh ones. Give one.")
    keys = [text.partition("=")[0].strip() for text in overrides or ()]
    for key in keys:
        if key.partition(".")[0] not in ("env", "eval") and key != "run.code":
            raise InputError(f"{key} cannot change a saved policy's score. Override only env and eval settings.")
    from distreplay.cli.saved_policy import SavedPolicy

    saved = SavedPolicy(run_dir, overrides or (), which)
    if episodes is None:
        as_evaluation = repeat or "eval.episodes" in keys or not saved.config.confirm_episodes
        episodes = saved.config.eval.episodes if as_evaluation else saved.config.confirm_episodes
    if seed is None and not repeat:
        seed = secrets.randbits(32)
    with progress_line() as show:
        score = saved.play(episodes, seed, sample=sample, video=bool(video), show=show)
    if video:
        with progress_line() as show:
            write_video(video, counted(score.frames, show), score.fps)
    found = estimate(score.outcomes)
    result = {
        "env_steps": saved.policy.env_steps,
        "updates": saved.policy.weights.updates,
        "episodes": episodes,
        "seed": seed,
        "eval_return": score.mean_return,
        "eval_return_interval": found["return_interval"],
        "eval_return_std": float(np.std([outcome.score for outcome in score.outcomes])),
        "eval_success": score.success,
        "eval_success_interval": found["success_interval"],
        "eval_length": score.mean_length,
        **score.per_agent,
        "returns": [outcome.score for outcome in score.outcomes],
        "lengths": [outcome.length for outcome in score.outcomes],
        "successes": [outcome.success for outcome in score.outcomes],
    }
    print(json.dumps(result, indent=2))


def export_policy(
    run_dir: RunDir,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    which: Which = "best",
) -> None:
    """Write a saved policy as an ONNX model, once it has been checked against torch."""
    from distreplay.core.files import make_folder, refuse_existing, replace_file
    from distreplay.core.imports import require_extra

    if out.suffix.lower() != ".onnx":
        raise InputError(f"--out must end in .onnx, not {out.name!r}.")
    refuse_existing(out)
    for module in ("onnxscript", "onnxruntime"):
        require_extra(module, "onnx", "export-policy")
    from distreplay.acting.export.model import OnnxModel
    from distreplay.checkpoint.load_policy import load_policy

    policy = load_policy(run_dir, which)
    model, weights = OnnxModel(policy.plan), policy.weights
    file = model.with_weights(weights.arrays, {"env_steps": policy.env_steps, "updates": weights.updates})
    difference = model.check(file, weights.arrays)
    replace_file(make_folder(out.parent) / out.name, file)
    print(f"Wrote {out}, from {', '.join(model.inputs)} to {', '.join(model.outputs)}.")
    print(f"On random inputs it is within {difference:.1g} of the torch policy.")
