"""Where and for which run ingest listens. The driver settles that before the run starts."""

import contextlib
from dataclasses import dataclass, field

from distreplay.checkpoint.folder import RunFolder
from distreplay.config.sections import IngestSettings
from distreplay.runtime.ingest.listener import Listener
from distreplay.runtime.ingest.tls import find_tls
from distreplay.runtime.ingest.token import Token, find_token


@dataclass(frozen=True)
class Site:
    run_id: str
    began_without_id: bool  # whether a spool that names no run may be this one's
    token: Token = field(repr=False)
    port: int  # that of the settings, or for 0 the one that was first given
    folder: str  # in which messages wait
    life: int = 0  # how many ingest actors this start of the run has had before


def find_site(settings: IngestSettings, folder: RunFolder) -> Site:
    """Raise InputError if the token, the address or the certificate cannot be used."""
    token = find_token(folder)
    with contextlib.closing(Listener(settings.host, settings.port)) as listener:
        find_tls(settings, listener.is_loopback)
    return Site(folder.id, folder.began_without_id, token, settings.port, str(folder.path))
