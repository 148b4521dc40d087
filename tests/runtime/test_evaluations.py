"""Evaluations as snapshots, on one shared Ray."""

import json

import pytest

from distreplay import load_policy
from distreplay.runtime.driver import eval_queue
from tests.cli import run_cli
from tests.runtime.helpers import ODD, events, on_ray, scores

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
    assert json.loads(run_cli("eval", tmp_path).stdout)["eval_return"] == pytest.approx(float(best["eval_return"]))


def test_snapshots_give_way_when_the_evaluator_falls_behind(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(eval_queue, "MAX_WAITING", 2)
    on_ray(tmp_path, f"{SLOW} eval.every_steps=10 run.env_steps=1000")
    steps = [int(row["env_steps"]) for row in scores(tmp_path)]
    assert steps == sorted(steps) and steps[-1] == 1000 and "Raise eval.workers" in caplog.text
    assert 0 < events(tmp_path).Scalars("run/skipped_evaluations")[-1].value == 100 - len(steps)
