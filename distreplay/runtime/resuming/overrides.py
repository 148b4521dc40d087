"""Applying a resume's overrides to the run's stored config, which has every setting of its agent written out."""

from collections.abc import Sequence
from pathlib import Path

from distreplay.config.fields import settings_of
from distreplay.config.reader import read_config
from distreplay.config.schema import Config
from distreplay.runtime.resuming.differences import differences, override


def read_with_overrides(file: Path, overrides: Sequence[str]) -> Config:
    """Read a stored config. Another `agent.name` keeps only the settings that the user chose, and that it has too."""
    names = [text for text in overrides if text.partition("=")[0].strip() == "agent.name"]
    if not names:
        return read_config(Config, file, overrides)
    old = read_config(Config, file).agent
    new = read_config(Config, file, ["agent={}", names[-1]]).agent
    if type(new) is type(old):
        return read_config(Config, file, overrides)
    chosen = [one for one in differences(type(old)(name=old.name), old) if _is_setting(one.key, type(new))]
    kept = [override(f"agent.{one.key}", one.after) for one in chosen]
    return read_config(Config, file, ["agent={}", *kept, *overrides])


def _is_setting(key: str, section: type) -> bool:
    return key.partition(".")[0] in settings_of(section)
