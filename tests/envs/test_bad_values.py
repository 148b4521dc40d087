import numpy as np
import pytest

from distreplay import load_policy
from distreplay.collecting.collect import Collector
from distreplay.core.errors import RunError
from distreplay.datasets import read_dataset
from distreplay.envs.build import EnvFactory
from distreplay.envs.settings import EnvSettings
from tests.support.cli import run_cli
from tests.support.envs.loose import FAULTS
from tests.support.runs import settings, summary, train

FAULTY = "tests.support.envs.loose:Faulty-v0"
ABSURD = ("reward-huge", "obs-huge")
OF_THE_REPLAY = ("cost-missing", "cost-nan", "obs-negative")


def play(fault, in_reset, **options):
    kwargs = {"fault": fault, "in_reset": in_reset, "episode": 2}
    collector = Collector(EnvFactory(EnvSettings(id=FAULTY, kwargs=kwargs, **options)))
    return list(collector.play(collector.actor_of(lambda obs: np.zeros(1)), 2, 0, 0.0, 100))


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault not in (*OF_THE_REPLAY, *ABSURD)])
def test_a_bad_value_is_named_with_its_env_and_step(fault):
    for options, step in (({}, 3), ({"action_repeat": 3, "frame_stack": 2}, 1)):
        with pytest.raises(RunError, match=rf"Faulty-v0 \(collect, env 0\) returned .*at step {step} of") as caught:
            play(fault, False, **options)
        assert fault.partition("-")[0] in str(caught.value) and "Traceback" not in str(caught.value)


@pytest.mark.parametrize("fault", ABSURD)
def test_collect_cuts_an_episode_before_an_absurd_reading_and_names_it(fault, caplog):
    episodes = play(fault, False)[1][0]
    assert len(episodes[0]) == 2 and not episodes[0].terminated and "1 steps are left out" in caplog.text


@pytest.mark.parametrize(("fault", "message"), [("reward-none", "reward must"), ("info-none", "info from step must")])
def test_a_bad_value_that_breaks_a_wrapper_is_named(fault, message):
    with pytest.raises(RunError, match=f"Faulty-v0 .* at step 3 .*{message}"):
        play(fault, False, wrappers=("tests.support.envs.loose:Logging",))


@pytest.mark.parametrize("fault", ["info-none", "obs-none", "obs-text", "obs-short", "values-fewer", "NoneType-alone"])
def test_a_bad_value_from_reset_is_named(fault):
    with pytest.raises(RunError, match=rf"Faulty-v0 .* in reset, at step 0 .*{fault.partition('-')[0]}"):
        play(fault, True)


@pytest.mark.parametrize(
    ("fault", "more", "message"),
    [
        ("reward-none", "", "at step 3 of an episode: reward must hold numbers, not None"),
        ("info-none", "env.kwargs.in_reset=true", "at step 0 of an episode: the info from reset must be a dict"),
        ("obs-text", "eval.every_steps=10 eval.envs=1 eval.episodes=20", "(evaluator, env 0) returned a bad value"),
        ("cost-missing", "replay.info=[cost]", "at step 3 of an episode: The buffer stores info['cost']"),
        ("cost-nan", "replay.info=[cost]", "NaN in info['cost'] at step 3"),
        ("obs-negative", "replay.storage.obs=uint8", "obs is -0.6"),
    ],
)
def test_the_run_saves_and_exits_with_status_1(fault, more, message, tmp_path):
    options = f"runtime.mode=serial replay.min_size=290 env.id={FAULTY} env.kwargs.fault={fault} {more}"
    result = run_cli("train", "pendulum_sac", *settings(tmp_path, options))
    assert result.returncode == 1 and "Faulty-v0" in result.stderr and message in result.stderr, result.stderr
    assert summary(tmp_path)["status"] == "failed"
    assert sum(map(len, read_dataset(tmp_path))) >= (20 if "eval" in more else 145)


def test_a_loaded_policy_refuses_what_a_run_would(tmp_path):
    train(tmp_path, "run.env_steps=10")
    policy = load_policy(tmp_path)
    for obs, message in (([0, np.nan, 0], "obs is nan"), ([[0, 0, 0], [np.inf, 0, 0]], "obs is inf"), (None, "None")):
        with pytest.raises(ValueError, match=message):
            policy(obs)
