"""`distreplay.train`."""

import subprocess
import sys
import textwrap

import pytest

import distreplay
from tests.odd_envs import Odd
from tests.runtime.helpers import SMALL, newest, summary

SERIAL = (*SMALL.split(), "runtime.mode=serial")


def test_it_takes_a_dict_and_a_factory_and_returns_the_summary(tmp_path):
    heard, config = [], {"agent": {"name": "td3"}, "run": {"dir": tmp_path}}
    done = distreplay.train(config, *SERIAL, env=lambda: Odd(length=7), callbacks=[heard.append, len])
    assert done == {**summary(tmp_path), "run_dir": str(tmp_path)} and done["status"] == "finished"
    assert [(e["env_steps"], e["eval_length"]) for e in heard if e["event"] == "eval"] == [(100, 7), (200, 7), (300, 7)]
    assert any("loss/critic" in event for event in heard) and heard[-1]["event"] == "end"
    assert distreplay.train(config, *SERIAL, env=lambda: Odd(length=7), resume=True) == done


def test_a_callback_stops_the_run_and_its_error_comes_after_the_save(tmp_path):
    options = "pendulum_sac", *SERIAL, f"run.dir={tmp_path}"
    done = distreplay.train(*options, callbacks=[lambda event: event["event"] == "eval"])
    assert (done["status"], done["eval_at"]) == ("stopped", 100)
    with pytest.raises(KeyError, match="nothing"):
        distreplay.train(*options, resume=True, callbacks=[lambda event: event["nothing"]])
    assert newest(tmp_path).manifest["ledger"]["env_steps"] > done["env_steps"]


def test_an_env_that_is_already_built_is_refused():
    with pytest.raises(ValueError, match="each worker needs its own"):
        distreplay.train("pendulum_sac", env=Odd())


def test_it_runs_twice_in_a_users_ray_session_beside_the_users_actors(tmp_path):
    """The second run has two learners, and loses one."""
    script = f"""
        import json, os, signal, gymnasium, numpy, distreplay
        from distreplay.runtime.ray.local_cluster import LocalCluster
        session = LocalCluster(1)  # as ray.init would, but it contacts nothing
        import ray

        def kill_a_learner(event):
            if event["event"] == "eval" and event["env_steps"] == 100:
                os.kill(json.load(open("second/actors.json"))["learner 1"]["pid"], signal.SIGKILL)

        small = "pendulum_sac", *{SMALL.split()}
        first = distreplay.train(*small, "run.dir=first", env=lambda: gymnasium.make("Pendulum-v1", g=5))
        two = "run.dir=second", "learner.count=2", "run.env_steps=1000"
        second = distreplay.train(*small, *two, callbacks=[kill_a_learner])
        assert (first["updates"], second["updates"], second["restarts_by_role"]) == (62, 237, {{"learner": 1}}), second

        @ray.remote
        class Collector:
            def push(self, replay):
                obs, action = numpy.zeros((4, 3)), numpy.zeros((3, 1))
                replay.add(distreplay.Episode(obs=obs, action=action, reward=[1, 1, 1], terminated=False))
                replay.flush()

        env = gymnasium.make("Pendulum-v1")
        with distreplay.ShardedReplay(env.observation_space, env.action_space, 100, shards=1) as replay:
            collector = Collector.remote()
            ray.get(collector.push.remote(replay))
            assert len(replay) == 3
        assert ray.is_initialized()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=500, cwd=tmp_path)
