"""A user's own parts, named by import path."""

import numpy as np
import pytest
import torch

import distreplay
from distreplay.agents.augment.pipeline import Augment
from distreplay.agents.augment.spec import AugmentSettings
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from tests.support.agents import changed, vector
from tests.support.cli import run_cli
from tests.support.runs import SMALL, command, events, newest, train

OWN, DDPG = "tests.support.own_parts", "agent.name=examples.own_agent.ddpg:DDPG"


def test_a_factory_its_wrapper_and_its_reward_decide_what_is_stored(tmp_path):
    reward = f"env.reward.name={OWN}:step_count env.reward.args.times=-1"
    assert train(tmp_path, f"env.id={OWN}:make_env env.kwargs.length=3 env.wrappers=[{OWN}:Doubled] {reward}") == 0
    episode = next(iter(read_dataset(tmp_path)))
    assert episode.obs[:, 1].tolist() == [0, 2, 4, 6] and episode.reward.tolist() == [-2, -24, -46]


@pytest.mark.parametrize("preset", ["pendulum_sac", "pixels_ksl"])
def test_an_own_encoder_and_augmentation_are_trained_with(preset, tmp_path):
    train(tmp_path, f"agent.encoder.name={OWN}:Encoder agent.augment=[{{name: '{OWN}:jitter'}}]", preset)
    before = newest(tmp_path).learner().arrays
    assert launch.resume(tmp_path, ["run.env_steps=350"]) == 0
    assert "encoder.module.layer.weight" in changed(before, newest(tmp_path).learner().arrays)
    assert distreplay.load_policy(tmp_path).plan.settings.encoder.name == f"{OWN}:Encoder"


@pytest.mark.parametrize("shared", [True, False])
def test_an_own_augmentation_can_share_its_draw(shared):
    rows = {"obs": torch.zeros(4, 3)}
    first, second = Augment([AugmentSettings(name=f"{OWN}:jitter", shared=shared)], vector(3)).together([rows, rows])
    assert torch.equal(first["obs"], second["obs"]) == shared and first["obs"].all() and not rows["obs"].any()


@pytest.mark.parametrize("agent", [DDPG, f"agent.name={OWN}:WithoutPriorities"])
def test_an_own_agent_gets_priorities_metrics_and_its_optimisers_back(agent, tmp_path):
    train(tmp_path, f"{agent} replay.priority={{}} replay.shards=2")
    assert launch.resume(tmp_path, ["run.env_steps=450"]) == 0
    state, shards = newest(tmp_path).learner(), newest(tmp_path).replay.stores
    steps = {float(x) for name, x in state.arrays.items() if name.endswith(".step")}
    assert steps == {state.updates} == {100} and sum(shard["counts"]["updates"] for shard in shards) == 800
    assert events(tmp_path).Scalars("loss/actor") and distreplay.load_policy(tmp_path)(np.zeros(3)).shape == (1,)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=nowhere:Env", "nowhere:Env.*not installed or in"),
        (f"env.id={OWN}:Missing", f"{OWN}:Missing was not found"),
        (f"env.id={OWN}:nothing", f"{OWN}:nothing must give a gymnasium.Env"),
        (f"env.wrappers=[{OWN}:nothing]", f"{OWN}:nothing must return a gymnasium.Env, not a NoneType"),
        ("env.wrappers=[Doubled]", "must be written module:name"),
        (f"env.reward={OWN}:jitter", r"jitter must take the arguments \(obs, action, next_obs, reward, info\)"),
        (f"env.reward={OWN}:whole_obs", r"whole_obs must return one number, not shape \(3,\)"),
        (f"agent.encoder={{name: '{OWN}:Encoder', args: {{flat: false}}}}", r"\(3, width\).*not shape \(3, 4, 1\)"),
        (f"agent.encoder={{name: '{OWN}:Encoder', args: {{depth: 2}}}}", "Encoder must take.*depth"),
        (f"agent.augment=[{{name: '{OWN}:first_row'}}]", r"first_row must return a tensor of shape \(7, 3\)"),
        (f"agent.name={OWN}:nothing", "must be a subclass of distreplay.Agent"),
        (f"agent.name={OWN}:ColumnErrors", r"ColumnErrors: .*td_error .*\(7,\).*not shape \(7, 1\)"),
        (f"agent.name={OWN}:Crashing", r"Crashing failed in update.*no_such_field.*own_parts.py:\d+"),
        (f"env.wrappers=[{OWN}:Halved]", rf"{OWN}:Halved, reset must return obs of shape \(3,\).*not \(2,\)"),
        (f"env.id={OWN}:OldStep env.max_episode_steps=9", f"in {OWN}:OldStep, step must return .*not 4 values"),
        (f"env.id={OWN}:OldReset", f"in {OWN}:OldReset, reset must take"),
        (f"env.id={OWN}:Spaceless", "Spaceless must set self.observation_space"),
        (f"agent.name={OWN}:HiddenActor", "acts differently.*learner_only"),
        (f"agent.name={OWN}:ActorAsCritic", "acts differently.*critic_parts"),
        (f"agent.name={OWN}:LooseTensor", r"shape \(2,\) that is not among"),
        (f"agent.name={OWN}:Counting", "self.updates belongs to"),
        (f"agent.name={OWN}:Wild", "act gave .*but the env takes"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_before_anything_is_written(override, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", override)
    assert not (tmp_path / "run").exists()


def test_an_own_agent_acts_in_eval_mode(tmp_path):
    train(tmp_path, f"agent.name={OWN}:Dropping")
    policy = distreplay.load_policy(tmp_path)
    assert len({policy(np.ones(3)).item() for _ in range(20)}) == 1


def test_a_resume_cannot_change_the_reward_function(tmp_path):
    train(tmp_path, f"env.reward={OWN}:step_count")
    with pytest.raises(InputError, match=r"cannot change env\.reward"):
        launch.resume(tmp_path, ["env.reward=null"])


def test_each_config_gets_the_module_beside_it_or_beside_its_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for folder, length in ((".", 2), ("a", 3), ("b", 4)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "namesake.py").write_text(f"from {OWN} import make_env\nmake = lambda: make_env({length})")
        (tmp_path / folder / "base.yaml").write_text("extends: pendulum_sac\nenv: {id: 'namesake:make'}")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/base.yaml").write_text("extends: ../a/base.yaml")
    runs = [distreplay.train(f"{folder}/base.yaml", *SMALL.split(), "runtime.mode=serial") for folder in "abc"]
    assert [len(next(iter(read_dataset(run["run_dir"])))) for run in runs] == [3, 4, 3]


def test_code_and_files_beside_a_config_are_found_from_anywhere(tmp_path):
    (project := tmp_path / "mon projet é").mkdir()
    (project / "length.txt").write_text("4")
    (project / "beside.py").write_text(
        "from pathlib import Path\nfrom gymnasium.envs.classic_control import PendulumEnv\n"
        "from gymnasium.wrappers import TimeLimit\n"
        "def make(file):\n    return TimeLimit(PendulumEnv(), int(Path(file).read_text()))\n"
    )
    (project / "run.yaml").write_text("extends: pendulum_sac\nenv: {id: 'beside:make', kwargs: {file: length.txt}}")
    trained = run_cli("train", project / "run.yaml", *SMALL.split(), "runtime.mode=serial", cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    # A new process, as this one has already imported the module.
    assert '"eval_length": 4.0' in command("eval", tmp_path / "runs/run", cwd="/").stdout
