"""Refusing a resume that would not continue the same task, and an `eval` under settings that nobody named."""

import shlex
from collections.abc import Sequence

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoints
from distreplay.checks.preflight import Setup
from distreplay.config.reader import read_config
from distreplay.config.schema import Config
from distreplay.core.errors import InputError
from distreplay.runtime.resuming.changes import Change
from distreplay.runtime.resuming.differences import differences
from distreplay.runtime.resuming.new_run import new_run_advice
from distreplay.runtime.resuming.record import read_record
from distreplay.runtime.resuming.table import Kind


def refuse_any(changes: Sequence[Change], setup: Setup, folder: RunFolder, made_under: Config, same_task: bool) -> None:
    """Raise InputError if there are `changes`, naming them all and giving the command for a new run.

    `same_task` is the user's word that changed `env` settings leave the task as it was.
    """
    if same_task:
        changes = [change for change in changes if change.kind is not Kind.TASK]
    if not changes:
        return
    keys = ", ".join(dict.fromkeys(change.key for change in changes))
    lines = [f"A resume cannot change {keys} in this way:", *(f"  {change.text}" for change in changes)]
    lines.append(f"Undo that to go on with {folder.name}.")
    if all(change.kind is Kind.TASK for change in changes):
        lines.append("If the task is as it was, as with a new address, add --same-task (or same_task=True).")
    raise InputError("\n".join([*lines, new_run_advice(setup, folder, changes, made_under)]))


def require_trained_env(folder: RunFolder, run_dir: str, overrides: Sequence[str]) -> None:
    """Refuse to score on an env that config.yaml has been edited to, unless `overrides` name the edited settings."""
    stored = read_config(Config, folder.config)
    if (trained := _recorded_config(folder, stored)) is None:
        return
    keys = [text.partition("=")[0].strip() for text in overrides]
    edits = [*differences(trained.env, stored.env, "env"), *differences(trained.eval.env, stored.eval.env, "eval.env")]
    words = [word for edit in edits for word in edit.overrides() if not _is_among(word.partition("=")[0], keys)]
    if words:
        lines = [f"The config.yaml of {run_dir} is not what its policy was trained under:"]
        lines += [f"  {line}" for edit in edits for line in edit.describe()]
        lines.append("Undo that, or name the settings to score under:")
        lines.append(f"  {shlex.join(['distreplay', 'eval', run_dir, *words, *overrides])}")
        raise InputError("\n".join(lines))


def _recorded_config(folder: RunFolder, stored: Config) -> Config | None:
    """Return the newest checkpoint's config. None if none can be read, as the best policy can still be scored then."""
    try:
        last = Checkpoints(folder.checkpoints).newest(with_replay=False)
        return read_record(last, stored).config if last else None
    except InputError:
        return None


def _is_among(key: str, keys: Sequence[str]) -> bool:
    """Whether a key is one of `keys`, or lies below one."""
    return any(f"{key}.".startswith(f"{other}.") for other in keys)
