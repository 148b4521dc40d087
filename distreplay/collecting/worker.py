"""The rollout worker: it runs the env loop for the steps that the driver leases to it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController

from distreplay.acting.torch_actor import TorchActor
from distreplay.collecting.beside import LiveWeights, UnwrittenSteps
from distreplay.collecting.course import Course
from distreplay.collecting.env_loop import EnvLoop
from distreplay.collecting.messages import Lease, RolloutResult
from distreplay.collecting.random_actions import RandomActions
from distreplay.collecting.streams import Streams
from distreplay.collecting.turns import Turns
from distreplay.core.errors import explained
from distreplay.core.rpc import ActorHandle
from distreplay.core.snapshot import Snapshot
from distreplay.core.variables import safe_to_show
from distreplay.recording.shard_adder import ShardAdder
from distreplay.replay.storage.shard import Shard

WEIGHTS_SECONDS = 4.0  # that a lease waits for new weights, before it uses the old ones
PAUSE_SECONDS = 0.1  # before it reports that it can do nothing


class RolloutWorker:
    """`loop` has been reset, and has `actor` and `adder`. `threads` are NumPy's, for its matrix products.

    In a learner's process it has `live_weights` in the place of snapshots, and with a shard there it counts the steps
    that are `unwritten` in the place of acknowledgements.
    """

    def __init__(
        self,
        *,
        index: int,
        loop: EnvLoop,
        actor: TorchActor,
        adder: ShardAdder,
        random_actions: RandomActions,
        streams: Streams,
        threads: int,
        course: Course | None = None,
        turns: Turns | None = None,
        live_weights: LiveWeights | None = None,
        unwritten: UnwrittenSteps | None = None,
    ) -> None:
        self._index = index
        self._loop = loop
        self._actor = actor
        self._adder = adder
        self._random_actions = random_actions
        self._streams = streams
        self._threads = threads
        self._course = course
        self._turns = turns
        self._live_weights = live_weights
        self._unwritten = unwritten
        self._blas = ThreadpoolController().select(user_api="blas").lib_controllers
        self._snapshot: Snapshot | None = None  # newer weights that it has not read yet
        self._has_weights = False
        self._next_env = 0
        self._failed = False

    def collect(self, lease: Lease, snapshot: Snapshot | None = None) -> RolloutResult:
        """Take the lease's steps with the newest weights, and push the episodes and pieces that are complete.

        After an error it takes no more steps, but `finish` still pushes those before.
        """
        start = time.monotonic()
        result = RolloutResult()
        self._snapshot = snapshot or self._snapshot
        try:
            with self._working():
                if not self._failed and self._load_weights() and self._has_room():
                    self._take_steps(lease, start + lease.seconds, result)
                self._adder.push()
        except Exception as error:
            failure = explained(error, f"Worker {self._index}")
            result.error = safe_to_show(failure) or failure
            self._failed = True
            self._adder.drop_checks()
        self._report_pushes(result)
        self._report_steps(result)
        result.seconds = time.monotonic() - start
        return result

    def finish(self) -> RolloutResult:
        """Push the episodes under way as truncated. Call it again while any push is `unsettled`."""
        result = RolloutResult()
        self._loop.cut()
        with self._working():
            self._adder.push(wait_for_labels=True, audit=False)
        self._report_pushes(result, everything=True)
        if result.unsettled:
            time.sleep(PAUSE_SECONDS)
        return result

    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None:
        self._adder.router.set_shard(shard, handle)

    def set_labeller(self, index: int, handle: ActorHandle) -> None:
        assert self._adder.labels is not None
        self._adder.labels.handles[index] = handle

    def close(self) -> None:
        self._loop.envs.close()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """The controller's own `limit` would take longer than a few steps of an env."""
        before = [library.num_threads for library in self._blas]
        for library in self._blas:
            library.set_num_threads(self._threads)
        try:
            with self._streams:
                yield
        finally:
            for library, threads in zip(self._blas, before, strict=True):
                library.set_num_threads(threads)

    def _load_weights(self) -> bool:
        """Take over the newest snapshot, if it arrives in time. Returns whether there are weights to act with."""
        critics = self._adder.priorities is not None
        if self._live_weights:
            self._live_weights.follow(critics)
            return True
        if self._snapshot and (weights := self._snapshot.fetch(critics, WEIGHTS_SECONDS)):
            self._actor.load(weights, critics)
            self._snapshot = None
            self._has_weights = True
        if not self._has_weights:
            time.sleep(PAUSE_SECONDS)
        return self._has_weights

    def _has_room(self) -> bool:
        return self._adder.has_room() and (self._unwritten is None or self._unwritten.has_room())

    def _take_steps(self, lease: Lease, deadline: float, result: RolloutResult) -> None:
        course = self._course
        turns = self._turns
        if turns and lease.yields and turns.at_break:
            return
        if course:
            course.set(lease.first_step)
        if turns:
            turns.take()
        while result.steps < lease.steps and (not result.steps or time.monotonic() < deadline):
            if course:
                course.follow(lease.first_step + result.steps)
            left = lease.steps - result.steps
            self._random_actions.env_steps = lease.first_step + result.steps
            steps = self._loop.step(self._next_rows(left), most=left, exploration=self._random_actions)
            result.steps += len(steps.envs)
            if turns:
                turns.count_step()
                if lease.yields and turns.at_break:
                    return

    def _next_rows(self, most: int) -> np.ndarray:
        """Choose the envs to step: all, or if that is over `most` and some can be left out, those whose turn it is."""
        envs = self._loop.envs
        if most >= len(envs.all) or envs.env.steps_together:
            return envs.all
        rows = (self._next_env + envs.all[:most]) % len(envs.all)
        self._next_env = (self._next_env + most) % len(envs.all)
        return rows

    def _report_pushes(self, result: RolloutResult, everything: bool = False) -> None:
        adder = self._adder
        result.unsettled = adder.settle(everything)
        result.held = adder.held_steps()
        result.refusal = adder.router.refusal
        pushed = adder.take_pushed()
        result.pushed = pushed.steps
        result.rewards = pushed.rewards
        result.labelling = pushed.labelling_seconds
        if self._unwritten:
            self._unwritten.add(pushed.steps)
            result.held += self._unwritten.steps
            result.unsettled += self._unwritten.pushes

    def _report_steps(self, result: RolloutResult) -> None:
        loop = self._loop
        result.outcomes = loop.take_finished()[1]
        result.team_size = loop.envs.env.team_size
        result.tracked = loop.tracked.take()
        result.at_break = self._turns is not None and self._turns.at_break
        result.policy_updates = self._actor.updates
        if loop.set_aside:
            result.set_aside = loop.set_aside
            result.absurd = loop.guard.last
            loop.set_aside = 0
