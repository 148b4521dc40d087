"""`connect`, and the client that it returns."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from distreplay.client.acting import LocalPolicy
from distreplay.client.failures import Refused, RunAway, RunBusy
from distreplay.client.http import Endpoint
from distreplay.client.info import by_name, executed
from distreplay.client.link import Link, describe
from distreplay.client.protocol import CLIENT_HEADER, TOKEN_VARIABLE, RunDescription
from distreplay.client.spool import Spool
from distreplay.client.spool_adder import ONLY_ENV, SpoolAdder, as_steps, one_row
from distreplay.client.step_checks import StepChecks
from distreplay.core.action_masks import with_dead_ends
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.core.validation import number, whole

T = TypeVar("T")
POLL_SECONDS = 0.02

log = logging.getLogger(__name__)


def connect(
    url: str,
    token: str | None = None,
    spool: str | os.PathLike[str] = "distreplay-spool",
    *,
    certificate: str | os.PathLike[str] | None = None,
    observation_space: Any = None,
    action_space: Any = None,
    spool_bytes: int = 1_000_000_000,
    refresh_seconds: float = 1.0,
    timeout: float = 60.0,
    seed: int | None = None,
    compress: bool = True,
) -> "Client":
    """Join a run that has `ingest.port` as an outside actor. The token defaults to `DISTREPLAY_TOKEN`.

    It waits up to `timeout` seconds for the run. If that is away, and the spool has a policy that came with the
    same token, it starts with that. Spaces that are given are checked against the run's.
    """
    token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise InputError(f"Give the run's token, or set {TOKEN_VARIABLE}. It is in the file `token` in run.dir.")
    whole("spool_bytes", spool_bytes)
    number("refresh_seconds", refresh_seconds, above=0)
    endpoint = Endpoint(url, token, None if certificate is None else os.path.expanduser(certificate))
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as undo:
        kept = undo.enter_context(contextlib.closing(Spool(Path(spool).expanduser().absolute(), spool_bytes, token)))
        saved = kept.files.saved_run()
        endpoint.headers[CLIENT_HEADER] = kept.files.name
        # Another token means another run, which may still be starting.
        may_start_alone = bool(saved and kept.files.has_token_of(saved) and kept.policy_of(saved))
        found = _patiently(lambda: describe(endpoint), deadline, may_start_alone)
        run = found or saved
        assert run
        _check_spaces(run, observation_space, action_space)
        kept.use_for(run)
        link = Link(endpoint, kept, seed, found, compress)
        if found:
            _patiently(lambda: _first_policy(link), deadline, link.policy.stamped is not None)
        undo.pop_all()
    link.start(refresh_seconds)
    return Client(kept, link)


class Client:
    """Call `reset`, and then `act` and `step` in turn, from one thread. None of them waits for the network."""

    def __init__(self, spool: Spool, link: Link) -> None:
        self._spool = spool
        self._link = link
        self._checks = StepChecks(spool.run)
        self._adder = SpoolAdder(spool)
        self._obs: dict[str, np.ndarray] = {}  # the newest
        self._closed = False

    @property
    def waiting(self) -> int:
        """The steps that were recorded for the run, and that it has not confirmed."""
        return self._spool.waiting

    @property
    def damaged_steps(self) -> int:
        """The steps that this client could not send, because their records in the spool were damaged."""
        return self._spool.damaged_steps

    @property
    def problem(self) -> str | None:
        """Why the run cannot be reached, while it cannot."""
        failure = self._link.failure
        return self._link.other_run or (str(failure) if failure else None)

    @property
    def run_id(self) -> str:
        """The id of the run whose policy acts, and for which steps are recorded."""
        return self._spool.run.id

    @property
    def policy_updates(self) -> int | None:
        """The updates behind the policy that acts. None: it is from the spool, and the run has not answered yet."""
        stamped = self._policy.stamped
        return stamped.updates if stamped and self._link.heard else None

    def reset(self, obs: Any, info: Mapping[Any, Any] | None = None) -> None:
        """Begin an episode. One that is under way is stored as cut off. `info` is needed if it has action masks."""
        self._require_open()
        self._adder.cut(ONLY_ENV)
        if self._link.follow():
            self._checks = StepChecks(self._spool.run)
            self._adder = SpoolAdder(self._spool)
        self._policy.reset()
        self._obs = self._checks.stored_obs(obs, by_name(info), None)
        self._adder.begin(ONLY_ENV, one_row(self._obs))

    def act(self, obs: Any) -> Any:
        """Return an exploring action for the newest observation. It needs no leaf that only critics see."""
        self._require_open()
        mask = self._spool.run.action.action_mask
        info = {mask.key: self._obs[mask.key]} if mask and mask.key in self._obs else {}
        return self._policy.parts.for_env(self._policy.act(self._checks.acting_obs(obs, info)))

    def step(
        self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[Any, Any] | None = None
    ) -> None:
        """Record `action` and what the env returned for it. If this raises, the episode ends before the step."""
        self._require_open()
        if self._spool.last is None:
            raise InputError("No episode is open. Call reset(obs) first, and again after an episode's end or an error.")
        run = self._spool.run
        try:
            named = by_name(info)
            taken = self._policy.parts.join(run.action.nest(self._checks.action(executed(action, named))))
            leaves = self._checks.stored_obs(obs, named, self._obs, terminated)
            steps = as_steps(run, taken, leaves, reward, (terminated, truncated), named)
            if run.action.action_mask:
                steps = with_dead_ends(self._policy.parts, steps)
            self._adder.add(steps._replace(extra={**steps.extra, **self._policy.extra()}))
        except BaseException:
            self._adder.cut(ONLY_ENV)
            raise
        if run.memory_size:
            self._policy.took(self._obs, taken)
        self._obs = leaves

    def take_back(self) -> None:
        """Keep an episode out of training: the one under way, which ends here, or if that has no step yet, the last.

        The run sets all its steps aside, also those that it has already.
        """
        self._require_open()
        if not self._spool.take_back():
            raise InputError("This client has played no episode for the run, so it has none to take back.")

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until the run has all episodes that have ended. Returns False if `timeout` seconds pass first.

        Raises `ValueError` if the run refuses this client, has refused an episode since the last call, or has given
        way to another run.
        """
        self._require_open()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._spool.ready and time.monotonic() < deadline:
            failure = self._link.failure
            if cause := self._link.other_run or (failure if isinstance(failure, Refused) else None):
                raise InputError(f"{cause} The steps are kept in {self._spool.folder}.")
            time.sleep(POLL_SECONDS)
        refusals = self._link.sender.refusals
        if refused := [refusals.pop(0) for _ in range(len(refusals))]:
            more = f" {len(refused) - 1:,} more were refused." if len(refused) > 1 else ""
            raise InputError(refused[0] + more)
        return not self._spool.ready

    def close(self, timeout: float = 10.0) -> None:
        """End any open episode, and send for up to `timeout` seconds. The next client of the spool sends the rest."""
        if self._closed:
            return
        try:
            self._spool.end()
            self._spool.sync()
            if not self.flush(0 if self._link.other_run else timeout):
                log.warning("%d steps stay in %s until a client connects with it.", self.waiting, self._spool.folder)
        finally:
            self._closed = True
            self._link.close()
            self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _policy(self) -> LocalPolicy:
        return self._link.policy

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("This client is closed. Connect again.")


