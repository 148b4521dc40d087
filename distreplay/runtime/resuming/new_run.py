"""The command that starts a new run under the wanted settings, from an old run's weights and steps."""

import itertools
import json
import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.mirrored import run_folder
from distreplay.checkpoint.store import LEARNER
from distreplay.checks.fine_tuning import first_weights
from distreplay.checks.preflight import Setup
from distreplay.checks.same_policy import OtherPolicy
from distreplay.config.reader import dump, read_config
from distreplay.config.schema import Config
from distreplay.config.sections import DemoSettings
from distreplay.core.errors import InputError
from distreplay.core.files import is_uri
from distreplay.envs.registry import FACTORIES
from distreplay.runtime.demos import check_demos
from distreplay.runtime.jobs.dashboard import OWN_FOLDER
from distreplay.runtime.ray.joining import in_job
from distreplay.runtime.resuming.changes import SPACES, Change
from distreplay.runtime.resuming.differences import differences, override
from distreplay.runtime.resuming.sources import own_copies, paths_of

SUBMITTED = Path(OWN_FOLDER, "command.json")  # in a job's working folder: the words of the `submit` that sent it
OTHER_REWARDS = ("env.id", "env.reward", "env.action_repeat", "env.atari", "reward")  # keys whose change gives those
MORE_ROOM = 1.25  # a full buffer's steps need a little more capacity, as whole episodes do not spread evenly


@dataclass
class _NewRun:
    """What a new run sets beyond the user's own changes, and what the user is to know about it."""

    settings: dict[str, object] = field(default_factory=dict)
    carried: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def new_run_advice(
    setup: Setup, folder: RunFolder, changes: Sequence[Change] = (), made_under: Config | None = None
) -> str:
    """Return lines for a refusal, of which the last is the command. Nothing is written.

    `setup` has the wanted settings, and `made_under` is the config of the run's checkpoint.
    """
    config = setup.config
    stored = read_config(Config, folder.config)
    made_under = made_under or stored
    changed = {change.key for change in changes}
    new = _NewRun({"run.dir": _unused_name(folder)})
    _carry_weights(new, setup, folder, changed)
    _carry_steps(new, setup, folder, changed, made_under)
    for key, copy in own_copies(folder).items():
        if (path := paths_of(config).get(key)) and not os.path.exists(path) and not is_uri(folder.name):
            new.settings[key] = copy
    _forget_defaults(new, config, stored, changed)
    words = [override(key, value) for key, value in new.settings.items()]
    if config.offline and "demos" in new.settings and "steps" not in new.carried:
        return "\n".join([*new.notes, "For a new run, give another run.dir, and a demos.path that fits."])

    start = "To start a new run with these settings"
    if new.carried:
        start += f" from this one's {' and '.join(new.carried)}"
    if config.env.id.startswith(f"{FACTORIES}/") or "__main__:" in dump(config):  # only the user's program has that
        return "\n".join([*new.notes, f"{start}, add these overrides to the call:", f"  {json.dumps(words)[1:-1]}"])
    if in_job() and SUBMITTED.exists():
        command = json.loads(SUBMITTED.read_bytes())
    else:
        wanted = _wanted_overrides(config, [stored, made_under])
        wanted = [word for word in wanted if word.partition("=")[0] not in new.settings]
        command = ["distreplay", "train", f"{folder.name}/{folder.config.name}", *wanted]
    return "\n".join([*new.notes, f"{start}:", f"  {shlex.join([*command, *words])}"])


def _wanted_overrides(config: Config, bases: Sequence[Config]) -> list[str]:
    """Return overrides that make `config` of any of the bases, so that they hold once a user has undone an edit."""
    found = {one.key: one for base in bases for one in differences(base, config)}
    whole = [one for key, one in found.items() if not any(key.startswith(f"{other}.") for other in found)]
    return [word for difference in whole for word in difference.overrides()]


def _unused_name(folder: RunFolder) -> str:
    def is_taken(name: str) -> bool:
        return run_folder(name).holds_run() if is_uri(name) else os.path.lexists(name)

    return next(itertools.filterfalse(is_taken, (f"{folder.name}-{number}" for number in itertools.count(2))))


