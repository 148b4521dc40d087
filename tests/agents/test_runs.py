"""XQC, TQC, BTR and the example made of parts, in small runs with each kind of replay."""

from pathlib import Path

import pytest

from distreplay import load_policy
from distreplay.config.schema import load_config
from distreplay.envs.build import EnvFactory
from distreplay.runtime import launch
from tests.agents.helpers import changed
from tests.runtime.helpers import newest, summary, train

EXAMPLE = Path(__file__).parents[2] / "examples/from_parts"
SHORT = "run.env_steps=80 eval.episodes=1 eval.max_steps=5 eval.video=false"


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("pixels_her", "agent.name=xqc agent.noise_repeat=4"),
        ("pixels_her", "agent.name=tqc agent.torso=batch_norm"),
        ("bitflip_her", "agent.name=btr env.kwargs.bits=5"),
        ("pixels_dqn", "agent.name=btr agent.encoder.channels=[2] agent.encoder.kind=residual"),
        (EXAMPLE / "config.yaml", "agent.torso=batch_norm"),
    ],
)
def test_a_run_with_priorities_and_n_step_resumes_acts_and_serves_as_demonstrations(preset, overrides, tmp_path):
    first, second, options = tmp_path / "first", tmp_path / "second", f"{SHORT} {overrides} replay.n_step=3"
    assert train(first, f"{options} replay.priority.alpha=0.6", preset) == 0
    before = newest(first).learner().arrays
    assert launch.resume(first, ["run.env_steps=100"]) == 0
    assert any(name.startswith("critic.") for name in changed(before, newest(first).learner().arrays))
    with EnvFactory(load_config(first / "config.yaml").env)() as env:
        assert env.action_space.contains(load_policy(first)(env.reset(seed=0)[0]))
    assert train(second, f"{options} demos.path={first}", preset) == 0 and summary(second)["updates"] == 7


def test_xqc_scales_rewards_by_the_returns_of_an_offline_dataset_with_an_own_encoder(tmp_path):
    train(tmp_path / "data", f"{SHORT} env.max_episode_steps=20")
    options = f"agent.name=xqc agent.encoder.name=tests.own_parts:Encoder workers.count=0 demos.path={tmp_path}/data"
    assert train(tmp_path / "run", f"{SHORT} {options} run.env_steps=10") == 0
    assert 1 < newest(tmp_path / "run").learner().arrays["returns.divisor"] < 20 * 16.3


def test_the_example_is_one_short_file():
    (source,) = EXAMPLE.glob("*.py")
    assert len(source.read_text().splitlines()) < 80
