"""The supervisor alone, on a clock that the test moves."""

import pytest

from distreplay.config.schema import load_config
from distreplay.core.errors import RunError
from distreplay.runtime.driver.actor_state import Actor, ActorState, Transition
from distreplay.runtime.driver.supervisor import Action, Supervisor
from distreplay.runtime.roles import Role


class Run:
    """Carries out each decision at once, and keeps a list of them."""

    def __init__(self, overrides="", learners=1, on_cluster=False, start=True):
        counts = {Role.LEARNER: learners, Role.SHARD: 2, Role.EVALUATOR: 1, Role.WORKER: 2}
        actors = [Actor(role, index) for role, count in counts.items() for index in range(count)]
        self.actors = {actor.name: actor for actor in actors}
        config = load_config("pendulum_sac", ["replay.shards=2", *overrides.split()])
        self.supervisor = Supervisor(config, actors, on_cluster)
        self.supervisor.recoverable = True
        if start:
            self.first = self.settle(0)
            self.supervisor.updated(1)

    def decide(self, now):
        return [(action, actor.name) for action, actor in self.supervisor.decide(now)]

    def settle(self, now):
        done, supervisor = [], self.supervisor
        while decisions := self.decide(now):
            done += decisions
            for action, name in decisions:
                actor = self.actors[name]
                if action is Action.SPAWN:
                    supervisor.placed(actor, "node")
                elif action is Action.CREATE:
                    supervisor.created(actor, now)
                    actor.has_stepped = True
                elif action is Action.RELOAD_SHARD:
                    supervisor.ready([actor], now)
                elif action in (Action.LOAD_SHARDS, Action.JOIN_LEARNERS):
                    supervisor.ready([other for other in self.actors.values() if other.role is actor.role], now)
        return done

    def hung(self, now):
        return [actor.name for actor, _ in self.supervisor.hung(now)]

    def serving(self):
        return {actor.name for actor in self.supervisor.serving}


def named(decisions, action):
    return [name for other, name in decisions if other is action]


def test_learners_and_workers_are_created_once_the_shards_are_loaded():
    run = Run()
    loading = run.first.index((Action.LOAD_SHARDS, "shard 0"))
    assert named(run.first[:loading], Action.CREATE) == ["shard 0", "shard 1", "evaluator 0"]
    assert sorted(named(run.first, Action.START)) == sorted(run.actors) and run.supervisor.started


def test_on_a_cluster_a_gpu_learner_is_placed_first_and_workers_last():
    run, rounds = Run("learner.device=cuda", on_cluster=True, start=False), []
    while spawned := named(run.decide(0), Action.SPAWN):
        rounds.append(spawned)
        for name in spawned:
            run.supervisor.placed(run.actors[name], "node")
    assert rounds == [["learner 0"], ["shard 0", "shard 1", "evaluator 0"], ["worker 0", "worker 1"]]


@pytest.mark.parametrize("name", ["worker 1", "shard 0", "learner 0", "evaluator 0"])
def test_only_the_actor_that_hangs_is_replaced(name):
    run = Run()
    run.supervisor.asked(run.actors[name], 10)
    assert not run.hung(129) and run.hung(131) == [name]
    run.supervisor.lost(run.actors[name], 131, "It hung.")
    assert named(run.settle(131), Action.SPAWN) == [name] and run.serving() == {"shard 0", "shard 1"}
    assert all(actor.state is ActorState.READY for actor in run.actors.values()) and not run.hung(1000)


def test_an_actor_has_longer_while_it_builds_or_compiles():
    run = Run()
    shard = run.actors["shard 0"]
    run.supervisor.lost(shard, 10, "It died.")
    run.settle(10)
    run.supervisor.asked(shard, 10)
    assert not run.hung(159) and run.hung(161)
    run.supervisor.updated(20)
    assert run.hung(131)


def test_time_for_which_the_driver_was_suspended_does_not_count():
    run = Run()
    run.supervisor.asked(run.actors["worker 0"], 10)
    run.supervisor.suspended(3600)
    assert not run.hung(3700) and run.hung(3731)


