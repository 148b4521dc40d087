"""The run's certificate: the user's, or a new one at each start, which actors verify by the token."""

import secrets
import ssl
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from distreplay.config.sections import IngestSettings
from distreplay.core.errors import InputError

_EVER_SINCE = datetime(1970, 1, 1, tzinfo=UTC)
_FOR_EVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


@dataclass(frozen=True)
class Tls:
    context: ssl.SSLContext
    made: bytes | None  # the certificate in DER, if the run has made it


def find_tls(settings: IngestSettings, on_loopback: bool) -> Tls | None:
    if settings.certificate:
        return _given(settings.certificate, settings.key)
    if settings.tls is False or (settings.tls == "auto" and on_loopback):
        return None
    return _made()


def _made() -> Tls:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "distreplay run")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), _EVER_SINCE, _FOR_EVER)
    certificate = builder.sign(key, hashes.SHA256())
    # OpenSSL takes a key only from a file. That is its owner's alone, and of no use without a password in memory.
    password = secrets.token_hex(32).encode()
    encryption = serialization.BestAvailableEncryption(password)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.NamedTemporaryFile(suffix=".pem") as file:
        file.write(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))
        file.write(certificate.public_bytes(serialization.Encoding.PEM))
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return Tls(context, certificate.public_bytes(serialization.Encoding.DER))


def _given(certificate: Path, key: Path | None) -> Tls:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate.expanduser(), key.expanduser() if key else None, password="")
        ends = x509.load_pem_x509_certificate(certificate.expanduser().read_bytes()).not_valid_after_utc
    except (OSError, ValueError) as error:
        raise InputError(
            f"ingest.certificate {certificate} and ingest.key {key} cannot be loaded: {error}. "
            "Give PEM files, and a key without a password."
        ) from None
    if ends < datetime.now(UTC):
        raise InputError(
            f"ingest.certificate {certificate} expired on {ends:%Y-%m-%d}, so no actor would accept it. Renew it, or "
            "set ingest.certificate and ingest.key to null: the run then makes one that does not expire."
        )
    return Tls(context, None)
