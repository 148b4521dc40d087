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

from distreplay.actions import with_info_mask
from distreplay.checks import number, whole
from distreplay.client.acting import LocalPolicy
from distreplay.client.http import Endpoint, Refused, RunAway
from distreplay.client.link import Link, describe
from distreplay.client.protocol import TOKEN_VARIABLE, RunDescription
from distreplay.client.records import by_name, checked, executed
from distreplay.client.spool import Spool
from distreplay.errors import InputError
from distreplay.spaces import Space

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
) -> "Client":
    """Join a run that has `ingest.port` as an outside actor. The token defaults to `DISTREPLAY_TOKEN`.

    It waits up to `timeout` seconds for the run. If that is away, and the spool has its last policy, it starts with
    that. Spaces that are given are checked against the run's.
    """
    token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise InputError(f"Give the run's token, or set {TOKEN_VARIABLE}. It is in the file `token` in run.dir.")
    whole("spool_bytes", spool_bytes)
    number("refresh_seconds", refresh_seconds, above=0)
    endpoint = Endpoint(url, token, None if certificate is None else os.path.expanduser(certificate))
    with contextlib.ExitStack() as undo:
        kept = undo.enter_context(contextlib.closing(Spool(Path(spool).expanduser().absolute(), spool_bytes)))
        saved, deadline = kept.saved_run() if kept.policy.exists() else None, time.monotonic() + timeout
        run = _patiently(lambda: describe(endpoint), deadline, bool(saved)) or saved
        assert run
        _check_spaces(run, observation_space, action_space)
        kept.use_for(run)
        policy = LocalPolicy(run, seed)
        link = Link(endpoint, kept, policy)
        if run is not saved:
            _patiently(link.refresh, deadline, kept.policy.exists())
        if link.policy_updates is None:
            policy.load(kept.policy.read_bytes())
        undo.pop_all()
    link.start(refresh_seconds)
    return Client(kept, policy, link)


class Client:
    """Call `reset`, and then `act` and `step` in turn, from one thread. None of them waits for the network."""

    def __init__(self, spool: Spool, policy: LocalPolicy, link: Link) -> None:
        self._spool, self._policy, self._link, self._run = spool, policy, link, spool.run
        self._obs: dict[str, np.ndarray] = {}  # the newest
        self._closed = False

    @property
    def waiting(self) -> int:
        """The steps that were recorded, and that the run has not confirmed."""
        return self._spool.waiting

    @property
    def problem(self) -> str | None:
        """Why the run cannot be reached, while it cannot."""
        return str(self._link.problem) if self._link.problem else None

    @property
    def policy_updates(self) -> int | None:
        """The updates behind the policy that acts. None: it is the one that an earlier client left in the spool."""
        return self._link.policy_updates

    def reset(self, obs: Any, info: Mapping[str, Any] | None = None) -> None:
        """Begin an episode. One that is under way is stored as cut off. `info` is needed if it has action masks."""
        self._require_open()
        self._spool.end()
        self._policy.reset()
        self._obs = self._leaves(obs, by_name(info))
        self._spool.begin(self._spool.records.first(self._obs))

    def act(self, obs: Any) -> Any:
        """Return an exploring action for the newest observation."""
        self._require_open()
        mask = self._run.action.mask
        info = {mask.key: self._obs[mask.key]} if mask and mask.key in self._obs else {}
        return self._policy.parts.for_env(self._policy.act(self._leaves(obs, info)))

    def step(
        self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any] | None = None
    ) -> None:
        """Record `action` and what the env returned for it. If this raises, the episode ends before the step."""
        self._require_open()
        if (last := self._spool.last) is None:
            raise InputError("No episode is open. Call reset(obs) first, and again after an episode's end or an error.")
        space = self._run.action
        try:
            info = by_name(info)
            taken, leaves = checked(space, executed(action, info)), self._leaves(obs, info, terminated)
            record = self._spool.records.after(last, taken, leaves, reward, (terminated, truncated), info)
            if self._run.memory_size:
                record["memory"] = self._policy.memory[0]
            self._spool.add(record, self._policy.sole_player)
        except BaseException:
            self._spool.end()
            raise
        before, self._obs = self._obs, leaves
        if self._run.memory_size:
            self._policy.took(before, self._policy.parts.join(space.nest(taken)))

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until the run has all episodes that have ended. Returns False if `timeout` seconds pass first.

        Raises `ValueError` if the run refuses this client, or has refused an episode since the last call.
        """
        self._require_open()
        link, deadline = self._link, math.inf if timeout is None else time.monotonic() + timeout
        while self._spool.ready and time.monotonic() < deadline:
            if isinstance(problem := link.problem, Refused):
                raise InputError(f"{problem} The steps are kept in {self._spool.folder}.")
            time.sleep(POLL_SECONDS)
        if refusals := [link.refusals.pop(0) for _ in range(len(link.refusals))]:
            raise InputError(refusals[0] + f" {len(refusals) - 1:,} more were refused." * (len(refusals) > 1))
        return not self._spool.ready

    def close(self, timeout: float = 10.0) -> None:
        """End any open episode, and send for up to `timeout` seconds. The next client of the spool sends the rest."""
        if self._closed:
            return
        try:
            self._spool.end()
            self._spool.sync()
            if not self.flush(timeout):
                log.warning("%d steps stay in %s until a client connects with it.", self.waiting, self._spool.folder)
        finally:
            self._closed = True
            self._link.close()
            self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("This client is closed. Connect again.")

    def _leaves(self, obs: Any, info: Mapping[str, Any], terminated: Any = False) -> dict[str, np.ndarray]:
        """Check an observation, with any mask from its info."""
        space, mask = self._run.obs, self._run.action.mask
        if mask and mask.from_info:
            if (flags := info.get(mask.key)) is None and not terminated:
                raise InputError(f"The run needs info[{mask.key!r}], from reset and each step that does not terminate.")
            obs = with_info_mask(space, obs, mask.key, np.ones(self._policy.parts.choices) if flags is None else flags)
        return {path: x.copy() for path, x in checked(space, obs).items()}


def _patiently(request: Callable[[], T], deadline: float, can_do_without: bool) -> T | None:
    while True:
        try:
            return request()
        except RunAway as error:
            if can_do_without:
                log.warning("%s. Acting on the last policy meanwhile.", str(error).rstrip("."))
                return None
            if time.monotonic() >= deadline:
                raise ConnectionError(str(error)) from None
            time.sleep(0.25)


def _check_spaces(run: RunDescription, obs: Any, action: Any) -> None:
    if action is not None and not (given := Space.of(action, "action")).matches(run.action):
        raise InputError(f"The action is {given}, but the run's is {run.action}.")
    if obs is not None:
        mask, given = run.action.mask, Space.of(obs)
        theirs = run.obs.without([mask.key] if mask and mask.from_info else [])
        if not given.without(given.leaves.keys() - theirs.leaves.keys()).matches(theirs):
            raise InputError(f"The observation is {given}, but the run's is {theirs}.")