def test_a_silent_shard_is_left_out_while_another_answers():
    run = Run()
    first, second = run.actors["shard 0"], run.actors["shard 1"]
    run.supervisor.asked(first, 10)
    run.hung(16)
    assert run.decide(16) == [(Action.ANNOUNCE, "shard 0")] and run.serving() == {"shard 1"}
    run.supervisor.asked(second, 16)
    run.hung(22), run.decide(22)
    assert run.serving() == {"shard 0", "shard 1"} and not run.supervisor.has_replay
    for shard in (first, second):
        run.supervisor.answered(shard, 23)
    assert not run.decide(23) and run.supervisor.has_replay


def test_a_shard_that_is_always_slow_is_given_longer():
    run = Run()
    shard = run.actors["shard 0"]
    run.supervisor.asked(shard, 10), run.supervisor.answered(shard, 20), run.supervisor.asked(shard, 20)
    run.hung(45)
    assert shard.state is ActorState.READY
    run.hung(61)
    assert shard.state is ActorState.SILENT


def test_learners_are_replaced_together():
    run = Run(learners=2)
    run.supervisor.lost(run.actors["learner 1"], 5, "It died.")
    decisions = run.settle(5)
    assert named(decisions, Action.SPAWN) == named(decisions, Action.START) == ["learner 0", "learner 1"]


def test_only_deaths_in_quick_succession_that_no_node_explains_end_the_run():
    run = Run("run.max_restarts=1")
    worker = run.actors["worker 0"]
    for now, why in ((1, {}), (1000, {}), (1001, {"excused": True}), (1002, {"lost_nodes": {"node"}})):
        run.supervisor.lost(worker, now, "It died.", **why)
        run.settle(now)
    with pytest.raises(RunError, match=r"Worker 0 died 2 times in a row.*Out of memory"):
        run.supervisor.lost(worker, 1003, "Out of memory.")
    assert run.settle(1003) == [(Action.DROP, "worker 0")] and worker.state is ActorState.FAILED


def test_before_the_first_checkpoint_a_shard_takes_all_that_know_it_along():
    run = Run()
    run.supervisor.recoverable = False
    run.supervisor.lost(run.actors["shard 1"], 5, "Its node died.", excused=True)
    decisions = run.settle(5)
    assert set(run.actors) - set(named(decisions, Action.SPAWN)) == {"evaluator 0"}
    assert named(decisions, Action.LOAD_SHARDS)
    with pytest.raises(RunError, match="died while the run was starting"):
        run.supervisor.lost(run.actors["shard 1"], 6, "It died.")


@pytest.mark.parametrize(
    ("name", "learners", "stays"),
    [("learner 0", 1, True), ("learner 0", 2, False), ("shard 0", 1, True), ("worker 0", 1, False)],
)
def test_after_an_error_what_can_be_saved_stays(name, learners, stays):
    run = Run(learners=learners)
    run.supervisor.failed(run.actors[name])
    assert run.actors[name].running is stays and not named(run.settle(5), Action.SPAWN)


def test_a_transition_from_the_wrong_state_is_caught():
    with pytest.raises(AssertionError, match="worker 0 cannot START while it is QUEUED"):
        Actor(Role.WORKER).move(Transition.START)


def beside():
    """Two learners, each with a shard. The first has a worker too, and the other worker has its own process."""
    run = Run("learner.count=2 replay.on_learner=true", learners=2, start=False)
    for guest, owner in (("shard 0", "learner 0"), ("shard 1", "learner 1"), ("worker 0", "learner 0")):
        run.actors[guest].move_in(run.actors[owner])
    run.first = run.settle(0)
    run.supervisor.updated(1)
    return run


@pytest.mark.parametrize("name", ["learner 1", "shard 0", "worker 0"])
def test_all_in_the_learners_processes_fall_together_and_are_built_in_order(name):
    run = beside()
    run.supervisor.lost(run.actors[name], 2, "It died.")
    done = run.settle(2)
    spawned = [name for action, name in done if action is Action.SPAWN]
    assert spawned == ["learner 0", "shard 0", "worker 0", "learner 1", "shard 1"]
    order = [(Action.START, "shard 0"), (Action.CREATE, "learner 0"), (Action.START, "learner 0")]
    places = [done.index(step) for step in (*order, (Action.CREATE, "worker 0"))]
    assert places == sorted(places) and all(actor.running for actor in run.actors.values())
    assert len(run.actors[name].owner.deaths) == 1


