"""Carries out the supervisor's decisions: it gives each actor a process, and builds what the actor hosts."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from distreplay.core.errors import ActorLost
from distreplay.core.rpc import ActorHandle, Reply
from distreplay.replay.storage.shard import Shard
from distreplay.runtime import roles
from distreplay.runtime.driver.actor_pool import ActorPool, ManagedActor
from distreplay.runtime.driver.actor_state import ActorState
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.restore import Loaded
from distreplay.runtime.driver.supervisor import Action
from distreplay.runtime.host import Place
from distreplay.runtime.needs import Needs
from distreplay.runtime.roles import LearnerRole, Role, WorkerRole

log = logging.getLogger(__name__)


class Provisioner:
    def __init__(
        self,
        needs: Needs,
        pool: ActorPool,
        checkpointer: Checkpointer,
        counters: Counters,
        create_ingest: Callable[[], Reply[None]] | None,
    ) -> None:
        self._needs = needs
        self._pool = pool
        self._supervisor = pool.supervisor
        self._checkpointer = checkpointer
        self._counters = counters
        self._create_ingest = create_ingest
        self._restorer = checkpointer.restorer

    def carry_out(self, action: Action, actor: ManagedActor) -> None:
        pool, disk = self._pool, self._checkpointer.disk
        match action:
            case Action.DROP:
                actor.calls.clear()
            case Action.SPAWN:
                if hasattr(actor, "handle"):
                    actor.handle.close()
                actor.place = {}
                if actor.is_guest:
                    actor.handle = actor.owner.handle.guest(actor.role, actor.index)
                else:
                    actor.handle = pool.backend.spawn(actor.role, actor.replaced)
                actor.expect(partial(self._placed, actor), partial(actor.handle.locate, roles.CLASSES[actor.role]))
            case Action.CREATE:
                actor.expect(lambda _: self._supervisor.created(actor, time.monotonic()), partial(self._create, actor))
            case Action.LOAD_SHARDS:
                handles = [shard.handle for shard in pool.shards]
                disk.run(partial(self._restorer.load_all, handles), self._when_loaded(pool.shards, self._all_loaded))
            case Action.RELOAD_SHARD:
                handle = self._checkpointer.watched(actor)
                then = self._when_loaded([actor], partial(self._reloaded, actor))
                disk.run(partial(self._restorer.reload, actor.index, handle), then)
            case Action.JOIN_LEARNERS:
                actor.send(self._join, LearnerRole.start_rendezvous, actor.place["ip"])
            case Action.ANNOUNCE:
                self._announce(actor)

    def _placed(self, actor: ManagedActor, place: Place) -> None:
        actor.place = place
        self._supervisor.placed(actor, place.get("node", ""))

    def _create(self, actor: ManagedActor) -> Reply[None]:
        pool, setup, config, index = self._pool, self._needs.setup, self._needs.setup.config, actor.index
        shards = [self._handle_for(actor, shard) for shard in pool.shards]
        match actor.role:
            case Role.SHARD:
                plan = self._restorer.shard_plan(index, actor.replaced)
                if actor.is_guest:
                    return pool.shards[index].handle.create(
                        roles.make_shard, plan, setup.replay, pool.backend.learner_device
                    )
                return pool.shards[index].handle.create(Shard, plan)
            case Role.LABELLER:
                assert setup.reward
                return actor.handle.create(roles.PoolLabeller, setup.reward)
            case Role.EVALUATOR:
                scoring = replace(config.eval, video=setup.records_video)
                return pool.evaluators[index].handle.create(
                    roles.Evaluator,
                    setup.eval_env,
                    replace(setup.agent, prior=None),
                    scoring,
                    setup.seed("evaluator"),
                    device=config.workers.device if self._needs.acts_on_gpu else "cpu",
                )
            case Role.INGEST:
                assert self._create_ingest
                return self._create_ingest()
            case Role.WORKER:
                life = self._counters.lives
                self._counters.lives += 1
                return pool.workers[index].handle.create(
                    roles.make_worker,
                    env=setup.env,
                    agent=setup.agent,
                    settings=config.workers,
                    replay=setup.replay,
                    piece_steps=setup.piece_steps,
                    shards=shards,
                    seed=setup.seed("worker", life),
                    index=index,
                    life=life,
                    env_steps=self._counters.env_steps,
                    eval_max_steps=config.eval.max_steps,
                    reward=setup.reward,
                    labellers=[labeller.handle for labeller in pool.labellers],
                    track=config.run.track,
                    learner=actor.owner.handle.nearby() if actor.is_guest else None,
                    own_shard=index if self._has_own_shard(actor) else None,
                    on_ray=pool.backend.remote,
                )
            case Role.LEARNER:
                learning = replace(
                    config.learner, device=pool.backend.learner_device, threads=self._needs.learner_threads
                )
                is_first = self._checkpointer.learner is None
                return pool.learners[index].handle.create(
                    roles.make_learner,
                    agent=setup.agent,
                    settings=learning,
                    replay=setup.replay,
                    shards=shards,
                    seed=setup.seed("learner"),
                    max_staleness=config.replay.max_staleness,
                    state=self._checkpointer.learner,
                    rank=index,
                    most_threads=self._needs.most_learner_threads,
                    first_weights=setup.first_weights.arrays if setup.first_weights and is_first else None,
                    frozen_weights=pool.frozen.arrays if config.agent.foreign_networks() else None,
                    own_shard=index if self._has_own_shard(actor) else None,
                    on_ray=pool.backend.remote,
                )

    def _has_own_shard(self, actor: ManagedActor) -> bool:
        return any(other.role is Role.SHARD for other in actor.household)

    def _calls_from_afar(self, caller: ManagedActor, shard: ManagedActor[Shard]) -> bool:
        """One with a shard in its process calls no other, but for a learner that needs the demonstrations."""
        return not self._has_own_shard(caller) or (caller.role is Role.LEARNER and not shard.is_guest)

    def _handle_for(self, caller: ManagedActor, shard: ManagedActor[Shard]) -> ActorHandle[Shard] | None:
        if shard in caller.household:
            return shard.handle.nearby()
        return shard.handle if shard in self._supervisor.serving and self._calls_from_afar(caller, shard) else None

    def _when_loaded(
        self, shards: list[ManagedActor[Shard]], count: Callable[[Loaded], None]
    ) -> Callable[[Future[Loaded]], None]:
        first, handle = shards[0], shards[0].handle

        def loaded(job: Future[Loaded]) -> None:
            if first.handle is not handle or first.state is not ActorState.LOADING or self._checkpointer.abandons_loads:
                return
            try:
                count(job.result())
            except ActorLost as error:
                self._pool.replace(first, error)
                return
            self._supervisor.ready(shards, time.monotonic())

        return loaded

    def _all_loaded(self, loaded: Loaded) -> None:
        self._counters.preloaded = loaded.preloaded
        self._counters.balance(loaded.added)

    def _reloaded(self, shard: ManagedActor[Shard], loaded: Loaded) -> None:
        stats, self._pool.stats[shard.index] = self._pool.stats[shard.index], None
        # With a journal, the workers still have the steps that the log lacks.
        unsaved = stats["added"] - loaded.added if stats and not self._restorer.journals else 0
        self._counters.lost_steps += max(unsaved, loaded.damaged)

    def _join(self, rendezvous: tuple[str, int]) -> None:
        learners = self._pool.learners
        waiting = set(learners)

        def joined(learner: ManagedActor, _: None) -> None:
            waiting.remove(learner)
            if not waiting:
                self._supervisor.ready(learners, time.monotonic())

        for learner in learners:
            learner.send(partial(joined, learner), LearnerRole.join, rendezvous, learner.place["ip"])

    def _announce(self, actor: ManagedActor) -> None:
        handle = actor.handle if actor in self._supervisor.serving else None
        workers = [worker for worker in self._pool.workers if worker.callable]
        if actor.role is Role.SHARD:
            if actor.state is ActorState.SILENT and not handle:
                log.warning("%s does not answer. Training goes on from the other shards.", actor.name.capitalize())
            for learner in self._pool.learners:
                if learner.callable and self._calls_from_afar(learner, actor):
                    learner.send(None, LearnerRole.set_shard, actor.index, handle)
            for worker in workers:
                if self._calls_from_afar(worker, actor):
                    worker.send(None, WorkerRole.set_shard, actor.index, handle)
        elif handle:
            for worker in workers:
                worker.send(None, WorkerRole.set_labeller, actor.index, handle)
