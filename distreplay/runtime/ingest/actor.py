"""The ingest actor. It serves outside actors, stores their steps in the shards, and reports counts to the driver."""

import logging
import logging.handlers
import os
import queue
from collections.abc import Callable, Mapping

from distreplay.checks.goals import ArrivalAudit
from distreplay.checks.preflight import Setup
from distreplay.core.rpc import ActorHandle
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ingest.delivery import Delivery
from distreplay.runtime.ingest.exchange import Orders, Report
from distreplay.runtime.ingest.intake import Intake
from distreplay.runtime.ingest.opening import make_server
from distreplay.runtime.ingest.random_actions import RandomActions
from distreplay.runtime.ingest.site import Site


class _Folder(os.PathLike[str]):
    """The run's folder, which may be moved while the run goes on."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __fspath__(self) -> str:
        return self.path


class Ingest:
    """It listens from when it is made, and takes steps once the driver says so.

    `warming_up` is the actor to which an earlier ingest actor gave the random steps. In the driver's process, where
    the driver's loop stands still while a message is stored, `hurry_journal` shortens that wait.
    """

    def __init__(
        self,
        setup: Setup,
        *,
        site: Site,
        warming_up: str | None = None,
        hurry_journal: Callable[[], None] = lambda: None,
    ) -> None:
        config = setup.config
        remote = config.runtime.mode != "serial"
        self._logged: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        if remote:
            logger = logging.getLogger(__package__)
            logger.addHandler(logging.handlers.QueueHandler(self._logged))
            logger.propagate = False
        # With workers, the goal functions are checked on their steps.
        audit = ArrivalAudit(setup.replay, config.env.id) if config.outside_only else None
        self._scored_by_actors = config.outside_only
        self._delivery = Delivery(setup.replay, site.life, hurry_journal)
        self._intake = Intake(self._delivery, audit, remote)
        self._random_actions = RandomActions(config, warming_up)
        self._folder = _Folder(site.folder)
        self._refused = 0  # requests, as of the last report
        self._server = make_server(setup, site, self._folder)
        self._server.policy.random_actions = self._random_actions
        self._server.serve(self._intake)

    def url(self) -> str:
        return self._server.url

    def set_shard(self, shard: int, handle: ActorHandle[Shard]) -> None:
        self._delivery.set_shard(shard, handle)

    def lose_shard(self, shard: int, ends: Mapping[str, int]) -> None:
        self._delivery.lose_shard(shard, ends)

    def exchange(self, orders: Orders) -> Report:
        policy = self._server.policy
        self._folder.path = orders.folder
        self._random_actions.env_steps = orders.env_steps
        policy.snapshot = orders.snapshot or policy.snapshot
        policy.hold = orders.hold
        self._intake.set_taking(orders.taking)
        tallies = self._intake.take(orders.wait)
        served = policy.take_served()  # after the tallies, so that it has the policies that played them
        refused = self._server.refused - self._refused
        self._refused += refused
        return Report(
            tallies=tallies,
            idle=self._intake.idle,
            awaited_shards=self._delivery.awaited_shards(),
            served=[(name, weights.without_frozen()) for name, weights in served] if self._scored_by_actors else [],
            actors=policy.actors,
            asked_without_name=policy.asked_without_name,
            warming_up=self._random_actions.warming_up,
            refused=refused,
            logged=[self._logged.get() for _ in range(self._logged.qsize())],
            error=self._intake.error,
        )

    def close(self) -> None:
        self._intake.close()
        self._server.close()
