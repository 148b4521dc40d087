"""Runs in a Ray session that the user started."""

import json
import os
import signal

import gymnasium
import numpy as np
import pytest
import ray

from distreplay import Episode, ShardedReplay, load_policy, train
from distreplay.runtime.driver import eval_queue
from tests.support.cli import run_cli
from tests.support.runs import ODD, events, on_ray, pids, scores, settings

pytestmark = pytest.mark.usefixtures("ray_session")
SLOW = f"{ODD} env.kwargs.pause=0.001 env.kwargs.length=50 eval.episodes=10 workers.count=2"


def test_several_evaluators_score_every_snapshot_in_order_and_the_best_is_the_one_that_scored(tmp_path):
    done = on_ray(tmp_path, f"{SLOW} eval.workers=3 run.env_steps=1200 learner.publish_every=5 agent.lr=0.01")
    rows = scores(tmp_path)
    assert [int(row["env_steps"]) for row in rows] == list(range(100, 1201, 100))
    updates = [int(row["updates"]) for row in rows]
    assert updates == sorted(updates) and updates[-1] == done["updates"] == 287
    assert all(int(row["updates"]) <= (int(row["env_steps"]) - 50) * 0.25 for row in rows)
    best = max(reversed(rows), key=lambda row: float(row["eval_return"]))
    policy = load_policy(tmp_path)
    assert (policy.env_steps, policy.weights.updates) == (int(best["env_steps"]), int(best["updates"]))
    assert json.loads(run_cli("eval", tmp_path, "--repeat").stdout)["eval_return"] == pytest.approx(
        float(best["eval_return"])
    )


def test_snapshots_give_way_when_the_evaluator_falls_behind(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(eval_queue, "MAX_WAITING", 2)
    on_ray(tmp_path, f"{SLOW} eval.every_steps=10 run.env_steps=1000")
    steps = [int(row["env_steps"]) for row in scores(tmp_path)]
    assert steps == sorted(steps) and steps[-1] == 1000 and "Raise eval.workers" in caplog.text
    assert 0 < events(tmp_path).Scalars("run/skipped_evaluations")[-1].value == 100 - len(steps)


def test_it_runs_twice_beside_the_users_actors(tmp_path):
    """The second run has two learners, and loses one."""

    def kill_a_learner(event):
        if event["event"] == "eval" and event["env_steps"] == 100:
            os.kill(pids(tmp_path / "second")["learner 1"], signal.SIGKILL)

    first = train("pendulum_sac", *settings(tmp_path / "first"), env=lambda: gymnasium.make("Pendulum-v1", g=5))
    second = on_ray(tmp_path / "second", "learner.count=2 run.env_steps=1000", callbacks=[kill_a_learner])
    assert (first["updates"], second["updates"], second["restarts_by_role"]) == (62, 237, {"learner": 1}), second

    @ray.remote
    class Collector:
        def push(self, replay):
            replay.add(Episode(obs=np.zeros((4, 3)), action=np.zeros((3, 1)), reward=[1, 1, 1], terminated=False))
            replay.flush()

    env = gymnasium.make("Pendulum-v1")
    with ShardedReplay(env.observation_space, env.action_space, 100, shards=1) as replay:
        collector = Collector.remote()
        ray.get(collector.push.remote(replay))
        assert len(replay) == 3
    assert ray.is_initialized()