def _first_policy(link: Link) -> None:
    try:
        link.refresh()
    except RunAway as error:
        if not isinstance(error, RunBusy):
            link.forget_run()
        raise
    link.follow()
    if link.policy.stamped is None:
        raise RunAway(link.other_run or "The run has no policy yet.")


def _patiently(request: Callable[[], T], deadline: float, can_do_without: bool) -> T | None:
    while True:
        try:
            return request()
        except RunAway as error:
            late = time.monotonic() >= deadline
            if can_do_without and (late or not isinstance(error, RunBusy)):
                log.warning("%s. Acting on the spool's last policy meanwhile.", str(error).rstrip("."))
                return None
            if late:
                raise ConnectionError(str(error)) from None
            time.sleep(0.25)


def _check_spaces(run: RunDescription, obs: Any, action: Any) -> None:
    if action is not None and not (given := Space.of(action, "action")).matches(run.action):
        raise InputError(f"The action is {given}, but the run's is {run.action}.")
    if obs is not None:
        mask, given = run.action.action_mask, Space.of(obs)
        run.require_critic_only(given.leaves.__contains__)
        theirs = run.obs.without([mask.key] if mask and mask.from_info else [])
        if not given.without(given.leaves.keys() - theirs.leaves.keys()).matches(theirs):
            raise InputError(f"The observation is {given}, but the run's is {theirs}.")