def _forget_defaults(new: _NewRun, config: Config, stored: Config, changed: set[str]) -> None:
    """A stored config has its defaults filled in. Unset those that the new run would choose otherwise."""
    workers, priority, budget = config.workers, config.replay.priority, stored.run.env_steps
    if "weights" in new.carried and workers.random_steps == stored.replay.min_size:
        new.settings["workers.random_steps"] = None
    if "agent.name" in changed and workers.epsilon == stored.agent.default_epsilon:
        new.settings["workers.epsilon"] = None
    if config.run.env_steps != budget and workers.epsilon_steps == budget // 5:
        new.settings["workers.epsilon_steps"] = None
    if config.run.env_steps != budget and priority and priority.beta_steps == budget:
        new.settings["replay.priority.beta_steps"] = None


def _carry_weights(new: _NewRun, setup: Setup, folder: RunFolder, changed: set[str]) -> None:
    config = setup.config
    if "run.init_from" in changed:
        new.notes.append("This run's weights cannot carry over, as run.init_from names others.")
        return
    anew = config.run.init_except if "run.init_except" in changed else ()
    try:
        new.settings["run.init_from"] = _weights_source(setup, folder, anew)
    except InputError as error:
        new.notes.append(f"This run's weights cannot carry over: {error}")
        if config.run.init_from:
            new.settings["run.init_from"] = None
    else:
        new.carried.append("weights")
    if config.run.init_except != anew:
        new.settings["run.init_except"] = anew


def _weights_source(setup: Setup, folder: RunFolder, anew: Sequence[str]) -> str:
    """Return the value of `run.init_from`: the run, or else the spare of its best policy or its newest learner."""
    checkpoints = reversed(folder.open_checkpoints().names().values())
    files = [folder.spare_best, *(folder.checkpoints / name / LEARNER for name in checkpoints)]
    for source in (folder.path, *([] if is_uri(folder.name) else files)):
        try:
            first_weights(str(source), setup.agent, anew)
        except OtherPolicy as error:
            raise InputError(error.cause) from None
        except InputError:
            continue
        return folder.name if source == folder.path else str(source)
    raise InputError("it has no sound policy that fits this network.")


def _carry_steps(new: _NewRun, setup: Setup, folder: RunFolder, changed: set[str], made_under: Config) -> None:
    """There is one `demos.path`. The config's own keeps it, unless it only filled the buffer that is to carry over."""
    demos = setup.config.demos
    if demos:
        try:
            check_demos(demos, setup.replay, setup)
        except InputError as error:
            new.notes.append(f"The demonstrations are left out, as {error}")
            new.settings["demos"] = None
        else:
            if demos.share or made_under.demos is None or "demos.path" in changed:
                new.notes.append("This run's steps cannot carry over, as demos.path names the demonstrations.")
                return
    try:
        capacity = _capacity_for_steps(setup, folder, changed)
    except InputError as error:
        new.notes.append(f"This run's steps cannot carry over: {error}")
        return
    new.carried.append("steps")
    new.settings["demos.path"] = folder.name
    new.settings["demos.share"] = 0
    if demos:  # what it says of its own dataset does not hold for these steps
        plain = DemoSettings(path=demos.path, share=demos.share)
        new.settings |= {one.key: one.after for one in differences(demos, plain, "demos")}
    if capacity != setup.replay.capacity:
        new.settings["replay.capacity"] = capacity
    if any(key.startswith("env.") for key in changed):
        new.notes.append(
            "The old steps keep their rewards and dynamics. If those would mislead, leave out demos.path and "
            "demos.share."
        )


def _capacity_for_steps(setup: Setup, folder: RunFolder, changed: set[str]) -> int:
    """Return a capacity with which the new run takes the old one's steps. Raises InputError if it cannot."""
    if SPACES in changed:
        raise InputError("they are of other spaces.")
    if setup.reward and not setup.reward.image:
        raise InputError("the learned reward judges rendered frames, which are not stored.")
    if changed.intersection(OTHER_REWARDS):
        raise InputError("their rewards are not those that the new task gives.")
    steps = DemoSettings(path=folder.path, share=0)  # of a bucket, the local copy
    plan = setup.replay
    capacities = [plan.capacity] if "replay.capacity" in changed else [plan.capacity, plan.capacity * MORE_ROOM]
    for capacity in map(math.ceil, capacities):
        try:
            check_demos(steps, replace(plan, capacity=capacity), setup)
        except InputError as error:
            problem = str(error).removeprefix("demos.path: ")
        else:
            return capacity
    raise InputError(problem)
