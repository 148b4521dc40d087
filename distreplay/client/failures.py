"""The ways in which an outside actor's request fails."""

from distreplay.core.errors import InputError


class RunAway(ConnectionError):
    """The run cannot be reached, or cannot serve the request now."""


class RunBusy(RunAway):
    """The run is there, and has had too many requests."""


class UploadCut(RunAway):
    """The connection was closed while a body was sent, as some proxies do with a large one."""


class Refused(InputError):
    """The request will not be served, however often it is made. If not `by_run`, a proxy may have said so."""

    def __init__(self, message: str, status: int = 0, by_run: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.by_run = by_run
