"""Finding every change that a resume must refuse."""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from distreplay.agents.augment.spec import SizeArgs
from distreplay.agents.critic_only import paths_under
from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint
from distreplay.checks.preflight import Setup
from distreplay.config.eval_env import builds_alike, eval_settings
from distreplay.config.schema import Config
from distreplay.core.errors import InputError
from distreplay.core.files import is_uri
from distreplay.runtime.demos import check_demos, lacks_demos
from distreplay.runtime.jobs.dashboard import OWN_FOLDER
from distreplay.runtime.resuming import format_2
from distreplay.runtime.resuming.differences import Difference, differences, override
from distreplay.runtime.resuming.record import Record, step_limit
from distreplay.runtime.resuming.sources import Source, fingerprint, own_copies, paths_of
from distreplay.runtime.resuming.table import Kind, kind_of

SPACES = "the spaces"  # in place of a setting's key
SOURCE_KEYS = ("demos.path", "reward.path", "agent.prior.path", "run.init_from")


@dataclass(frozen=True)
class Change:
    key: str
    kind: Kind
    text: str  # for the user: what changed, and why that is refused


def refused_changes(
    setup: Setup, record: Record, last: Checkpoint, folder: RunFolder, named: Collection[str]
) -> list[Change]:
    """Return the changes between a checkpoint and the setup that would resume it, less those that are harmless.

    `named` are the keys of the files that the user names in this command, and not just in the run's stored config.
    """
    scored = last.manifest["ledger"]["evaluations"] > 0 or folder.best.exists()
    changes = [
        *_of_settings(setup, record, scored),
        *_of_levels(setup.config, record.config, scored),
        *_of_data(setup.config, record.config, last),
        *_of_registration(setup, record),
        *_of_sources(setup.config, record, last, folder, named),
        *_of_spaces(setup, record, last),
    ]
    return [*changes, *_of_replay(setup, last, changes)]


def changes_to_scores(setup: Setup, stored: Config) -> list[Change]:
    """Return the changes that bear on the best policy of a run which has no checkpoint, and so starts again."""
    record = Record(stored, env_id="", step_limit=None, sources={})
    changes = [*_of_settings(setup, record, scored=True), *_of_levels(setup.config, stored, scored=True)]
    return [
        one for one in changes if one.kind in (Kind.TASK, Kind.NETWORK, Kind.SCORES) or one.key.startswith("reward")
    ]


def _of_settings(setup: Setup, record: Record, scored: bool) -> Iterator[Change]:
    before, after = record.config, setup.config
    for difference in differences(before, after):
        if difference.key == "agent":
            difference = Difference("agent.name", before.agent.name, after.agent.name)
        kind = kind_of(difference.key, after.agent.name)
        if kind is not Kind.FREE and not _is_harmless(difference, kind, setup, record, scored):
            yield from _refused(difference, kind)
        elif difference.key == "agent.augment" and _image_sizes(before) != _image_sizes(after):
            yield from _refused(difference, Kind.NETWORK)
        elif difference.key == "replay.hindsight" and (difference.before or difference.after)["recompute"]:
            recompute = Difference("replay.hindsight.recompute", bool(difference.before), bool(difference.after))
            yield from _refused(recompute, Kind.VALUES)


def _of_levels(after: Config, before: Config, scored: bool) -> Iterator[Change]:
    """Yield the changes to the levels at which evaluations play, which the end of a schedule may set too."""
    levels = Difference("eval.env.schedule", before.eval_env.schedule or {}, after.eval_env.schedule or {})
    if scored and levels.before != levels.after:
        yield from _refused(levels, Kind.SCORES)


def _of_data(after: Config, before: Config, last: Checkpoint) -> Iterator[Change]:
    """Yield the changes to where the steps come from."""
    if format_2.was_offline(last, before) != after.offline:
        switch = "online → offline" if after.offline else "offline → online"
        yield Change("workers.count", Kind.SCORES, f"workers.count, ingest: {switch} (offline, a run counts updates)")
    stored = last.manifest["demos"]
    if stored and after.demos and stored["kept"] != (after.demos.share > 0):
        switch = "above 0 → 0" if stored["kept"] else f"0 → {after.demos.share:g}"
        yield Change("demos.share", Kind.STEPS, f"demos.share: {switch} (the demonstrations are stored already)")
    if stored and stored["kept"] and before.demos and not after.demos:
        yield Change("demos", Kind.STEPS, "demos: on → off (the demonstrations are stored already)")


def _refused(difference: Difference, kind: Kind) -> Iterator[Change]:
    for line in difference.describe():
        yield Change(difference.key, kind, f"{line} ({kind.value})")


def _is_harmless(difference: Difference, kind: Kind, setup: Setup, record: Record, scored: bool) -> bool:
    """Whether a setting that is otherwise refused still means the same, or has had no bearing on the run so far."""
    if kind is Kind.SCORES and not scored:
        return True
    match difference.key:
        case "env.id":  # such as Pendulum for Pendulum-v1
            same_module = difference.before.rpartition(":")[0] == difference.after.rpartition(":")[0]
            return same_module and record.env_id == setup.factory.spec.id
        case "agent.critic_only":
            obs = setup.agent.obs
            return paths_under(difference.before, obs) == paths_under(difference.after, obs)
        case "env.action_mask":
            return not difference.before and not difference.after
        case "env.max_episode_steps":
            return record.step_limit == step_limit(setup)
        case "eval.env":  # its levels are compared apart
            return builds_alike(eval_settings(setup.config.env, difference.before), setup.config.eval_env)
        case "eval.max_steps":
            limit = step_limit(replace(setup, env=setup.eval_env))
            return setup.config.outside_only or min(difference.before, difference.after) >= limit
        case "run.init_except":
            return not setup.config.run.init_from
    return difference.key in SOURCE_KEYS  # these are compared by their content


