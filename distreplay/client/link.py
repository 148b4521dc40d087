"""An outside actor's background threads: one sends the spool, one fetches the policy, and one syncs the spool."""

import atexit
import contextlib
import json
import logging
import random
import threading
from collections.abc import Callable
from http import HTTPStatus

import numpy as np

from distreplay.client.acting import LocalPolicy
from distreplay.client.allowance import Allowance
from distreplay.client.failures import Refused, RunAway, RunBusy
from distreplay.client.http import Endpoint
from distreplay.client.protocol import FROZEN_HEADER, NO_ID, RUN_HEADER, RunDescription
from distreplay.client.sender import Sender
from distreplay.client.spool import Spool
from distreplay.client.stamp import StampedPolicy

SEND_SECONDS = 0.1
RETRY_SECONDS = 1.0
BUSY_SECONDS = 0.25  # before a request that the run has put off is made again
SYNC_SECONDS = 1.0
LOAD_SECONDS = 60.0  # that closing waits for a policy which is being loaded

log = logging.getLogger(__name__)


def describe(endpoint: Endpoint) -> RunDescription:
    answer = endpoint.request("run")
    try:
        run = RunDescription.from_json(json.loads(answer.body))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refused(f"{endpoint.url} is not a distreplay run.") from None
    if run.id == NO_ID:
        raise Refused(f"The run at {endpoint.url} has no id. Upgrade distreplay for the run, and resume it.")
    if not answer.checked:
        raise RunAway(f"An answer from {endpoint.url} has lost its checksum on the way.")
    return run


