"""A message's way from the requests that carry its parts to the intake."""

import asyncio
import contextlib
import os
import re
import zlib
from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web

from distreplay.checks.ingest_limits import SMALL_BYTES, SMALL_TOGETHER_BYTES, IngestLimits
from distreplay.client.protocol import CHECKSUM_HEADER, request_checksum
from distreplay.core.errors import InputError
from distreplay.runtime.ingest.intake import Intake
from distreplay.runtime.ingest.lanes import Lane
from distreplay.runtime.ingest.listener import SILENT_SECONDS
from distreplay.runtime.ingest.messages import MessageReader, NotAMessage
from distreplay.runtime.ingest.refusal import Refusal
from distreplay.runtime.ingest.uploads import Upload, Uploads


class Receiver:
    """Only the server's loop calls this."""

    def __init__(self, limits: IngestLimits, reader: MessageReader, intake: Intake, folder: os.PathLike[str]) -> None:
        self._limits = limits
        self._reader = reader
        self._intake = intake
        self._uploads = Uploads(folder, limits.disk_bytes)
        self._small = Lane(SMALL_TOGETHER_BYTES)
        self._large = Lane(limits.largest)

    def close(self) -> None:
        self._small.thread.shutdown()
        self._large.thread.shutdown()
        self._uploads.close()

    async def receive(self, request: web.Request, count_bytes: Callable[[int], None]) -> dict[str, int]:
        """Take a message, or a part of one. Returns the answer."""
        actor = actor_name(request.match_info["actor"])
        first = count_in(request, "first")
        length = self._length(request)
        in_parts = "message" in request.query
        size = count_in(request, "size") if in_parts else length
        offset = count_in(request, "offset") if in_parts else 0
        if offset + length > size:
            raise NotAMessage(f"A part ends at byte {offset + length:,} of a message of {size:,}.")
        self._require_fit(size, "The message has")
        unpacked = count_in(request, "unpacked") if "unpacked" in request.query else None
        self._require_fit(unpacked or 0, "Unpacked, the message has")
        message = (first, request.query["message"][:64]) if in_parts else object()
        upload = self._uploads.open(actor, message, size)
        upload.writer = request
        try:
            if offset == upload.received:
                await self._take_part(request, upload, length, count_bytes)
            else:  # its answer was lost, or the parts before it were
                await _discard_body(request)
            if upload.received < size or upload.writer is not request:
                return {"received": upload.received}
            stored = await self._store(actor, first, upload, unpacked)
        except BaseException as error:
            may_come_again = in_parts and not isinstance(error, InputError)
            if upload.writer is request and not may_come_again:
                self._uploads.drop(actor)
            raise
        self._uploads.drop(actor)
        return {"stored": stored}

    def _length(self, request: web.Request) -> int:
        if request.content_length is None:
            raise Refusal(HTTPStatus.LENGTH_REQUIRED, "A message needs a Content-Length.")
        if request.content_length > self._limits.request_bytes:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request has {request.content_length:,} bytes, and the run's ingest.max_message_bytes is "
                f"{self._limits.request_bytes:,}. Send the message in parts.",
            )
        return request.content_length

    def _require_fit(self, size: int, subject: str) -> None:
        if size > self._limits.largest:
            raise InputError(
                f"{subject} {size:,} bytes, and the run takes {self._limits.largest:,} at a time. For more, raise its "
                "ingest.max_message_bytes."
            )

    async def _take_part(
        self, request: web.Request, upload: Upload, length: int, count_bytes: Callable[[int], None]
    ) -> None:
        got = 0
        crc = 0
        while chunk := await _next_chunk(request):
            self._uploads.write(upload, request, chunk)
            count_bytes(len(chunk))
            got += len(chunk)
            crc = zlib.crc32(chunk, crc)
        if got < length or upload.writer is not request:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"The message was cut after {got:,} of {length:,} bytes.")
        require_checksum(request, crc)
        upload.received += length

    async def _store(self, actor: str, first: int, upload: Upload, unpacked: int | None) -> int:
        # A repeat is not read: if that took longer than the actor waits for an answer, it would do so each time.
        if first < (counted := self._intake.counted(actor)):
            return counted
        loop = asyncio.get_running_loop()
        upload.storing = True
        try:
            rows = await loop.run_in_executor(self._small.thread, upload.rows)
            size = max(upload.size, unpacked or 0, rows * self._limits.row_bytes)
            self._require_fit(size, "The message's steps take")
            lane = self._small if size <= SMALL_BYTES else self._large
            async with lane.turn(size):
                stored = await loop.run_in_executor(
                    lane.thread,
                    lambda: self._intake.submit(actor, self._reader.read(actor, first, upload.read(unpacked))),
                )
                return await asyncio.wrap_future(stored)
        finally:
            upload.storing = False


def actor_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9.-]{1,64}", name):
        raise NotAMessage("An actor's name has up to 64 letters, digits, dots and dashes.")
    return name


def count_in(request: web.Request, name: str) -> int:
    """A number from the request's query."""
    text = request.query.get(name, "")
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise NotAMessage(f"In the query, {name} is a count, of up to 18 digits.")
    return int(text)


def require_checksum(request: web.Request, body_crc: int) -> None:
    """Have a request made again if it has a checksum, and that is wrong."""
    given = request.headers.get(CHECKSUM_HEADER)
    if given is not None and given != request_checksum(body_crc, request.raw_path):
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The request was damaged on the way.")


async def _next_chunk(request: web.Request) -> bytes:
    """Returns nothing at the end of the body, and where it is cut."""
    with contextlib.suppress(OSError, web.RequestPayloadError):  # a timeout is an OSError too
        return await asyncio.wait_for(request.content.readany(), SILENT_SECONDS)
    return b""


async def _discard_body(request: web.Request) -> None:
    while await _next_chunk(request):
        pass
