"""XQC, TQC, BTR and the example made of parts, in small runs with each kind of replay."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

from distreplay import Agent, load_policy
from distreplay.acting.policy import Policy
from distreplay.agents.parts import QAgent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.settings import OwnAgentSettings
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.core.snapshot import Weights
from distreplay.core.spaces import Space
from distreplay.envs.build import EnvFactory
from distreplay.runtime import launch
from tests.support.agents import Case, changed
from tests.support.runs import newest, summary, train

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
    options = (
        f"agent.name=xqc agent.encoder.name=tests.support.own_parts:Encoder workers.count=0 demos.path={tmp_path}/data"
    )
    assert train(tmp_path / "run", f"{SHORT} {options} run.env_steps=10") == 0
    assert 1 < newest(tmp_path / "run").learner().arrays["returns.divisor"] < 20 * 16.3


class Dueling(Agent):
    """Its layer has the name of a method that other agents have."""

    def __init__(self, settings, obs, action):
        super().__init__()
        self.action_value = nn.Linear(4, 2)

    def act(self, obs, explore):
        return self.action_value(obs["obs"]).argmax(1)


def test_a_layer_may_be_named_action_value():
    obs, action = Space.of(spaces.Box(-1, 1, (4,))), Space.of(spaces.Discrete(2), "action")
    plan = AgentPlan(OwnAgentSettings(name=f"{__name__}:Dueling"), obs, action)
    weights = {"action_value.weight": np.eye(2, 4, dtype=np.float32), "action_value.bias": np.zeros(2, np.float32)}
    policy = Policy(plan, Weights(0, weights), 0)
    assert (policy([1, 0, 0, 0]), policy([0, 1, 0, 0])) == (0, 1)
    with pytest.raises(InputError, match="Dueling gives no values"):
        policy.value([1, 0, 0, 0])


@pytest.mark.parametrize(
    ("methods", "gives"), [("", False), ("q", False), ("q next_value", True), ("q target", True), ("td_error", True)]
)
def test_an_agent_from_parts_gives_first_priorities_only_if_it_has_the_methods(methods, gives):
    kind, case = type("Own", (QAgent,), dict.fromkeys(methods.split(), print)), Case("dqn")
    assert kind(case.settings, case.obs, lambda width: nn.Linear(width, 1)).gives_first_priorities == gives


def test_the_example_is_one_short_file():
    (source,) = EXAMPLE.glob("*.py")
    assert len(source.read_text().splitlines()) < 80
