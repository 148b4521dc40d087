"""An outside actor's requests to its run."""

import contextlib
import io
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from distreplay.client.failures import Refused, RunAway, RunBusy, UploadCut
from distreplay.client.protocol import CHECKSUM_HEADER, VERSION, answer_checksum, request_checksum
from distreplay.client.trust import Dialer
from distreplay.core.errors import InputError

SILENT_SECONDS = 15.0  # after which a request is given up
ANSWER_SECONDS = 45.0  # that the run may take to store a message


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Message
    body: bytes

    @property
    def checked(self) -> bool:
        """Whether it came with a checksum, as every answer of a run does."""
        return CHECKSUM_HEADER in self.headers


class Endpoint:
    """Each request has a connection of its own, so threads may share this. No proxy or redirect is followed."""

    def __init__(self, url: str, token: str, certificate: str | None) -> None:
        try:
            parts = urlsplit(url)
            address = parts.hostname or "", parts.port
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(f"The url must be such as http://127.0.0.1:7100 or https://host:7100, not {url!r}.")
        self.url = parts.geturl()
        self.headers = {"Authorization": f"Bearer {token}"}  # of every request
        self._root = f"{parts.path.rstrip('/')}/v{VERSION}"
        self._dialer = Dialer(self.url, address, self._root, token, certificate)

    def request(self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> Answer:
        """GET, or POST a `body`. Raises `RunAway` or `Refused` for any answer but a success."""
        checksum = request_checksum(zlib.crc32(body or b""), f"/v{VERSION}/{path}")
        sent = {**self.headers, **(headers or {}), CHECKSUM_HEADER: checksum}
        try:
            with contextlib.closing(self._dialer.open(SILENT_SECONDS)) as connection:
                answer = self._exchange(connection, f"{self._root}/{path}", body, sent)
        except RunAway:
            self._dialer.forget()
            raise
        except (OSError, HTTPException) as error:
            self._dialer.forget()
            raise RunAway(f"{self.url} cannot be reached: {error}") from None
        expected = answer_checksum(zlib.crc32(answer.body), answer.headers.items())
        if answer.checked and answer.headers[CHECKSUM_HEADER] != expected:
            raise RunAway(f"An answer from {self.url} was damaged on the way.")
        if answer.status not in (HTTPStatus.OK, HTTPStatus.NOT_MODIFIED):
            raise self._failure(answer)
        return answer

    def _exchange(self, connection: HTTPConnection, target: str, body: bytes | None, headers: dict[str, str]) -> Answer:
        if body is None:
            connection.request("GET", target, None, headers)
            return _answer(connection)
        headers["Content-Length"] = str(len(body))
        connection.blocksize = 2**16
        try:
            connection.request("POST", target, io.BytesIO(body), headers)  # in blocks, each with its own timeout
            connection.sock.settimeout(ANSWER_SECONDS)
            return _answer(connection)
        except TimeoutError:
            raise
        except OSError as error:
            with contextlib.suppress(OSError, HTTPException):  # a refusal may have come before the connection closed
                return _answer(connection)
            raise UploadCut(f"{self.url} closed the connection during a message: {error}") from None

    def _failure(self, answer: Answer) -> Exception:
        try:
            cause = json.loads(answer.body)["error"]
        except (ValueError, KeyError, TypeError):
            cause = f"status {answer.status}, in words that are not a run's."
        if answer.status == HTTPStatus.TOO_MANY_REQUESTS:
            return RunBusy(f"{self.url} answered: {cause}")
        if answer.status >= 500 or answer.status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT):
            return RunAway(f"{self.url} answered: {cause}")
        return Refused(f"{self.url} refused: {cause}", answer.status, answer.checked)


def _answer(connection: HTTPConnection) -> Answer:
    with connection.getresponse() as response:
        return Answer(response.status, response.headers, response.read())
