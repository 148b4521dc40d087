"""Runs on masked, branching and nested actions. Their env raises on an action that is illegal or outside its space."""

import numpy as np
import pytest

from distreplay import load_policy
from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.envs.strict import Strict
from tests.support.runs import on_ray, settings, summary, train

PRESET, STRICT = "cartpole_dqn", "env.id=tests.support.envs.strict:Strict"
RECURRENT = "agent.cell_width=4 agent.sequences.length=4"


def play(policy, **options):
    env = Strict(**options)
    for seed in range(5):
        (obs, info), over = env.reset(seed=seed), False
        policy.reset()
        while not over:
            obs, _, over, _, info = env.step(policy(obs, info))


def assert_masks_are_their_states(run, state):
    episodes = list(read_dataset(run))
    for episode in episodes:
        assert np.array_equal(episode.obs["action_mask"][:-1], episode.obs[state][:-1, 1:])
        assert np.array_equal(episode.obs[state][:, 0], np.arange(len(episode) + 1))
    assert sum(map(len, episodes)) == 300


@pytest.mark.parametrize(
    ("agent", "kind", "place"),
    [
        ("dqn", "discrete", "info"),
        ("dqn", "tuple", "obs"),
        ("btr", "multi", "pieces"),
        ("sac", "binary", "obs"),
        ("sac", "mixed", "info"),
        (f"r2d2 {RECURRENT}", "multi", "info"),
        (f"recurrent_sac {RECURRENT}", "mixed", "obs"),
    ],
)
def test_no_action_is_illegal_from_the_first_check_to_a_loaded_policy(agent, kind, place, tmp_path):
    run, options = tmp_path / "run", f"{STRICT} env.kwargs.kind={kind} env.kwargs.place={place} agent.name={agent}"
    assert train(run, options, PRESET) == 0
    assert_masks_are_their_states(run, "state" if place == "obs" else "obs")
    assert launch.resume(run, ["run.env_steps=330"]) == 0
    play(load_policy(run), kind=kind, place=place)
    for words in (("eval", run), ("collect", run, "--out", tmp_path / "data", "--episodes", "3", "--noise", "0.5")):
        assert (result := run_cli(*words)).returncode == 0, result.stderr
    assert train(tmp_path / "next", f"{options} demos.path={tmp_path}/data run.env_steps=80", PRESET) == 0


def test_masks_hold_on_ray(ray_session, tmp_path):
    options = f"{STRICT} env.kwargs.kind=mixed agent.name=sac workers.count=2 replay.shards=2"
    assert on_ray(tmp_path, options, PRESET)["updates"] > 50
    assert_masks_are_their_states(tmp_path, "obs")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_gives_each_observation_its_own_mask(mode, tmp_path):
    env = f"env.id=tests.support.envs.strict:strict_vector env.vector=true env.kwargs.mode={mode} env.kwargs.kind=tuple"
    env += " env.kwargs.place=pieces" * (mode == "Disabled")
    assert train(tmp_path, f"{env} env.kwargs.fault=no last", PRESET) == 0
    assert_masks_are_their_states(tmp_path, "obs")


@pytest.mark.parametrize("place", ["obs", "info"])
def test_a_named_mask_works_with_stacked_frames_and_wrappers(place, tmp_path):
    options = f"env.kwargs.place={place} env.kwargs.key=legal env.action_mask=legal env.frame_stack=3"
    wrapper = "env.wrappers=[gymnasium.wrappers:RecordEpisodeStatistics]"
    assert train(tmp_path, f"{STRICT} {options} {wrapper} replay.storage={{}}", PRESET) == 0


@pytest.mark.parametrize("agent", ["dqn", "sac"])
def test_a_policy_that_gets_no_mask_refuses(agent, tmp_path):
    train(tmp_path, f"{STRICT} agent.name={agent}", PRESET)
    with pytest.raises(ValueError, match="got none"):
        load_policy(tmp_path)(np.zeros(6))