class Link:
    """Keeps `policy` new and the spool empty, for the run that the spool is used for.

    If another run takes the address, or this one is resumed with other settings, the link gets ready for that. The
    acting thread changes over between two episodes, with `follow`.
    """

    def __init__(
        self, endpoint: Endpoint, spool: Spool, seed: int | None, answering: RunDescription | None, compress: bool
    ) -> None:
        self._endpoint = endpoint
        self._spool = spool
        self._rng = np.random.default_rng(seed)
        self.sender = Sender(endpoint, spool, compress)
        self._closed = threading.Event()
        self._loading = threading.Lock()
        self.policy = self._cached_policy(spool.run)
        self.heard = False  # whether the run has answered a request for its policy
        self.failure: Exception | None = None  # of the last request, until one succeeds
        self._answering = answering  # the run at the address, until a request fails
        self._warned_of: str | None = None  # the id of the last other run that was found there
        self._next: tuple[RunDescription, LocalPolicy] | None = None  # what `follow` changes over to
        self._changing = threading.Lock()
        self._jitter = random.Random()  # so that requests which were put off together do not come back together

    @property
    def other_run(self) -> str | None:
        """While another run has the address, a sentence that says so."""
        run = self._answering
        if run is None or run.continues(self._spool.run):
            return None
        if _fits(run, self._spool.run):
            return f"Another run is now at {self._endpoint.url}. This client joins it at a reset."
        return f"Another run is now at {self._endpoint.url}, and it has other spaces."

    def start(self, refresh_seconds: float) -> None:
        atexit.register(self.close)
        threading.Thread(target=self._repeat, args=(self._send, SEND_SECONDS), daemon=True).start()
        threading.Thread(target=self._repeat, args=(self.refresh, refresh_seconds), daemon=True).start()
        threading.Thread(target=self._sync, daemon=True).start()

    def close(self) -> None:
        """A request under way is not waited for. A load is, as a process that ends within one is aborted."""
        self._closed.set()
        atexit.unregister(self.close)
        if self._loading.acquire(timeout=LOAD_SECONDS):
            self._loading.release()

    def forget_run(self) -> None:
        """Have the next request find out first which run has the address."""
        self._answering = None

    def follow(self) -> bool:
        """Change over to the run at the address, if it is another or has changed. No episode may be open."""
        if self._next is None:
            return False
        with self._changing:
            if self._next is None:
                return False
            run, policy = self._next
            self._spool.use_for(run)
            self.policy = policy
            self.heard = True
            self._next = None
        if policy.stamped:
            self._spool.save_policy(run, policy.stamped)
        return True

    def refresh(self) -> None:
        run = self._run()
        with self._changing:
            if self._next and not run.continues(self._next[0]):
                self._next = None
            is_ours = run.continues(self._spool.run)
            policy = self._next[1] if self._next else None
            if is_ours:
                policy = self.policy
        if not is_ours and not _fits(run, self._spool.run):
            return
        policy = policy or self._cached_policy(run)
        self._fetch(run, policy)
        with self._changing:
            self._next = None if run == self._spool.run else (run, policy)
            self.heard = self.heard or is_ours
        if not is_ours or not self._spool.ready:
            self.failure = None

    def _fetch(self, run: RunDescription, policy: LocalPolicy) -> None:
        """Give `policy` the run's newest weights, if they have more updates than its own, and a new allowance."""
        headers = {RUN_HEADER: run.id}
        held = policy.stamped
        if held:
            headers["If-None-Match"] = f'"{held.updates}"'
        if held and held.frozen_name:
            headers[FROZEN_HEADER] = held.frozen_name
        asked_at = policy.exploration.actions
        waiting = self._spool.waiting if policy is self.policy else 0
        answer = self._endpoint.request(f"policy?actor={self._spool.files.name}&waiting={waiting}", None, headers)
        if not answer.checked:
            raise RunAway(f"{self._endpoint.url} answered in words that are not a run's.")
        if answer.status == HTTPStatus.OK:
            left_out = held.frozen if held and FROZEN_HEADER in answer.headers else b""
            newest = StampedPolicy.from_file(b"".join([left_out, answer.body]))  # whose checksum covers both
            if newest is None or newest.run != run.id:
                raise RunAway(f"The policy from {self._endpoint.url} is damaged, or is another run's.")
            if policy.stamped is None or newest.updates > policy.stamped.updates:
                self._spool.save_policy(run, newest)  # first, so that the next client does not start from an older one
                self._load(policy, newest)
        policy.exploration.renew(Allowance.from_headers(answer.headers), asked_at)  # type: ignore[arg-type]

    def _cached_policy(self, run: RunDescription) -> LocalPolicy:
        policy = LocalPolicy(run, self._rng.spawn(1)[0])
        if cached := self._spool.policy_of(run):
            self._load(policy, cached)
        return policy

    def _load(self, policy: LocalPolicy, stamped: StampedPolicy) -> None:
        with self._loading:
            if not self._closed.is_set():
                policy.load(stamped)

    def _run(self) -> RunDescription:
        """The run at the address. It is asked again after each failure."""
        run = self._answering
        if run is None:
            run = describe(self._endpoint)
            self._answering = run
            other_run = self.other_run
            if other_run and run.id != self._warned_of:
                self._warned_of = run.id
                log.warning("%s The steps for the earlier run are kept in %s.", other_run, self._spool.folder)
        return run

    def _send(self) -> None:
        while self._spool.ready and not self._closed.is_set():
            run = self._run()
            if not run.continues(self._spool.run):
                return
            self.sender.send_next(run)
            self.failure = None

    def _repeat(self, job: Callable[[], None], seconds: float) -> None:
        pause = seconds
        while not self._closed.wait(pause):
            try:
                job()
                pause = seconds
            except RunBusy as error:
                self.failure = error
                pause = max(BUSY_SECONDS, seconds) * self._jitter.uniform(1, 1.5)
            except Exception as error:
                if type(error) is not type(self.failure) and not self._closed.is_set():
                    log.warning("%s. Steps are kept in %s meanwhile.", str(error).rstrip("."), self._spool.folder)
                self.failure = error
                self.forget_run()
                pause = max(RETRY_SECONDS, seconds) * self._jitter.uniform(1, 1.5)

    def _sync(self) -> None:
        while not self._closed.wait(SYNC_SECONDS):
            with contextlib.suppress(OSError):
                self._spool.sync()


def _fits(run: RunDescription, earlier: RunDescription) -> bool:
    """Whether a program that was checked against the `earlier` run's spaces can act for this one."""
    return run.has_spaces_of(earlier) and run.action.action_mask == earlier.action.action_mask
