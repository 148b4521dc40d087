"""The token that a run's outside actors must show."""

import os
import secrets
from contextlib import suppress
from typing import NamedTuple

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.mirrored import MirroredFolder
from distreplay.client.protocol import TOKEN_VARIABLE
from distreplay.errors import InputError

LEAST_LENGTH = 16


class Token(NamedTuple):
    secret: str
    place: str  # where the user finds it


def find_token(folder: RunFolder) -> Token:
    """Take the environment's, or else the one in the run's folder. A new one goes into a file for its owner alone."""
    if secret := os.environ.get(TOKEN_VARIABLE, "").strip():
        if len(secret) < LEAST_LENGTH or not (secret.isascii() and secret.isprintable()):
            raise InputError(f"{TOKEN_VARIABLE} must have at least {LEAST_LENGTH} printable ASCII characters.")
        return Token(secret, TOKEN_VARIABLE)
    if isinstance(folder, MirroredFolder):
        raise InputError(f"A run keeps no token in a bucket. Set {TOKEN_VARIABLE}.")
    with suppress(FileNotFoundError):
        secret = folder.token.read_text(encoding="utf-8-sig").strip()
    if len(secret) < LEAST_LENGTH:
        folder.token.unlink(missing_ok=True)
        with open(folder.token, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            print(secret := secrets.token_urlsafe(32), file=file, flush=True)
            os.fsync(file.fileno())
    return Token(secret, str(folder.token))
