"""The HTTP server that outside actors talk to, on a thread of the ingest actor."""

import asyncio
import contextlib
import functools
import hmac
import json
import logging
import os
import re
import threading
import time
import zlib
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

from aiohttp import web

from distreplay.checks.ingest_limits import IngestLimits
from distreplay.client.allowance import Allowance
from distreplay.client.proof import PLAIN, prove
from distreplay.client.protocol import (
    CHECKSUM_HEADER,
    CLIENT_HEADER,
    RUN_HEADER,
    VERSION,
    RunDescription,
    answer_checksum,
)
from distreplay.client.stamp import StampedPolicy
from distreplay.config.sections import IngestSettings
from distreplay.core.errors import InputError, RunError
from distreplay.runtime.ingest.delivery import TooManyActors
from distreplay.runtime.ingest.downloads import PolicyFile
from distreplay.runtime.ingest.intake import Intake
from distreplay.runtime.ingest.listener import SILENT_SECONDS, Listener
from distreplay.runtime.ingest.messages import MessageReader, NotAMessage
from distreplay.runtime.ingest.rate import FairRate
from distreplay.runtime.ingest.receiver import Receiver, actor_name, count_in, require_checksum
from distreplay.runtime.ingest.refusal import Refusal
from distreplay.runtime.ingest.served_policy import ServedPolicy
from distreplay.runtime.ingest.site import Site
from distreplay.runtime.ingest.tls import find_tls

WARN_SECONDS = 10.0  # at least, between warnings of refused requests
PORT_SECONDS = 25.0  # that a replacement waits for the process before it to let go of the port
ROOT = f"/v{VERSION}"

log = logging.getLogger(__name__)
_http_log = logging.getLogger(f"{__name__}.http")
_http_log.setLevel(logging.CRITICAL)  # it would print a traceback for each request that is not HTTP