@pytest.mark.parametrize("place", ["obs", "info"])
def test_the_masks_of_a_dict_action_go_by_key(place, tmp_path, caplog):
    options = f"env.id=tests.support.envs.strict:Keyed env.kwargs.place={place} env.max_episode_steps=5"
    assert train(tmp_path, options, PRESET) == 0
    assert train(tmp_path, f"{options} run.env_steps=320", PRESET, resume=True) == 0 and "changed" not in caplog.text


def test_a_truncated_episode_never_gets_the_next_ones_mask(tmp_path):
    env = "env.id=tests.support.envs.strict:without_final_info env.vector=true runtime.mode=serial"
    assert "gave no final_info" in run_cli("train", PRESET, *settings(tmp_path, env)).stderr


@pytest.mark.parametrize("form", ["env.kwargs.place=pieces", "env.kwargs.fault=no last"])
def test_a_dataset_with_masks_in_its_info_serves_as_demonstrations(form, tmp_path):
    data = tmp_path / "data"
    assert run_cli("collect", PRESET, STRICT, form, "--policy", "random", "--out", data).returncode == 0
    assert train(tmp_path / "run", f"{STRICT} demos.path={data} workers.count=0 run.env_steps=10", PRESET) == 0
    for episode in read_dataset(tmp_path / "run"):
        assert np.array_equal(episode.obs["action_mask"], episode.obs["obs"][:, 1:])


def test_masks_are_found_and_followed_under_action_repeat(tmp_path):
    assert train(tmp_path, f"{STRICT} env.action_repeat=3", PRESET) == 0  # the env raises on an illegal action
    taken = np.concatenate([np.diff(episode.obs["obs"][:, 0]) for episode in read_dataset(tmp_path)])
    assert set(taken) == {1, 2, 3}


def test_a_run_that_began_without_masks_goes_on_without(tmp_path):
    train(tmp_path, "env.id=Taxi-v4 env.action_mask=false", PRESET)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("  action_mask: false\n", ""))
    assert "action_mask" not in config.read_text()
    assert launch.resume(tmp_path, ["run.env_steps=400"]) == 0 and summary(tmp_path)["env_steps"] == 400
    assert load_policy(tmp_path).plan.action.action_mask is None and run_cli("eval", tmp_path).returncode == 0


def test_a_policy_takes_a_batch_of_masks_and_names_a_bad_one(tmp_path):
    train(tmp_path, STRICT, PRESET)
    policy, obs = load_policy(tmp_path), np.zeros((5, 6))
    assert policy(obs, {"action_mask": np.eye(5)}).tolist() == [2, 3, 4, 5, 6]
    for mask, words in (([1, 0], "has 2 values"), ([0] * 5, "allows no action"), ([0, 0, 2, 0, 0], "must be 1")):
        with pytest.raises(ValueError, match=words):
            policy(obs[0], {"action_mask": mask})


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("env.kwargs.fault=shape", "info['action_mask'] has 6 values, but the action"),
        ("env.kwargs.fault=shape env.kwargs.place=obs", "obs['action_mask'] has 6 values, but the action"),
        (
            "env.id=tests.support.envs.strict:Keyed env.kwargs.place=obs env.kwargs.off=-9",
            "must be 1 for a legal action",
        ),
        ("env.kwargs.fault=stuck", "allows no action, yet the episode goes on"),
        ("env.kwargs.fault=no first", "from step, but none from reset"),
        ("env.kwargs.fault=missing", "nor its info has the action mask 'action_mask'"),
        ("env.action_mask=legal", "nor its info has the action mask 'legal'"),
        ("env.id=Pendulum-v1 agent.name=sac env.action_mask=legal", "has no discrete part"),
    ],
)
def test_a_bad_mask_is_named_with_the_way_out(overrides, words, tmp_path):
    result = run_cli("train", PRESET, *settings(tmp_path, f"runtime.mode=serial {STRICT} {overrides}"))
    assert result.returncode and words in result.stderr and "env.action_mask" in result.stderr, result.stderr
    assert "Traceback" not in result.stderr
