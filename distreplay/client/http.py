"""An outside actor's requests to its run."""

import io
import json
import ssl
from dataclasses import dataclass
from email.message import Message
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from distreplay.client.protocol import VERSION
from distreplay.errors import InputError

SILENT_SECONDS = 15.0  # after which a request is given up


class RunAway(ConnectionError):
    """The run cannot be reached, or cannot serve the request now."""


class RunBusy(RunAway):
    """The run is there, and has had too many requests."""


class Refused(InputError):
    """The run will not serve the request, however often it is made."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Message
    body: bytes


class Endpoint:
    """Each request has a connection of its own, so threads may share this. No proxy or redirect is followed."""

    def __init__(self, url: str, token: str, certificate: str | None) -> None:
        try:
            parts = urlsplit(url)
            self._address = parts.hostname or "", parts.port
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(f"The url must be such as http://127.0.0.1:7100 or https://host:7100, not {url!r}.")
        if certificate and parts.scheme == "http":
            raise InputError(f"A certificate was given, but {url} is not encrypted. Write https.")
        try:
            self._tls = ssl.create_default_context(cafile=certificate) if parts.scheme == "https" else None
        except OSError as error:
            raise InputError(f"The certificate {certificate} cannot be read: {error}") from None
        self.url, self._root, self._token = url, f"{parts.path.rstrip('/')}/v{VERSION}", token

    def request(self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> Answer:
        """GET, or POST a `body`. Raises `RunAway` or `Refused` for any answer but a success."""
        connection = (
            HTTPSConnection(*self._address, timeout=SILENT_SECONDS, context=self._tls)
            if self._tls
            else HTTPConnection(*self._address, timeout=SILENT_SECONDS)
        )
        sent = {"Authorization": f"Bearer {self._token}", **(headers or {})}
        try:
            if body is None:
                connection.request("GET", f"{self._root}/{path}", None, sent)
            else:  # as a file it goes in blocks, each with its own timeout
                sent["Content-Length"] = str(len(body))
                connection.request("POST", f"{self._root}/{path}", io.BytesIO(body), sent)
            response = connection.getresponse()
            answer = Answer(response.status, response.headers, response.read())
        except ssl.SSLCertVerificationError as error:
            raise Refused(
                f"The certificate of {self.url} is not trusted: {error.verify_message}. If you signed it yourself, "
                "pass its file as certificate."
            ) from None
        except (OSError, HTTPException) as error:
            raise RunAway(f"{self.url} cannot be reached: {error}") from None
        finally:
            connection.close()
        if answer.status in (HTTPStatus.OK, HTTPStatus.NOT_MODIFIED):
            return answer
        try:
            cause = json.loads(answer.body)["error"]
        except (ValueError, KeyError, TypeError):
            cause = f"status {answer.status}, in words that are not a run's."
        if answer.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise RunBusy(f"{self.url} answered: {cause}")
        if answer.status >= 500 or answer.status == HTTPStatus.REQUEST_TIMEOUT:
            raise RunAway(f"{self.url} answered: {cause}")
        raise Refused(f"{self.url} refused: {cause}", answer.status)
