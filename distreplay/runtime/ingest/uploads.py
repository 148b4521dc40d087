"""Messages while they arrive. They wait on disk, so a slow or a large one takes nothing from the others."""

import json
import os
import tempfile
import time
from http import HTTPStatus

from distreplay.checks.ingest_limits import HEADER_BYTES, IN_MEMORY_BYTES, MAX_UPLOADS
from distreplay.client.compression import decompress
from distreplay.runtime.ingest.messages import NotAMessage
from distreplay.runtime.ingest.refusal import Refusal

KEPT_SECONDS = 600.0  # without a request, after which the parts of a message are dropped


class Upload:
    """One actor's message. Its file has no name, so nothing is left of it when the run is killed."""

    def __init__(self, message: object, size: int, folder: os.PathLike[str]) -> None:
        self.message = message  # what tells it from the actor's other messages
        self.size = size
        self.received = 0  # bytes of the parts that have arrived whole
        self.held = 0  # with those of the part that is arriving
        self.touched = time.monotonic()
        self.writer: object = None  # the request whose part is arriving
        self.storing = False
        self.file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=os.fspath(folder))  # noqa: SIM115

    def rows(self) -> int:
        """At least as many rows as the message's episodes have, from its header alone."""
        self.file.seek(0)
        length = int.from_bytes(self.file.read(8), "little")
        if HEADER_BYTES < length <= self.size:
            raise NotAMessage(f"The message's header has {length:,} bytes, and the limit is {HEADER_BYTES:,}.")
        try:
            header = json.loads(self.file.read(min(length, HEADER_BYTES)))
            shapes = [entry["shape"] for name, entry in header.items() if name.partition("/")[2] == "reward"]
            return sum(abs(int(shape[0])) + 1 for shape in shapes if shape)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise NotAMessage("The message is cut short, or is no safetensors file.") from None

    def read(self, unpacked: int | None = None) -> bytes | bytearray:
        """Return the safetensors file. `unpacked` is its size, if the message is its compressed form."""
        self.file.seek(0)
        if unpacked is None:
            return self.file.read()
        try:
            return decompress(self.file, unpacked)
        except ValueError as error:
            raise NotAMessage(f"The compressed message cannot be unpacked: {error}.") from None


class Uploads:
    """One message for each actor, within `disk_bytes`. Only the server's loop calls this.

    When the disk's share is used up, the largest message goes, but never the oldest. So small ones always get
    through, and of large ones that crowd each other, one does.
    """

    def __init__(self, folder: os.PathLike[str], disk_bytes: int) -> None:
        self._folder = folder
        self._disk_bytes = disk_bytes
        self._held = 0
        self._by_actor: dict[str, Upload] = {}  # the oldest first

    def open(self, actor: str, message: object, size: int) -> Upload:
        """Return the upload of that message, ready for its next part. It replaces any other of the actor."""
        now = time.monotonic()
        for stale in self._waiting():
            if now - self._by_actor[stale].touched > KEPT_SECONDS:
                self.drop(stale)
        upload = self._by_actor.get(actor)
        if upload and upload.storing:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The actor's last message is still being stored.")
        if upload is None or (upload.message, upload.size) != (message, size):
            self.drop(actor)
            self._make_place()
            upload = Upload(message, size, self._folder)
            self._by_actor[actor] = upload
        self._held -= upload.held - upload.received
        upload.held = upload.received
        upload.file.truncate(upload.received)
        upload.file.seek(upload.received)
        upload.touched = now
        return upload

    def write(self, upload: Upload, writer: object, chunk: bytes) -> None:
        if upload.writer is writer:
            self._make_room(len(chunk))
        if upload.writer is not writer:
            cause = "The message has given way to a later one of this actor, or to others for lack of room."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, cause)
        try:
            upload.file.write(chunk)
        except OSError as error:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"The run cannot keep the message: {error}") from None
        upload.held += len(chunk)
        upload.touched = time.monotonic()
        self._held += len(chunk)

    def drop(self, actor: str) -> None:
        if upload := self._by_actor.pop(actor, None):
            self._held -= upload.held
            upload.writer = None
            upload.file.close()

    def close(self) -> None:
        for actor in list(self._by_actor):
            self.drop(actor)

    def _waiting(self) -> list[str]:
        return [actor for actor, upload in self._by_actor.items() if not upload.storing]

    def _make_place(self) -> None:
        if len(self._by_actor) < MAX_UPLOADS:
            return
        waiting = self._waiting()
        if not waiting:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"{MAX_UPLOADS} messages are waiting to be stored.")
        self.drop(min(waiting, key=lambda actor: self._by_actor[actor].touched))

    def _make_room(self, size: int) -> None:
        while self._held + size > self._disk_bytes:
            waiting = self._waiting()
            if not waiting:
                return
            self.drop(max(waiting[1:] or waiting, key=lambda actor: self._by_actor[actor].held))