class IngestServer:
    """It takes its port when it is made, and answers from `serve` until `close`."""

    def __init__(
        self,
        settings: IngestSettings,
        *,
        site: Site,
        run: RunDescription,
        limits: IngestLimits,
        reader: MessageReader,
        policy: ServedPolicy,
        folder: os.PathLike[str],
    ) -> None:
        self.token = site.token
        self.policy = policy
        self.refused = 0
        self._settings = settings
        self._run = run
        self._limits = limits
        self._reader = reader
        self._folder = folder
        self._listener = Listener(settings.host, site.port, PORT_SECONDS if site.life else 0)
        with contextlib.ExitStack() as undo:
            undo.callback(self._listener.close)
            self._tls = find_tls(settings, self._listener.is_loopback)
            undo.pop_all()
        self.url = f"{'https' if self._tls else 'http'}://{self._listener.authority}"
        self._rate = FairRate(settings.max_requests_per_second, time.monotonic())
        self._policy_thread = ThreadPoolExecutor(1, "ingest policy")
        self._policy_file: PolicyFile | None = None
        self._warned = -WARN_SECONDS
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()

    def serve(self, intake: Intake) -> None:
        self._intake = intake
        self._receiver = Receiver(self._limits, self._reader, intake, self._folder)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._main()), name="ingest server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
            self._receiver.close()
        self._policy_thread.shutdown()
        self._listener.close()

    async def _main(self) -> None:
        app = web.Application(middlewares=[web.middleware(lambda request, handler: self._guard(request, handler))])
        app.router.add_get(f"{ROOT}/proof", self._prove)
        app.router.add_get(f"{ROOT}/run", self._describe)
        app.router.add_get(f"{ROOT}/policy", self._policy, allow_head=False)
        app.router.add_post(f"{ROOT}/actors/{{actor}}/steps", self._steps)
        app.router.add_post(f"{ROOT}/actors/{{actor}}/take-back", self._take_back)
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=_http_log,
            shutdown_timeout=1,
            auto_decompress=False,
            keepalive_timeout=SILENT_SECONDS,
            read_bufsize=2**16,
        )
        await runner.setup()
        assert runner.server
        accepting = asyncio.create_task(self._listener.accept(runner.server, self._tls.context if self._tls else None))
        while not self._closed.is_set():
            await asyncio.sleep(0.1)
        accepting.cancel()
        await asyncio.wait([accepting])
        await runner.cleanup()

    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Admit a request, and answer any error as JSON that names its cause."""
        try:
            await self._admit(request)
            return await handler(request)
        except Exception as error:
            status, cause = _status_and_cause(request, error)
        if status != HTTPStatus.SERVICE_UNAVAILABLE:
            self.refused += 1
            if time.monotonic() - self._warned >= WARN_SECONDS:
                self._warned = time.monotonic()
                log.warning(
                    "A request from %s was refused (%d so far): %s", request.remote, self.refused, ascii(cause)[1:-1]
                )
        return _json({"error": cause}, status)

    async def _admit(self, request: web.Request) -> None:
        """The token comes before the rate, so that a stranger uses up none of the actors'."""
        if self._tls and not request.secure:
            raise Refusal(
                HTTPStatus.UPGRADE_REQUIRED,
                "The run uses TLS. Write https://, and upgrade distreplay for the client if it is older than the "
                "run's. Or start the run with ingest.tls=false.",
            )
        if request.path == f"{ROOT}/proof":
            return
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {self.token.secret}".encode()):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "The token is wrong or missing.")
        if not request.body_exists:
            require_checksum(request, 0)
        await self._take_turn(request)
        if (version := re.match(r"/v(\d{1,9})/", request.path)) and int(version[1]) != VERSION:
            older = "the client" if int(version[1]) < VERSION else "the run"
            cause = f"The client speaks protocol {version[1]}, and the run {VERSION}. Upgrade distreplay for {older}."
            raise Refusal(HTTPStatus.UPGRADE_REQUIRED, cause)
        if request.headers.get(RUN_HEADER, self._run.id) != self._run.id:
            raise Refusal(HTTPStatus.CONFLICT, f"The request is for another run than this one, {self._run.id}.")

    async def _take_turn(self, request: web.Request) -> None:
        name = request.headers.get(CLIENT_HEADER) or request.path  # the path of a message has its actor's name
        wait = self._rate.admit(request.remote, name[:100], time.monotonic())
        if wait is None:
            rate = self._settings.max_requests_per_second
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"The run's ingest.max_requests_per_second is {rate:g}.")
        await asyncio.sleep(wait)

    async def _prove(self, request: web.Request) -> web.Response:
        nonce = request.query.get("nonce", "")
        if not re.fullmatch(r"[0-9a-f]{32}", nonce):
            raise NotAMessage("A nonce has 32 hexadecimal digits.")
        vouched = PLAIN if self._settings.tls is False else None
        if self._tls:
            vouched = self._tls.made
        if vouched is None:
            return _json({})
        return _json({"salt": self._run.id, "proof": prove(self.token.secret, self._run.id, nonce, vouched)})

    async def _describe(self, request: web.Request) -> web.Response:
        return _json(self._run.to_json())

    async def _policy(self, request: web.Request) -> web.StreamResponse:
        actor = actor_name(request.query["actor"]) if "actor" in request.query else None
        waiting = count_in(request, "waiting") if actor else 0
        loop = asyncio.get_running_loop()
        updates, allowance, file = await loop.run_in_executor(self._policy_thread, self._offer, actor, waiting)
        headers = {"ETag": f'"{updates}"', **allowance.to_headers()}
        held = re.fullmatch(r'(?:W/)?"([0-9]{1,20})"', request.headers.get("If-None-Match", ""))
        if held and int(held[1]) >= updates:  # an actor's weights never go back
            headers[CHECKSUM_HEADER] = answer_checksum(0, headers.items())
            return web.Response(status=HTTPStatus.NOT_MODIFIED, headers=headers)
        return await file.send(request, headers, self._byte_counter(request))

    def _offer(self, actor: str | None, waiting: int) -> tuple[int, Allowance, PolicyFile]:
        offer = self.policy.offer(actor, waiting)
        if self._policy_file is None or self._policy_file.id != offer.id:
            stamped = StampedPolicy(self._run.id, offer.updates, offer.id, offer.file)
            self._policy_file = PolicyFile(stamped, self._folder, self._policy_file)
        return offer.updates, offer.allowance, self._policy_file

    async def _steps(self, request: web.Request) -> web.Response:
        return _json(await self._receiver.receive(request, self._byte_counter(request)))

    async def _take_back(self, request: web.Request) -> web.Response:
        if request.body_exists:
            raise NotAMessage("A request to take an episode back has no body.")
        done = self._intake.take_back(actor_name(request.match_info["actor"]), count_in(request, "first"))
        return _json({"set_aside": await asyncio.wrap_future(done)})

    def _byte_counter(self, request: web.Request) -> Callable[[int], None]:
        return functools.partial(self._listener.count, request.get_extra_info("peername"))


def _json(content: Mapping[str, Any], status: int = HTTPStatus.OK) -> web.Response:
    body = json.dumps(content).encode()
    headers = {CHECKSUM_HEADER: answer_checksum(zlib.crc32(body), ())}
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def _status_and_cause(request: web.Request, error: Exception) -> tuple[HTTPStatus, str]:
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, web.HTTPException):
        return HTTPStatus(error.status), f"{request.method} {request.path[:100]!r} is not in the protocol."
    if isinstance(error, NotAMessage):
        return HTTPStatus.BAD_REQUEST, str(error)
    if isinstance(error, InputError):
        return HTTPStatus.UNPROCESSABLE_ENTITY, str(error)
    if isinstance(error, TooManyActors):
        return HTTPStatus.FORBIDDEN, str(error)
    if isinstance(error, RunError):
        return HTTPStatus.SERVICE_UNAVAILABLE, str(error)
    return HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__}: {error}"
