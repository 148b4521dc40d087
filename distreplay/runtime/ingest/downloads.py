"""Sending a policy's file to actors, however slowly they read."""

import asyncio
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator

from aiohttp import web

from distreplay.checks.ingest_limits import IN_MEMORY_BYTES
from distreplay.client.protocol import CHECKSUM_HEADER, FROZEN_HEADER, answer_checksum
from distreplay.client.stamp import StampedPolicy
from distreplay.runtime.ingest.listener import SILENT_SECONDS


class _Part:
    """Bytes in a file with no name, which is gone once nothing refers to it.

    In memory, each slow reader would hold on to a policy of its own.
    """

    def __init__(self, data: memoryview, folder: os.PathLike[str]) -> None:
        self.size = len(data)
        self.crc = zlib.crc32(data)
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=os.fspath(folder))  # noqa: SIM115
        self._file.write(data)

    def __del__(self) -> None:
        self._file.close()

    def blocks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, IN_MEMORY_BYTES):
            self._file.seek(offset)
            yield self._file.read(IN_MEMORY_BYTES)


class PolicyFile:
    """A stamped policy. It shares its frozen part with the `last` one, if that has the same."""

    def __init__(self, policy: StampedPolicy, folder: os.PathLike[str], last: "PolicyFile | None" = None) -> None:
        self.id = policy.id
        self._frozen_name: str | None = policy.frozen_name
        is_same = last is not None and last._frozen_name == self._frozen_name
        self._frozen: _Part = last._frozen if last and is_same else _Part(policy.frozen, folder)
        rest = memoryview(policy.to_file())[self._frozen.size :]
        self._rest = _Part(rest, folder)
        self._whole_crc = zlib.crc32(rest, self._frozen.crc)

    async def send(
        self, request: web.Request, headers: dict[str, str], count_bytes: Callable[[int], None]
    ) -> web.StreamResponse:
        """Send the file, without its frozen part if the request names that."""
        parts = [self._frozen, self._rest]
        crc = self._whole_crc
        if self._frozen_name and request.headers.get(FROZEN_HEADER) == self._frozen_name:
            headers = {**headers, FROZEN_HEADER: self._frozen_name}
            parts = [self._rest]
            crc = self._rest.crc
        response = web.StreamResponse(headers={**headers, CHECKSUM_HEADER: answer_checksum(crc, headers.items())})
        response.content_length = sum(part.size for part in parts)
        try:
            await response.prepare(request)
            for block in (block for part in parts for block in part.blocks()):
                await asyncio.wait_for(response.write(block), SILENT_SECONDS)
                count_bytes(IN_MEMORY_BYTES)
        except OSError:  # the reader has gone, or stands still
            if request.transport:
                request.transport.abort()
        return response
