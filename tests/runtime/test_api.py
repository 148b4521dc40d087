"""`distreplay.train`."""

import pytest

import distreplay
from tests.support.envs.odd import Odd
from tests.support.runs import SMALL, newest, summary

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
