"""Restoring a run's config.yaml that is missing or cut short. What is left may be valid, with defaults for the rest."""

import contextlib
import logging
import re

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import FORMAT, MANIFEST, VERSION
from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import copy_aside, exists, read_bytes, read_manifest, replace_file

RUN_DIR = re.compile(rb"(?m)(?<=^run:\n)  dir:.*\n?")  # the one line in which the file and a checkpoint differ

log = logging.getLogger(__name__)


def restore_config(folder: RunFolder) -> None:
    """The user may edit the file, so it has no checksum. It counts as cut if it is just the start of a checkpoint's."""
    whole = _recorded_text(folder)
    if not exists(folder.config):
        if not whole:
            raise InputError(f"{folder.name} is not a run's folder: it has no {folder.config.name}.")
        replace_file(folder.config, whole)
        log.warning("%s is missing, and is restored from a checkpoint.", folder.config)
    data = read_bytes(folder.config)
    start = RUN_DIR.sub(b"", data.rstrip(b"\0"))  # a power cut may leave zeros
    rest = RUN_DIR.sub(b"", whole)
    if rest.startswith(start) and rest.removeprefix(start).strip():
        copy = copy_aside(folder.config, data, folder.aside)
        replace_file(folder.config, whole)
        log.warning("%s was cut short, and is restored from a checkpoint. It was as in %s.", folder.config, copy)


def _recorded_text(folder: RunFolder) -> bytes:
    """Return the config in the newest sound manifest. That is empty if there is none, or it is of format 1 or 2."""
    for name in reversed(folder.open_checkpoints().names().values()):
        with contextlib.suppress(CorruptError):
            manifest = read_manifest(folder.checkpoints / name / MANIFEST, FORMAT, VERSION)
            return manifest["identity"].get("config", "").encode()
    return b""
