"""How a run proves that it knows the token, before an actor sends it.

The proof covers the certificate that the actor sees. One who sits between the two has to show a certificate of its
own, and can get no proof for that. So no name, date or authority is needed.
"""

import functools
import hashlib
import hmac

PLAIN = b"plain"  # in the place of a certificate, from a run whose config turns TLS off
ROUNDS = 200_000  # anyone may ask for a proof, so each guess at the token must be slow


def prove(token: str, salt: str, nonce: str, certificate: bytes) -> str:
    """`nonce` is the actor's, and `certificate` is in DER."""
    return hmac.new(_key(token, salt), nonce.encode() + certificate, "sha256").hexdigest()


@functools.lru_cache(maxsize=8)
def _key(token: str, salt: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", token.encode(), salt.encode(), ROUNDS)