def _image_sizes(config: Config) -> list[object]:
    """The augmentations that decide the size of the images that the network takes."""
    entries = ((entry, entry.parsed()) for entry in config.agent.augment)
    return [(entry.name, args.sides, entry.keys) for entry, args in entries if isinstance(args, SizeArgs)]


def _of_registration(setup: Setup, record: Record) -> Iterator[Change]:
    """Notice that the same `env` settings now lead to another version of the env, or to another step limit."""
    before, after = record.config.env, setup.config.env
    if before.id != after.id:
        return
    if record.env_id != setup.factory.spec.id:
        yield from _refused(Difference("env.id", record.env_id, setup.factory.spec.id), Kind.TASK)
    elif before == after and record.step_limit not in (None, step_limit(setup)):
        text = f"the env's registered step limit: {record.step_limit} → {step_limit(setup)} ({Kind.TASK.value})"
        yield Change("env.max_episode_steps", Kind.TASK, text)


def _of_sources(
    config: Config, record: Record, last: Checkpoint, folder: RunFolder, named: Collection[str]
) -> Iterator[Change]:
    for key, path in paths_of(config).items():
        source, copy = record.sources.get(key), own_copies(folder).get(key)
        if copy:
            if source:  # or else its section is new, which is refused
                yield from _of_copied_source(key, path, source, copy, folder, key in named)
        elif key == "demos.path" and lacks_demos(config, last):
            continue
        elif source is None or not _is_same_source(key, path, source, paths_of(record.config).get(key)):
            kind = kind_of(key, config.agent.name)
            began = source.path if source else "none"
            yield Change(key, kind, f"{key}: {path} is not what the run began with, {began} (a resume never reads it)")


def _is_same_source(key: str, path: str, source: Source, latest: str | None) -> bool:
    """Where the contents cannot be compared, as from another working folder, the same name is taken for a move."""
    if path in (source.path, latest):
        return True
    if source.fingerprint and (found := fingerprint(key, path)):
        return found == source.fingerprint
    if is_uri(path) or is_uri(source.path):
        return path.rstrip("/") == source.path.rstrip("/")
    if os.path.exists(path) and os.path.exists(source.path):
        return fingerprint(key, path) == fingerprint(key, source.path)
    return _may_have_moved(source.path, path)


def _may_have_moved(before: str, after: str) -> bool:
    """Whether two paths may name one file: they end alike, or one is a job's copy, which is named after its key."""
    paths = Path(before), Path(after)
    return paths[0].name == paths[1].name or any(path.parent.name == OWN_FOLDER for path in paths)


def _of_copied_source(
    key: str, path: str, source: Source, copy: Path, folder: RunFolder, named: bool
) -> Iterator[Change]:
    """A run goes on with its own copy of a prior or a reward. That must not stand in for another that is asked for."""
    kind = kind_of(key, "sac")
    own, found = fingerprint(key, copy), fingerprint(key, path)
    began = source.fingerprint or own
    if own and own != began:
        text = f"{key}: the run's copy, {folder.name}/{copy.name}, is not the file that it began with ({kind.value})"
        yield Change(key, kind, text)
    elif found is None and not _may_have_moved(source.path, path) and not _may_have_moved(str(copy), path):
        raise InputError(f"{key}: there is no file at {path}.")
    elif found and began and found != began and (named or not own):
        way_on = f"; to go on with its own copy, give {override(key, copy)}" if own and not is_uri(folder.name) else ""
        yield Change(key, kind, f"{key}: {path} is not the file that the run began with ({kind.value}{way_on})")


def _of_spaces(setup: Setup, record: Record, last: Checkpoint) -> Iterator[Change]:
    saved, spec = last.replay.spec, setup.replay.spec
    hindsight = record.config.replay.hindsight
    seen = saved.stored.without(hindsight.internal_keys if hindsight else ())
    pairs = [("the observation", saved.stored, spec.stored), ("the action", saved.action, spec.action)]
    if saved.stored == spec.stored:
        pairs.append(("the observation that the agent sees", seen, setup.agent.obs))
    for name, before, after in pairs:
        if before != after:
            shown = "other bounds or another layout" if str(before) == str(after) else after
            yield Change(SPACES, Kind.NETWORK, f"{name}: {before} → {shown} ({Kind.NETWORK.value})")


def _of_replay(setup: Setup, last: Checkpoint, found: list[Change]) -> Iterator[Change]:
    """Yield what the saved steps do not allow. Each check runs alone, so that one refusal does not hide the next."""
    saved, plan = last.replay, setup.replay
    drawn = replace(saved.spec, n_step=plan.spec.n_step, window=plan.spec.window, demo_share=plan.spec.demo_share)
    explained = any(change.kind in (Kind.NETWORK, Kind.STEPS) for change in found)  # so other fields are no news
    checks: dict[str, Callable[[], object]] = {
        "replay.capacity": lambda: saved.check(saved.spec, None, plan.capacity),
        "how steps are drawn": lambda: saved.check(drawn if explained else plan.spec, plan.hindsight, saved.capacity),
    }
    if (demos := setup.config.demos) and lacks_demos(setup.config, last) and not explained:
        checks["demos"] = lambda: check_demos(demos, plan, setup, saved)
    for key, check in checks.items():
        try:
            check()
        except InputError as error:
            yield Change(key, Kind.STEPS, str(error).replace(str(saved.folder), "the run's checkpoint"))
