"""Sending a spool's pieces to its run, oldest first."""

import json
import logging
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from distreplay.client.failures import Refused, RunAway, UploadCut
from distreplay.client.http import Endpoint
from distreplay.client.message import Message
from distreplay.client.pieces import TAKE_BACK, Piece
from distreplay.client.protocol import MAX_EPISODES, NO_ID, RUN_HEADER, RunDescription
from distreplay.client.spool import Spool
from distreplay.client.stretches import Stretch
from distreplay.core.errors import Unreadable

BATCH_BYTES = 1_000_000  # of records, up to which several pieces share a message
BATCH_TENSORS = 4096  # likewise
PART_BYTES = 8_000_000  # of a message in one request, unless a proxy wants less
LEAST_PART_BYTES = 1000
LEAST_GUESSED_BYTES = 60_000  # down to which parts shrink where a connection is closed without a word
SMALL_PARTS_SECONDS = 600.0  # after which parts of the full size are tried again

log = logging.getLogger(__name__)


@dataclass
class _Upload:
    """A message of stretches without a gap. It is kept through failures, to go on from where it got."""

    stretches: list[Stretch]
    pieces: list[tuple[Piece, int]]  # which they come from, each with the number at which its last stretch begins
    message: Message
    received: int = 0  # bytes that the run has


class Sender:
    def __init__(self, endpoint: Endpoint, spool: Spool, compress: bool) -> None:
        self._compress = compress
        self._endpoint = endpoint
        self._spool = spool
        self.refusals: list[str] = []  # of the pieces that were set aside
        self._set_aside: set[tuple[str, int]] = set()  # the actor and first step of episodes whose info said so
        self._upload: _Upload | None = None
        self._part_bytes = PART_BYTES
        self._shrunk_at = 0.0

    def send_next(self, run: RunDescription) -> None:
        """Make at most one request, for the oldest piece of `run`."""
        ready = tuple(self._spool.ready)
        if not ready or not run.continues(self._spool.run) or ready[0].run not in (run.id, NO_ID):
            return
        piece = ready[0]
        if piece.kind == TAKE_BACK:
            if (piece.actor, piece.episode_first) not in self._set_aside:
                self._post(run, f"actors/{piece.actor}/take-back?first={piece.episode_first}", b"")
            self._spool.confirm(piece)
            return
        if self._upload is None or self._upload.pieces[0][0] is not piece:
            self._upload = None  # so that two episodes are not in memory at once
            self._spool.sync()
            self._upload = self._gather(run, ready)
        if self._upload is None:
            self._spool.confirm(piece)
        else:
            self._send_part(run, self._upload)

    def _gather(self, run: RunDescription, ready: tuple[Piece, ...]) -> _Upload | None:
        """The next stretch of the oldest piece, and the pieces that follow it without a gap, as far as they fit.

        Returns None if nothing of the oldest piece is left to send.
        """
        oldest = ready[0]
        found = self._spool.read(oldest)
        if not found:
            return None
        stretches = [found[0]]
        pieces = [(oldest, found[-1].first)]
        episodes = [self._spool.tensors(oldest, found[0])]
        room = BATCH_BYTES - oldest.size
        for piece in ready[1 : min(MAX_EPISODES, BATCH_TENSORS // len(episodes[0]))]:
            room -= piece.size
            follows = piece.actor == oldest.actor and piece.first == stretches[-1].stop
            if room < 0 or piece.kind == TAKE_BACK or not follows:
                break
            try:
                found = self._spool.read(piece)
            except Unreadable:  # it is tried again when it is the oldest
                break
            if not found or found[0].first != piece.first:
                break
            stretches.append(found[0])
            pieces.append((piece, found[-1].first))
            episodes.append(self._spool.tensors(piece, found[0]))
        return _Upload(stretches, pieces, Message(episodes, self._compress and run.takes_compressed, run.stacks))

    def _send_part(self, run: RunDescription, upload: _Upload) -> None:
        if time.monotonic() - self._shrunk_at > SMALL_PARTS_SECONDS:
            self._part_bytes = PART_BYTES
        message = upload.message
        first = upload.stretches[0].first
        part = message.part(upload.received, min(self._part_bytes, run.max_message_bytes))
        path = f"actors/{upload.pieces[0][0].actor}/steps?first={first}"
        if message.unpacked:
            path += f"&unpacked={message.unpacked}"
        if len(part) < message.size:
            path += f"&message={message.id}&size={message.size}&offset={upload.received}"
        try:
            answer = self._post(run, path, part)
        except UploadCut:
            if len(part) >= 2 * LEAST_GUESSED_BYTES:
                self._shrink(len(part))
            raise
        except Refused as refusal:
            too_large = refusal.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE
            if refusal.by_run and refusal.status == HTTPStatus.UNPROCESSABLE_ENTITY:
                self._give_up(upload, refusal)
            elif too_large and len(part) >= 2 * LEAST_PART_BYTES:
                self._shrink(len(part))
            else:
                raise
            return
        if "received" in answer:
            upload.received = answer["received"]
            return
        self._upload = None
        if answer["stored"] <= first:
            raise RunAway(f"{self._endpoint.url} stored none of the steps.")
        for stretch in upload.stretches:
            if stretch.first < answer["stored"] and stretch.records["rerecord"][-1]:
                self._set_aside.add((upload.pieces[0][0].actor, stretch.first - stretch.before - stretch.start))
        for piece, last_first in upload.pieces:
            piece.done = answer["stored"]
            if last_first < piece.done:
                self._spool.confirm(piece)

    def _shrink(self, too_many: int) -> None:
        self._part_bytes = too_many // 2
        self._shrunk_at = time.monotonic()

    def _give_up(self, upload: _Upload, refusal: Refused) -> None:
        """Set aside the first stretch of a message, which the run cannot store."""
        self._upload = None
        piece = upload.pieces[0][0]
        stretch = upload.stretches[0]
        if piece.damaged:  # its other stretches go on, and then its file is kept anyway
            kept = self._spool.files.damaged / piece.name
        else:
            kept = self._spool.files.refused / piece.renamed_for_later().name
        text = f"{refusal} Its {stretch.steps:,} steps are in {kept}."
        self.refusals.append(text)  # before the piece is gone, which is what `flush` waits for
        log.error("%s", text)
        if piece.damaged:
            piece.done = stretch.stop
        else:
            self._spool.set_aside(piece, kept)

    def _post(self, run: RunDescription, path: str, body: bytes) -> Any:
        answer = self._endpoint.request(path, body, {RUN_HEADER: run.id})
        if not answer.checked:
            raise RunAway(f"{self._endpoint.url} answered in words that are not a run's.")
        return json.loads(answer.body)
