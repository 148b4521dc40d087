"""Sending a policy's file to actors, however slowly they read."""

import asyncio
import os
import tempfile
import zlib
from collections.abc import Callable

from aiohttp import web

from distreplay.checks.ingest_limits import IN_MEMORY_BYTES
from distreplay.client.protocol import CHECKSUM_HEADER, answer_checksum
from distreplay.client.stamp import StampedPolicy
from distreplay.runtime.ingest.listener import SILENT_SECONDS


class PolicyFile:
    """A stamped policy in a file with no name, which is gone once nothing refers to it.

    In memory, each slow reader would hold on to a policy of its own.
    """

    def __init__(self, policy: StampedPolicy, folder: os.PathLike[str]) -> None:
        data = policy.to_file()
        self.id = policy.id
        self._size = len(data)
        self._crc = zlib.crc32(data)
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=os.fspath(folder))  # noqa: SIM115
        self._file.write(data)

    def __del__(self) -> None:
        self._file.close()

    async def send(
        self, request: web.Request, headers: dict[str, str], count_bytes: Callable[[int], None]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={**headers, CHECKSUM_HEADER: answer_checksum(self._crc, headers.items())})
        response.content_length = self._size
        try:
            await response.prepare(request)
            for offset in range(0, self._size, IN_MEMORY_BYTES):
                self._file.seek(offset)
                await asyncio.wait_for(response.write(self._file.read(IN_MEMORY_BYTES)), SILENT_SECONDS)
                count_bytes(IN_MEMORY_BYTES)
        except OSError:  # the reader has gone, or stands still
            if request.transport:
                request.transport.abort()
        return response
