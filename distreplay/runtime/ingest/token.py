"""The token that a run's outside actors must show."""

import logging
import os
import secrets
from typing import NamedTuple

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.mirrored import MirroredFolder
from distreplay.client.protocol import TOKEN_VARIABLE
from distreplay.core.errors import InputError
from distreplay.core.files import exists, move_aside, read_bytes

LEAST_LENGTH = 16

log = logging.getLogger(__name__)


class Token(NamedTuple):
    secret: str
    place: str  # where the user finds it


def find_token(folder: RunFolder) -> Token:
    """Take the environment's, or else the one in the run's folder. A new one goes into a file for its owner alone."""
    if secret := os.environ.get(TOKEN_VARIABLE, "").strip():
        if not _is_usable(secret):
            raise InputError(f"{TOKEN_VARIABLE} must have at least {LEAST_LENGTH} printable ASCII characters.")
        return Token(secret, TOKEN_VARIABLE)
    if isinstance(folder, MirroredFolder):
        raise InputError(f"A run keeps no token in a bucket. Set {TOKEN_VARIABLE}.")
    path = folder.token
    secret = read_bytes(path).decode("utf-8-sig", errors="replace").strip() if exists(path) else ""
    if _is_usable(secret):
        if path.stat().st_mode & 0o077:  # it was copied, or written by hand
            path.chmod(0o600)
        return Token(secret, str(path))
    if exists(path):
        log.warning("%s holds no token, and is now %s. Actors need the new one.", path, move_aside(path, folder.aside))
    secret = secrets.token_urlsafe(32)
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        print(secret, file=file, flush=True)
        os.fsync(file.fileno())
    return Token(secret, str(path))


def _is_usable(secret: str) -> bool:
    return len(secret) >= LEAST_LENGTH and secret.isascii() and secret.isprintable()
