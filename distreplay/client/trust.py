"""Opening connections over which the token may be sent."""

import contextlib
import hmac
import ipaddress
import json
import secrets
import ssl
from http import HTTPStatus
from http.client import HTTPConnection, HTTPSConnection
from typing import Any

from distreplay.client.failures import Refused, RunAway
from distreplay.client.proof import PLAIN, prove
from distreplay.core.errors import InputError

PROOF_BYTES = 4096  # the most that is read from a peer that is not verified
# OpenSSL's codes for a certificate that does not verify
_NOT_YET_VALID = 9
_EXPIRED = 10
_OTHER_NAME = (62, 64)


class Dialer:
    """Connects only to a verified peer, or in plain text over loopback or to a run whose config turns TLS off.

    A certificate is trusted if it is in the file `certificate`. Without that file, it is trusted if the system's
    authorities signed it, or if the run proves with the token that it made it. Threads may share a dialer.
    """

    def __init__(
        self, url: str, address: tuple[str, int | None], root: str, token: str, certificate: str | None
    ) -> None:
        self._url = url
        self._address = address
        self._root = root
        self._token = token
        self._certificate = certificate
        self._proven: bytes | None = None  # the certificate, or PLAIN, that has been verified
        self._by_authority: ssl.SSLContext | None = None
        self._unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._unverified.check_hostname = False
        self._unverified.verify_mode = ssl.CERT_NONE
        if url.lower().startswith("https"):
            try:
                self._by_authority = ssl.create_default_context(cafile=certificate)
            except OSError as error:
                raise InputError(f"The certificate {certificate} cannot be read: {error}") from None
        elif certificate:
            raise InputError(f"A certificate was given, but {url} is not encrypted. Write https.")

    def open(self, timeout: float) -> HTTPConnection:
        """Raises `Refused` for a peer that cannot be trusted, and OSError or HTTPException if the link fails."""
        try:
            return self._open_tls(timeout) if self._by_authority else self._open_plain(timeout)
        except ssl.SSLError as error:
            if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                raise Refused(f"{self._url} answers without TLS. Write http://, or set ingest.tls=true.") from None
            raise

    def forget(self) -> None:
        """Have the next connection verified anew, as another program may have the address now."""
        self._proven = None

    def _open_plain(self, timeout: float) -> HTTPConnection:
        connection = self._connect(None, timeout)
        if self._proven == PLAIN or is_loopback(connection.sock.getpeername()[0]):
            return connection
        if not self._vouches_for(PLAIN, connection):
            raise Refused(
                f"The token is not sent to {self._url} in plain text, unless the run has ingest.tls=false. If it "
                "has, the token is wrong, or the run needs a newer distreplay. Otherwise write https://."
            )
        self._proven = PLAIN
        return self._connect(None, timeout)

    def _open_tls(self, timeout: float) -> HTTPConnection:
        if connection := self._open_proven(timeout):
            return connection
        vouches = None
        if not self._certificate:
            connection = self._connect(self._unverified, timeout)
            shown = _certificate_of(connection)
            vouches = self._vouches_for(shown, connection)
        if vouches:
            self._proven = shown
            if connection := self._open_proven(timeout):
                return connection
            raise RunAway(f"The certificate of {self._url} has just changed.")
        try:
            connection = self._connect(self._by_authority, timeout)
        except ssl.SSLCertVerificationError as error:
            if vouches is None:
                raise Refused(self._distrust(error)) from None
            raise Refused(
                f"The token is wrong for {self._url}, or something other than the run answers there: its certificate "
                "does not go with the token. The token was not sent."
            ) from None
        self._proven = _certificate_of(connection)
        return connection

    def _open_proven(self, timeout: float) -> HTTPConnection | None:
        """A connection to a peer that shows the certificate which has been verified."""
        proven = self._proven
        if proven is None:
            return None
        connection = self._connect(self._unverified, timeout)
        if _certificate_of(connection) == proven:
            return connection
        connection.close()
        return None

    def _connect(self, context: ssl.SSLContext | None, timeout: float) -> HTTPConnection:
        connection: HTTPConnection
        if context:
            connection = HTTPSConnection(*self._address, timeout=timeout, context=context)
        else:
            connection = HTTPConnection(*self._address, timeout=timeout)
        connection.auto_open = 0  # or it would connect again by itself, to a peer that nobody has looked at
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        return connection

    def _vouches_for(self, certificate: bytes, connection: HTTPConnection) -> bool | None:
        """Ask for a proof, and close the connection. Returns whether it is right, or None if the peer gives none."""
        nonce = secrets.token_hex(16)
        with contextlib.closing(connection):
            connection.request("GET", f"{self._root}/proof?nonce={nonce}")
            with connection.getresponse() as response:
                body = response.read(PROOF_BYTES)
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise RunAway(f"{self._url} answered with status {response.status}.")
        if response.status == HTTPStatus.UPGRADE_REQUIRED and certificate == PLAIN:
            raise Refused(f"The run at {self._url} uses TLS. Write https://. The token was not sent.")
        try:
            answer = json.loads(body)
            return hmac.compare_digest(prove(self._token, answer["salt"], nonce, certificate), answer["proof"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None

    def _distrust(self, error: ssl.SSLCertVerificationError) -> str:
        """Say why a certificate does not verify, and what to do."""
        if error.verify_code == _EXPIRED:
            advice = "Renew it, or correct this machine's clock."
        elif error.verify_code == _NOT_YET_VALID:
            advice = "Correct this machine's clock."
        elif error.verify_code in _OTHER_NAME:
            advice = "Connect by a name that it lists."
        elif self._certificate:
            advice = f"It is not the one in {self._certificate}, and that one has not signed it."
        else:
            advice = "If you signed it yourself, pass its file as certificate."
        return (
            f"The certificate of {self._url} is not trusted: {error.verify_message.rstrip('.')}. {advice} For a run "
            "with no ingest.certificate, pass no certificate: the token verifies it."
        )


def is_loopback(address: str) -> bool:
    """Whether a socket's numeric address is one of loopback."""
    parsed: Any = ipaddress.ip_address(address)
    return bool((getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback)


def _certificate_of(connection: HTTPConnection) -> bytes:
    assert isinstance(connection.sock, ssl.SSLSocket)
    return connection.sock.getpeercert(binary_form=True) or b""
