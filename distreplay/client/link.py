"""An outside actor's background threads: one sends the spool, one fetches the policy, and one syncs the spool."""

import contextlib
import json
import logging
import random
import threading
from collections.abc import Callable
from http import HTTPStatus

import numpy as np
import safetensors.numpy

from distreplay.client.acting import LocalPolicy
from distreplay.client.http import Endpoint, Refused, RunAway, RunBusy
from distreplay.client.protocol import EPSILON_HEADER, MAX_EPISODES, RunDescription
from distreplay.client.spool import Piece, Spool
from distreplay.files import replace_file

SEND_SECONDS, RETRY_SECONDS, SYNC_SECONDS = 0.1, 1.0, 1.0
BATCH_BYTES = 4_000_000  # up to which several pieces share a message
_OF_ONE_EPISODE = HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY

log = logging.getLogger(__name__)


def describe(endpoint: Endpoint) -> RunDescription:
    try:
        return RunDescription.from_json(json.loads(endpoint.request("run").body))
    except Refused:
        raise
    except (ValueError, KeyError, TypeError):
        raise Refused(f"{endpoint.url} is not a distreplay run.") from None


class Link:
    """`problem` is why the last request failed, until one succeeds."""

    def __init__(self, endpoint: Endpoint, spool: Spool, policy: LocalPolicy) -> None:
        self._endpoint, self._spool, self._policy = endpoint, spool, policy
        self.problem: Exception | None = None
        self.refusals: list[str] = []  # of the pieces that were set aside
        self.policy_updates: int | None = None
        self._closed, self._files = threading.Event(), threading.Lock()
        self._jitter = random.Random()  # so that requests which were put off together do not come back together
        self._checked = False  # whether the run that answers now is known to have the spool's spaces

    def start(self, refresh_seconds: float) -> None:
        for job, seconds in (self._send, SEND_SECONDS), (self.refresh, refresh_seconds):
            threading.Thread(target=self._repeat, args=(job, seconds), daemon=True).start()
        threading.Thread(target=self._sync, daemon=True).start()

    def close(self) -> None:
        """A request under way is not waited for. Its answer changes nothing in the spool."""
        with self._files:
            self._closed.set()

    def refresh(self) -> None:
        self._check_run()
        known = {} if self.policy_updates is None else {"If-None-Match": f'"{self.policy_updates}"'}
        answer = self._endpoint.request("policy", headers=known)
        if answer.body:
            updates = int(answer.headers["ETag"].strip('"'))
            self._policy.load(answer.body, updates)
            self.policy_updates = updates
            with self._files, contextlib.suppress(OSError):  # it is only for a start while the run is away
                if not self._closed.is_set():
                    replace_file(self._spool.policy, answer.body)
        self._policy.epsilon = float(answer.headers[EPSILON_HEADER])
        if not self._spool.ready:
            self.problem = None

    def _repeat(self, job: Callable[[], None], seconds: float) -> None:
        pause = seconds
        while not self._closed.wait(pause):
            try:
                job()
                pause = seconds
            except Exception as error:
                if type(error) is not type(self.problem) and not self._closed.is_set():
                    log.warning("%s Steps are kept in %s meanwhile.", str(error).rstrip(".") + ".", self._spool.folder)
                self.problem, self._checked = error, self._checked and isinstance(error, RunBusy)
                pause = max(RETRY_SECONDS, seconds) * self._jitter.uniform(1, 1.5)

    def _sync(self) -> None:
        while not self._closed.wait(SYNC_SECONDS):
            with contextlib.suppress(OSError):
                self._spool.sync()

    def _check_run(self) -> None:
        if not self._checked:
            if not (run := describe(self._endpoint)).takes_steps_of(self._spool.run):
                raise Refused(f"The run at {self._endpoint.url} now has other spaces, or another agent.")
            self._checked, self._max_bytes = True, run.max_message_bytes

    def _send(self) -> None:
        spool = self._spool
        while spool.ready and not self._closed.is_set():
            self._check_run()
            spool.sync()
            pieces = self._batch()
            try:
                stored = self._post(pieces[0], self._message(pieces))
            except Refused as refusal:
                if refusal.status not in _OF_ONE_EPISODE:
                    raise
                with self._files:
                    if not self._closed.is_set():
                        self.refusals.append(f"{refusal} Its {pieces[0].steps:,} steps are in {spool.set_aside()}.")
                        log.error("%s", self.refusals[-1])
                continue
            with self._files:
                for piece in pieces:
                    if piece.first < stored and not self._closed.is_set():
                        spool.confirm()
            self.problem = None

    def _message(self, pieces: list[Piece]) -> bytes:
        """The pieces, up to one whose file is gone or damaged."""
        named: dict[str, np.ndarray] = {}
        for index, piece in enumerate(pieces):
            if not (tensors := self._spool.tensors(piece)):
                break
            named |= {f"{index}/{name}": x for name, x in tensors.items()}
        if not named:
            raise Refused(f"{pieces[0].path} was removed or cut short.", HTTPStatus.UNPROCESSABLE_ENTITY)
        return safetensors.numpy.save(named)

    def _post(self, first: Piece, body: bytes) -> int:
        if len(body) > self._max_bytes:
            limit = f"over the run's ingest.max_message_bytes of {self._max_bytes:,}"
            raise Refused(f"An episode takes {len(body):,} bytes, {limit}.", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        answer = self._endpoint.request(f"actors/{first.actor}/steps?first={first.first}", body)
        if (stored := json.loads(answer.body)["stored"]) <= first.first:
            raise RunAway(f"{self._endpoint.url} stored none of the steps.")
        return stored

    def _batch(self) -> list[Piece]:
        """The oldest piece, and as many of those that follow it without a gap as fit."""
        ready = self._spool.ready
        pieces, room = [ready[0]], min(BATCH_BYTES, self._max_bytes // 2) - ready[0].size
        header = 128 * (len(self._spool.records.dtype.descr) + 8)  # at most, for each piece
        for piece in (ready[i] for i in range(1, min(len(ready), MAX_EPISODES))):
            room -= piece.size + header
            if room < 0 or (piece.actor, piece.first) != (pieces[-1].actor, pieces[-1].first + pieces[-1].steps):
                break
            pieces.append(piece)
        return pieces
