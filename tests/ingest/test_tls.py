"""The token goes only to the run, and beyond loopback only over TLS."""

import datetime
import ipaddress
import ssl
import stat

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from distreplay.checkpoint.folder import RunFolder
from distreplay.runtime.ingest.token import find_token
from tests.support.outside_runs import TOKEN, free_port, walk
from tests.support.station import proxy, station

pytestmark = pytest.mark.usefixtures("hurried")


def certificate(path, days=1):
    """Write a certificate for 127.0.0.1 that ends in so many days, with its key. Returns a server's context."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "run")])
    ends = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, ends - datetime.timedelta(30), ends)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + signed.public_bytes(pem))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(path)
    return context


def no_token_in(requests):
    return requests and not any(TOKEN in str(headers) for headers in requests)


def test_beyond_loopback_the_token_verifies_the_run_by_any_name_and_over_a_resume(tmp_path):
    port = free_port()
    with station(tmp_path / "run", "ingest.host=0.0.0.0", port, run_id="a") as run:
        assert run.url.startswith("https://") and "0.0.0.0" not in run.url
        run.connect(tmp_path / "other", f"https://127.0.0.2:{port}").close()
        client = run.connect(tmp_path / "spool", f"https://localhost:{port}")
    with station(tmp_path / "run", "ingest.host=0.0.0.0", port, run_id="a") as run:
        walk(client, 0, 7)
        client.close(20)
    assert run.numbers == list(range(7)) and not list((tmp_path / "run").iterdir())


def test_one_who_sits_in_between_is_not_given_the_token(tmp_path):
    with station(tmp_path / "run", "ingest.tls=true") as run:
        own = certificate(tmp_path / "own.pem")
        with (
            proxy(run.port, tls=own, upstream=ssl._create_unverified_context()) as (port, requests),
            pytest.raises(ValueError, match="something other than the run answers"),
        ):
            run.connect(tmp_path / "spool", f"https://127.0.0.1:{port}")
        assert no_token_in(requests)
        with pytest.raises(ValueError, match="token is wrong"):
            run.connect(tmp_path / "spool", token="another token altogether")


@pytest.mark.parametrize(
    ("tls", "token", "words"),
    [
        ("true", TOKEN, "uses TLS. Write https"),
        ("auto", TOKEN, "not sent .* in plain text, unless the run has ingest.tls=false"),
        ("false", f"{TOKEN}!", "the token is wrong"),
        ("false", TOKEN, None),
    ],
)
def test_beyond_loopback_the_token_goes_in_plain_text_only_if_the_run_says_so(tmp_path, monkeypatch, tls, token, words):
    with station(tmp_path / "run", f"ingest.tls={tls}") as run, proxy(run.port) as (port, requests):
        monkeypatch.setattr("distreplay.client.trust.is_loopback", lambda address: False)
        if words:
            with pytest.raises(ValueError, match=words):
                run.connect(tmp_path / "spool", f"http://127.0.0.1:{port}", token)
            assert no_token_in(requests)
        else:
            with run.connect(tmp_path / "spool", f"http://127.0.0.1:{port}") as client:
                walk(client, 0, 7)
            assert run.numbers == list(range(7))


@pytest.mark.parametrize(("tls", "scheme", "words"), [("true", "http", "uses TLS"), ("auto", "https", "without TLS")])
def test_the_wrong_scheme_is_named(tmp_path, tls, scheme, words):
    with station(tmp_path / "run", f"ingest.tls={tls}") as run, pytest.raises(ValueError, match=words):
        run.connect(tmp_path / "spool", f"{scheme}://127.0.0.1:{run.port}")


def test_a_given_certificate_is_verified_as_usual_and_its_faults_are_named(tmp_path):
    given, other, expired = (tmp_path / f"{name}.pem" for name in ("given", "other", "expired"))
    certificate(given)
    certificate(other)
    past = certificate(expired, days=-1)
    spool = tmp_path / "spool"
    with station(tmp_path / "run", f"ingest.certificate={given}") as run, proxy(run.port, tls=past) as (port, requests):
        for url, trusted, words in [
            (run.url, None, "not trusted.* pass its file as certificate"),
            (run.url, other, "not trusted.* It is not the one in"),
            (f"https://localhost:{run.port}", given, "Connect by a name that it lists"),
            (f"https://127.0.0.1:{port}", expired, "has expired. Renew it, or correct this machine's clock"),
        ]:
            with pytest.raises(ValueError, match=words):
                run.connect(spool, url, certificate=trusted)
        run.connect(spool, certificate=given).close()
    assert not requests
    with pytest.raises(ValueError, match="expired on"), station(tmp_path / "run", f"ingest.certificate={expired}"):
        pass


def test_the_tokens_file_is_its_owners_alone_and_a_torn_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.delenv("DISTREPLAY_TOKEN", raising=False)
    folder = RunFolder(tmp_path)
    folder.token.write_bytes(b"\0" * 44)
    secret = find_token(folder).secret
    folder.token.chmod(0o644)
    assert find_token(folder).secret == secret and stat.S_IMODE(folder.token.stat().st_mode) == 0o600
    assert (folder.aside / "token").read_bytes() == b"\0" * 44