def test_an_error_of_the_envs_beside_a_learner_leaves_it_and_its_shard_to_be_saved():
    run = beside()
    run.supervisor.failed(run.actors["worker 0"])
    assert [name for name, actor in run.actors.items() if not actor.running] == ["worker 0"]
    run.supervisor.lost(run.actors["shard 0"], 2, "It died.")
    run.settle(2)
    assert [name for name, actor in run.actors.items() if not actor.running] == ["worker 0"]


def test_a_call_that_waits_behind_others_in_its_process_has_not_hung():
    run = beside()
    shard, worker = run.actors["shard 0"], run.actors["worker 0"]
    run.supervisor.asked(worker, 0)
    run.supervisor.asked(shard, 0)
    run.supervisor.answered(worker, 100)
    assert not run.supervisor.hung(200)
    assert run.supervisor.hung(221) == [(shard, 120)]


def building(run, name, now):
    """Replace an actor, and leave it busy building its envs."""
    supervisor, actor = run.supervisor, run.actors[name]
    supervisor.lost(actor, now, "It died.", excused=True)
    run.settle(now)
    supervisor.updated(now + 1)
    actor.state, actor.has_stepped = ActorState.CREATING, False
    supervisor.asked(actor, now)
    return actor


def built(run, actor, now):
    """End the build, and ask for the first step."""
    run.supervisor.answered(actor, now)
    run.supervisor.created(actor, now)
    run.supervisor.asked(actor, now)


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("worker 0", "workers.envs=128", 1880),
        ("worker 0", "workers.hang_seconds=5", 610),
        ("worker 0", "workers.hang_seconds=5000", 5010),
        ("evaluator 0", "eval.envs=64 eval.episodes=32", 920),
        ("evaluator 0", "workers.start_seconds=7", 7),
    ],
)
def test_building_envs_and_their_first_step_have_a_limit_of_their_own(name, options, limit):
    run = Run(f"workers.envs=1 {options}")
    actor = building(run, name, 0)
    assert not run.hung(limit - 1) and run.hung(limit + 1) == [name]
    built(run, actor, limit)
    assert not run.hung(2 * limit - 1) and run.hung(2 * limit + 1) == [name]


@pytest.mark.parametrize(("name", "limit"), [("worker 0", 120), ("evaluator 0", 120 + 4 * 500)])
def test_after_the_first_step_only_an_evaluator_has_time_to_build_again(name, limit):
    run = Run()
    actor = building(run, name, 0)
    built(run, actor, 400)
    run.supervisor.answered(actor, 500)
    actor.has_stepped = True
    run.supervisor.asked(actor, 500)
    assert not run.hung(499 + limit) and run.hung(501 + limit) == [name]


def test_learners_and_their_shards_wait_for_the_envs_beside_any_of_them():
    run = beside()
    worker = building(run, "worker 0", 0)
    for name in ("learner 0", "learner 1", "shard 0"):
        run.supervisor.asked(run.actors[name], 0)
    assert not run.hung(600) and not run.supervisor.can_do_without(run.actors["shard 0"])
    run.supervisor.answered(worker, 600)
    run.supervisor.created(worker, 600)
    assert not run.hung(719) and run.hung(721) == ["learner 0", "learner 1", "shard 0"]


@pytest.mark.parametrize("start_ends", [False, True])
def test_envs_that_always_fail_in_or_after_a_long_start_end_the_run(start_ends):
    run = Run("run.max_restarts=2 workers.start_seconds=1000")
    with pytest.raises(RunError, match="Worker 0 died 3 times in a row"):
        for now in (0, 1001, 2002):
            deaths = run.actors["worker 0"].deaths
            worker = building(run, "worker 0", now)
            worker.deaths = deaths
            if start_ends:
                built(run, worker, now + 999)
                worker.has_stepped = True
            run.supervisor.lost(worker, now + 1001, "It hung.")
            run.settle(now + 1001)
