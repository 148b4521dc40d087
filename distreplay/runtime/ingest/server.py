"""The HTTP server that outside actors talk to, on a thread of the driver."""

import asyncio
import contextlib
import hmac
import logging
import re
import socket
import ssl
import threading
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from aiohttp import web

from distreplay.client.protocol import EPSILON_HEADER, VERSION, RunDescription
from distreplay.config.sections import IngestSettings
from distreplay.errors import InputError, RunError
from distreplay.runtime.ingest.delivery import TooManyActors
from distreplay.runtime.ingest.intake import THREADS, Intake
from distreplay.runtime.ingest.messages import MessageReader, NotAMessage
from distreplay.runtime.ingest.served_policy import ServedPolicy
from distreplay.runtime.ingest.token import Token

SILENT_SECONDS = 30.0  # within a message, after which it counts as cut
WARN_SECONDS = 10.0  # at least, between warnings of refused requests

log = logging.getLogger(__name__)
_http_log = logging.getLogger(f"{__name__}.http")
_http_log.setLevel(logging.CRITICAL)  # it would print a traceback for each request that is not HTTP


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class IngestServer:
    """It takes its port when it is made, and answers from `serve` until `close`."""

    def __init__(
        self, settings: IngestSettings, run: RunDescription, reader: MessageReader, policy: ServedPolicy, token: Token
    ) -> None:
        self.token = token
        self._settings, self._run, self._reader, self.policy = settings, run, reader, policy
        self._tls, self._socket = _tls(settings), _listen(settings)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http{'s' * bool(self._tls)}://{host}:{self._socket.getsockname()[1]}"
        self.refused = 0
        self._allowance, self._asked, self._warned = settings.max_requests_per_second, time.monotonic(), -WARN_SECONDS
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()

    def serve(self, intake: Intake) -> None:
        self._authorization, self._intake = f"Bearer {self.token.secret}".encode(), intake
        self._thread = threading.Thread(target=lambda: asyncio.run(self._main()), name="ingest server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
        self._socket.close()

    async def _main(self) -> None:
        self._reading = asyncio.Semaphore(THREADS)
        app = web.Application(middlewares=[web.middleware(lambda request, handler: self._guard(request, handler))])
        app.router.add_get(f"/v{VERSION}/run", self._describe)
        app.router.add_get(f"/v{VERSION}/policy", self._policy)
        app.router.add_post(f"/v{VERSION}/actors/{{actor}}/steps", self._steps)
        runner = web.AppRunner(app, access_log=None, logger=_http_log, shutdown_timeout=1, auto_decompress=False)
        await runner.setup()
        await web.SockSite(runner, self._socket, ssl_context=self._tls).start()
        while not self._closed.is_set():
            await asyncio.sleep(0.1)
        await runner.cleanup()

    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Admit a request, and answer any error as JSON that names its cause."""
        try:
            self._admit(request)
            return await handler(request)
        except _Refusal as error:
            status, cause = error.status, str(error)
        except web.HTTPException as error:
            status, cause = HTTPStatus(error.status), f"{request.method} {request.path[:100]!r} is not in the protocol."
        except InputError as error:
            status = HTTPStatus.BAD_REQUEST if isinstance(error, NotAMessage) else HTTPStatus.UNPROCESSABLE_ENTITY
            cause = str(error)
        except RunError as error:
            status = HTTPStatus.FORBIDDEN if isinstance(error, TooManyActors) else HTTPStatus.SERVICE_UNAVAILABLE
            cause = str(error)
        except Exception as error:
            status, cause = HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__}: {error}"
        if status != HTTPStatus.SERVICE_UNAVAILABLE:
            self.refused += 1
            if time.monotonic() - self._warned >= WARN_SECONDS:
                self._warned = time.monotonic()
                log.warning(
                    "A request from %s was refused (%d so far): %s", request.remote, self.refused, ascii(cause)[1:-1]
                )
        return web.json_response({"error": cause}, status=status)

    def _admit(self, request: web.Request) -> None:
        """The token comes first, so that a stranger uses up none of the actors' rate."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            raise _Refusal(HTTPStatus.UNAUTHORIZED, "The token is wrong or missing.")
        rate, now = self._settings.max_requests_per_second, time.monotonic()
        self._allowance, self._asked = min(self._allowance + (now - self._asked) * rate, rate), now
        if self._allowance < 1:
            raise _Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"The run's ingest.max_requests_per_second is {rate:g}.")
        self._allowance -= 1
        if (version := re.match(r"/v(\d{1,9})/", request.path)) and int(version[1]) != VERSION:
            older = "the client" if int(version[1]) < VERSION else "the run"
            cause = f"The client speaks protocol {version[1]}, and the run {VERSION}. Upgrade distreplay for {older}."
            raise _Refusal(HTTPStatus.UPGRADE_REQUIRED, cause)

    async def _describe(self, request: web.Request) -> web.Response:
        return web.json_response(self._run.to_json())

    async def _policy(self, request: web.Request) -> web.Response:
        updates, file = await asyncio.to_thread(self.policy.newest)
        headers = {"ETag": f'"{updates}"', EPSILON_HEADER: f"{self.policy.epsilon:g}"}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=HTTPStatus.NOT_MODIFIED, headers=headers)
        return web.Response(body=file, headers=headers)

    async def _steps(self, request: web.Request) -> web.Response:
        actor, first = request.match_info["actor"], request.query.get("first", "")
        if not re.fullmatch(r"[A-Za-z0-9.-]{1,64}", actor) or not re.fullmatch(r"[0-9]{1,18}", first):
            raise NotAMessage("An actor's name has up to 64 letters, digits, dots and dashes, and first is a count.")
        if (size := request.content_length) is None:
            raise _Refusal(HTTPStatus.LENGTH_REQUIRED, "A message needs a Content-Length.")
        if size > (most := self._settings.max_message_bytes):
            cause = f"The message has {size:,} bytes, and the run's ingest.max_message_bytes is {most:,}."
            raise _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, cause)
        async with self._reading:
            arrivals = await asyncio.to_thread(self._reader.read, actor, int(first), await _body(request, size))
            stored = await asyncio.wrap_future(self._intake.submit(actor, arrivals))
        return web.json_response({"stored": stored})


async def _body(request: web.Request, size: int) -> bytes:
    body = bytearray()
    with contextlib.suppress(OSError, web.RequestPayloadError):  # a timeout is an OSError too
        while part := await asyncio.wait_for(request.content.readany(), SILENT_SECONDS):
            body += part
    if len(body) < size:
        raise _Refusal(HTTPStatus.REQUEST_TIMEOUT, f"The message was cut after {len(body):,} of {size:,} bytes.")
    return bytes(body)


def _listen(settings: IngestSettings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        return socket.create_server((settings.host, settings.port), family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on ingest.host {settings.host} and ingest.port {settings.port}: {error}. Choose others."
        ) from None


def _tls(settings: IngestSettings) -> ssl.SSLContext | None:
    if not settings.certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(
            settings.certificate.expanduser(), settings.key and settings.key.expanduser(), password=""
        )
    except OSError as error:
        raise InputError(
            f"ingest.certificate {settings.certificate} and ingest.key {settings.key} cannot be loaded: {error}. "
            "Give PEM files, and a key without a password."
        ) from None
    return context
