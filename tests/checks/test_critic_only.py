"""`agent.critic_only` through a run's life: finding it, refusing it, its policy, resuming and fine-tuning."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import yaml

from distreplay import load_policy
from distreplay.acting.export.model import OnnxModel
from distreplay.acting.onnx_actor import about_model, open_session
from distreplay.checks.ingest_limits import IngestLimits
from distreplay.checks.preflight import prepare
from distreplay.client.actor import _check_spaces
from distreplay.client.protocol import RunDescription
from distreplay.client.step_checks import StepChecks
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from distreplay.runtime.ingest.messages import MessageReader
from distreplay.runtime.ingest.opening import describe
from distreplay.runtime.jobs.sweep import as_started
from tests.checks.test_fine_tuning import SHAPED, earlier, setup_of, started
from tests.support.cli import run_cli
from tests.support.envs.shaped import SPACES
from tests.support.runs import summary, train

STORED = Path(__file__).parents[1] / "agents/stored/privileged"  # by 0.3, whose actors saw every leaf
ENV = "env.id=tests.support.envs.shaped:Shaped"
PRIVILEGED = "env.kwargs.obs=privileged"
GROUPS = "env.kwargs.obs=groups"
DQN = "agent.name=dqn env.kwargs.action=three"
SHORT = "run.env_steps=60 eval.every_steps=60 eval.episodes=1 eval.confirm_episodes=0"
FROM_PARTS = "agent.name=examples.privileged.ddpg:DDPG"
CAMERA = "env.id=tests.support.envs.colours:Colours env.kwargs.cameras=[camera,critic] agent.encoder.channels=[2]"
# Two observations that differ only in their privileged leaf.
PAIR = {"privileged_state": [[0.5, -0.5], [-1, 1]], "state": [[0.25, 0], [0.25, 0]]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("privileged") / "run"
    train(folder, f"{ENV} {PRIVILEGED} {SHORT} agent.normalize=true replay.priority.alpha=0.6")
    return folder


@pytest.mark.parametrize(
    ("overrides", "setting", "for_critics", "for_actor"),
    [
        (PRIVILEGED, ("privileged_state",), "privileged_state state", "state"),
        (GROUPS, ("critic",), "critic/a critic/b policy", "policy"),
        (
            f"{GROUPS} agent.critic_only=[critic/b]",
            ("critic/b",),
            "critic/a critic/b policy",
            "critic/a policy",
        ),
        (f"{PRIVILEGED} agent.critic_only=[]", (), "privileged_state state", "privileged_state state"),
        (f"{PRIVILEGED} replay.storage.privileged_state=drop", None, "state", "state"),
        ("env.kwargs.obs=truth", None, "state truth", "state truth"),
        (f"{PRIVILEGED} {FROM_PARTS}", ("privileged_state",), "privileged_state state", "state"),
        (f"{PRIVILEGED} {DQN}", None, "state", "state"),
        (f"{PRIVILEGED} {DQN} agent.critic_only=[]", (), "privileged_state state", "privileged_state state"),
    ],
)
def test_what_the_critics_and_the_actor_see(overrides, setting, for_critics, for_actor):
    setup = setup_of(overrides)
    assert setup.config.agent.critic_only == setting
    assert list(setup.agent.obs.leaves) == for_critics.split()
    assert list(setup.agent.actor_obs.leaves) == for_actor.split()
    asked = load_config(SHAPED, overrides.split())
    again = as_started(asked, setup.config)
    assert (again.agent, again.replay.storage) == (setup.config.agent, setup.config.replay.storage)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            f"{PRIVILEGED} agent.critic_only=[privileged]",
            "names 'privileged', .*mean privileged_state",
        ),
        ("agent.critic_only=[state]", "names 'state', which is not a key"),
        ("agent.critic_only=[obs]", "the actor would see nothing"),
        (f"{PRIVILEGED} agent.critic_only=[state,privileged_state]", "the actor would see nothing"),
        (f"{PRIVILEGED} replay.storage.state=drop", r"the actor would see nothing.*set it to \[\]"),
        (f"{PRIVILEGED} {DQN} replay.storage.state=drop", "the actor would see nothing"),
        (f"{PRIVILEGED} agent.critic_only=[state] replay.storage.state=drop", "neither dropped nor internal"),
        ("env.id=Taxi-v4 agent.critic_only=[action_mask]", "covers the action mask"),
        ("env.id=Taxi-v4 agent.critic_only=[obs]", "the actor would see nothing"),
        *(
            (f"{PRIVILEGED} {DQN} agent.name={name} agent.critic_only=[state]", f"{name} acts by its Q function")
            for name in ("dqn", "btr", "r2d2")
        ),
        (
            f"{PRIVILEGED} env.kwargs.action=three agent.name=examples.from_parts.c51:C51",
            r"failed in act.*Only critics may see privileged_state.*agent\.critic_only=\[\]",
        ),
    ],
)
def test_bad_keys_are_refused_before_the_run(overrides, message):
    with pytest.raises(InputError, match=message):
        setup_of(overrides)


def test_a_saved_policy_and_its_export_take_only_the_actors_leaves(run):
    policy = load_policy(run)
    actions = policy({"state": PAIR["state"]})
    np.testing.assert_array_equal(policy(PAIR), actions)
    np.testing.assert_array_equal(policy(PAIR | {"privileged_state": np.nan}), actions)
    first, second = policy.value(PAIR)
    assert first != second
    with pytest.raises(InputError, match="has no 'privileged_state'"):
        policy.value({"state": PAIR["state"]})

    session = open_session(OnnxModel(policy.plan).with_weights(policy.weights.arrays))
    assert [given.name for given in session.get_inputs()] == ["state"]
    assert [key for key, leaf in about_model(session)["obs"]["items"] if leaf] == ["state"]
    np.testing.assert_allclose(session.run(None, {"state": np.float32(PAIR["state"])})[0], actions, atol=1e-5)


def test_a_policy_plays_in_an_env_that_lacks_the_privileged_leaf(run, tmp_path):
    assert json.loads(run_cli("eval", run, "env.kwargs.obs=state", "--episodes", 1).stdout)["returns"] == [15]
    assert not run_cli("collect", run, "env.kwargs.obs=state", "--episodes", 1, "--out", tmp_path / "x-v0").returncode
    assert list(read_dataset(tmp_path / "x-v0").obs.leaves) == ["state"]
    with pytest.raises(InputError, match="privileged_state"):
        train(tmp_path / "run", f"{ENV} {PRIVILEGED} demos.path={tmp_path / 'x-v0'}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "for_actor"),
    [
        ("env.id=tests.support.envs.shifts:Informed", ["state", "action_mask"]),
        (
            "env.id=tests.support.envs.goals:Reach env.max_episode_steps=5 replay.hindsight={} "
            "agent.critic_only=[achieved_goal]",
            ["desired_goal"],
        ),
        (f"{ENV} {PRIVILEGED} env.frame_stack=3 agent.name=sunrise replay.priority.alpha=0.6", ["state"]),
        (f"{ENV} {PRIVILEGED} demos.path=RUN workers.on_learner=true agent.name=xqc agent.noise_repeat=3", ["state"]),
        (f"{CAMERA} agent.name=recurrent_sac agent.cell_width=4 eval.video=false", ["camera", "step"]),
    ],
    ids=["team", "hindsight", "stack", "demos", "memory"],
)
def test_it_goes_with_other_features(overrides, for_actor, run, tmp_path):
    train(tmp_path, f"{SHORT} {overrides.replace('RUN', str(run))}")
    plan = load_policy(tmp_path).plan
    assert summary(tmp_path)["updates"] > 0
    assert list(plan.actor_obs.leaves) == for_actor and len(plan.obs.leaves) == len(for_actor) + 1


def test_a_resume_keeps_the_keys_that_were_found(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(InputError, match=r"cannot change agent\.critic_only"):
        launch.resume(folder, ["agent.critic_only=[]"])
    assert launch.resume(folder, ["agent.critic_only=null", "run.env_steps=70"]) == 0
    assert load_policy(folder, "last").plan.settings.critic_only == ("privileged_state",)


def test_a_value_based_run_resumes_with_the_leaf_dropped(tmp_path, caplog):
    overrides = f"{ENV} {PRIVILEGED} env.kwargs.action=three {SHORT}"
    train(tmp_path, overrides, "cartpole_dqn")
    assert "the privileged 'privileged_state' is dropped" in caplog.text
    train(tmp_path, f"{overrides} run.env_steps=70", "cartpole_dqn", resume=True)
    assert summary(tmp_path)["env_steps"] == 70


def test_the_actor_of_a_stored_run_goes_on_seeing_every_leaf(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    expected = [[-0.33285418, -0.25820166], [-0.52018362, -0.68069720]]
    np.testing.assert_allclose(load_policy(folder)(PAIR), expected, atol=1e-6)
    assert prepare(load_config(folder / "config.yaml")).agent.actor_obs.leaves.keys() == PAIR.keys()
    assert launch.resume(folder, ["run.env_steps=25"]) == 0
    assert launch.resume(folder, ["run.env_steps=30", "agent.critic_only=null"]) == 0
    assert summary(folder)["updates"] == 20
    first, second = load_policy(folder, "last")(PAIR)
    assert (first != second).all()
    with pytest.raises(InputError, match=r"cannot change agent\.critic_only"):
        launch.resume(folder, ["agent.critic_only=[privileged_state]"])


@pytest.mark.parametrize("anew", ["[]", "[actor]"])
def test_fine_tuning_a_stored_run_needs_an_actor_that_sees_every_leaf(anew):
    overrides = f"{PRIVILEGED} agent.normalize=true run.init_except={anew}"
    with pytest.raises(InputError, match=re.escape("Set agent.critic_only=[].")):
        started(STORED, overrides)
    policy = started(STORED, f"{overrides} agent.critic_only=[]")
    action = np.zeros((2, 2))
    np.testing.assert_allclose(policy.value(PAIR, action), load_policy(STORED).value(PAIR, action), atol=1e-6)


@pytest.mark.parametrize("agent", ["sac", "xqc", "sunrise", "recurrent_sac", "examples.privileged.ddpg:DDPG"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (PRIVILEGED, PRIVILEGED),
        (PRIVILEGED, "env.kwargs.obs=state"),
        ("env.kwargs.obs=state", PRIVILEGED),
        (PRIVILEGED, "env.kwargs.obs=truth agent.critic_only=[truth]"),
    ],
)
def test_fine_tuning_keeps_the_policy_and_only_critics_that_read_the_same(agent, before, after, tmp_path):
    common = f"agent.name={agent} agent.normalize=true"
    old = earlier(tmp_path / "old", f"{common} {before}")
    new = started(tmp_path / "old", f"{common} {after}")
    obs = {"state": PAIR["state"]}
    np.testing.assert_allclose(new(obs), old(obs), atol=1e-6)
    names = [name for name in new.weights.arrays if name.startswith("critic.") or ".critic_only." in name]
    kept = {np.array_equal(new.weights.arrays[name], old.weights.arrays.get(name)) for name in names}
    assert kept == {before == after}


def test_check_prints_the_keys_that_it_found():
    printed = run_cli("check", "pendulum_sac", ENV, PRIVILEGED, "runtime.mode=serial").stdout
    assert yaml.safe_load(printed)["agent"]["critic_only"] == ["privileged_state"]
    assert "privileged_state (2,) float32, only for critics" in printed


def test_an_outside_actor_acts_without_the_privileged_leaf_and_must_record_it():
    setup = setup_of(f"{PRIVILEGED} workers.count=0 ingest.port=0")
    served = describe(setup, SimpleNamespace(run_id="a", began_without_id=False), IngestLimits(setup), 0)
    run = RunDescription.from_json(json.loads(json.dumps(served.to_json())))
    checks = StepChecks(run)
    sensed = {"state": [0.25, 0]}
    assert list(checks.acting_obs(sensed, {})) == ["state"]
    assert checks.stored_obs(sensed | {"privileged_state": [0, 0]}, {}, None).keys() == PAIR.keys()

    episode = {"obs/state": np.zeros((2, 2)), "action": np.zeros((1, 2)), "reward": np.ones(1), "terminated": True}
    message = safetensors.numpy.save({f"0/{name}": np.array(x) for name, x in episode.items()})
    for attempt in (
        lambda: checks.stored_obs(sensed, {}, None),
        lambda: _check_spaces(run, SPACES["state"], None),
        lambda: MessageReader(setup.replay, run).read("arm", 0, message),
    ):
        with pytest.raises(InputError, match=r"has no 'privileged_state'.*(replay\.storage=\S+ drop})") as refusal:
            attempt()
    advice = re.search(r"replay\.storage=\S+ drop}", str(refusal.value))[0]
    assert list(setup_of(f"{PRIVILEGED} {advice}").replay.spec.stored.leaves) == ["state"]
