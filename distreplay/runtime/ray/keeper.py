"""Building an exclusive env on Ray before the run's other actors, in the process that will step it."""

import contextlib
import math
import time
from typing import Any

from distreplay.checks.exclusive import Findings, Inspection
from distreplay.config.schema import Config
from distreplay.core.errors import ActorLost, RunError
from distreplay.core.rpc import Reply, T
from distreplay.envs.build import EnvFactory
from distreplay.runtime.host import HostHandle
from distreplay.runtime.roles import Role

POLL_SECONDS = 0.2  # so that a signal is heard
CLOSE_SECONDS = 5.0


def keeping_role(config: Config) -> Role:
    """The role of the actor whose process has the env."""
    if not config.workers.count:
        return Role.EVALUATOR
    return Role.LEARNER if config.workers.on_learner else Role.WORKER


class RayKeeper:
    """The run takes its process over with `hand_over`, as that of the first actor of `role`."""

    def __init__(self, role: Role, handle: HostHandle[Any]) -> None:
        self.role = role
        self._handle: HostHandle[Any] | None = handle
        self._has_env = False

    def inspect(self, config: Config, factory: EnvFactory, find_masks: bool) -> Findings:
        handle = self._handle
        assert handle
        limit = config.workers.start_limit(config.workers.envs)
        print(f"Starting {config.env.id}, which is exclusive.", flush=True)
        try:
            _result(handle.locate(), math.inf)
            _result(handle.create(Inspection, config, factory, find_masks, True), limit)
            self._has_env = True
            return _result(handle.call(Inspection.findings), limit)
        except ActorLost as error:
            raise RunError(f"The process of {config.env.id} died as it started: {error}") from None
        except TimeoutError:
            raise RunError(
                f"{config.env.id} did not start within {limit:.0f} s. If it is only slow, raise workers.start_seconds."
            ) from None

    def hand_over(self) -> HostHandle[Any] | None:
        """Return the process, the first time."""
        handle, self._handle = self._handle, None
        return handle

    def close(self) -> None:
        if handle := self.hand_over():
            if self._has_env:
                with contextlib.suppress(RunError, TimeoutError):
                    _result(handle.call(Inspection.close), CLOSE_SECONDS)
            handle.close()


def _result(reply: Reply[T], seconds: float) -> T:
    deadline = time.monotonic() + seconds
    while not reply.wait(POLL_SECONDS):
        if time.monotonic() > deadline:
            raise TimeoutError
    return reply.result()
