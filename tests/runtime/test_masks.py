"""Masks from a method, for absent units, under hindsight and in demonstrations. The envs raise on an illegal action."""

import numpy as np
import onnxruntime
import pytest
from gymnasium.vector import AsyncVectorEnv

from distreplay import Episode, connect, load_policy
from distreplay.checks.preflight import prepare
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.datasets import read_dataset, write_dataset
from tests.support.cli import run_cli
from tests.support.envs.strict import Asked, Strict, Units
from tests.support.outside_runs import free_port, running
from tests.support.runs import settings, train
from tests.support.workers import first_snapshot, local_worker

PRESET, MODULE = "cartpole_dqn", "tests.support.envs.strict"


def collected(overrides, steps=200):
    """Return the buffer that a worker has filled: first with uniform actions, and then with its policy's."""
    words = settings("unused", f"workers.envs=2 workers.random_steps=50 replay.n_step=1 {overrides}")
    setup = prepare(load_config(PRESET, words).resolved())
    worker, replay = local_worker(setup)
    assert not worker.collect(Lease(steps, 0, 60), first_snapshot(setup)).error
    worker.finish()
    worker.close()
    return replay


@pytest.mark.parametrize(
    "env",
    [
        "Asked",
        "Asked env.kwargs.kind=binary env.action_repeat=2",
        "Asked env.kwargs.kind=mixed agent.name=sac env.max_episode_steps=2",
        f"Strict env.kwargs.kind=multi env.kwargs.place=method env.wrappers=[{MODULE}:Masker] "
        "env.action_mask=valid_moves",
        "asked_vector env.vector=true env.kwargs.mode=NextStep",
        "asked_vector env.vector=true env.kwargs.mode=SameStep",
        "asked_vector env.vector=true env.kwargs.mode=NextStep env.kwargs.apart=true",
        f"asked_vector env.vector=true env.kwargs.mode=Disabled env.wrappers=[{MODULE}:VectorMasker]",
    ],
)
def test_a_method_gives_each_state_its_mask(env):
    replay = collected(f"env.id={MODULE}:{env}")
    batch = replay.get(replay.keys())
    assert len(batch) == 200
    for obs in (batch.obs, batch.next_obs):
        assert np.array_equal(obs.get("action_mask", obs.get("valid_moves")), obs["obs"][:, 1:])


class Declared(Asked):
    """Its masks are a property under the other name, beside a method that is left to subclasses."""

    action_mask = property(Asked.action_masks)

    def action_masks(self):
        raise NotImplementedError


def declared_vector(num_envs):
    return AsyncVectorEnv([lambda: Declared(fault="empty last")] * num_envs)


@pytest.mark.parametrize("env", ["Declared", pytest.param("declared_vector env.vector=true", marks=pytest.mark.slow)])
def test_a_property_gives_masks_and_an_abstract_method_does_not(env):
    replay = collected(f"env.id={__name__}:{env}", 60)
    obs = replay.get(replay.keys()).obs
    assert np.array_equal(obs["action_mask"], obs["obs"][:, 1:])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_may_give_masks_by_part_of_a_dict_action(mode):
    replay = collected(f"env.id={MODULE}:keyed_vector env.vector=true env.kwargs.mode={mode}", 60)
    assert replay.get(replay.keys()).next_obs["action_mask"].tolist() == [[0, 0, 1, 1, 0, 0]] * 60


def test_a_policy_that_was_trained_by_a_method_takes_its_masks_in_the_info(tmp_path):
    assert train(tmp_path, f"env.id={MODULE}:Asked run.env_steps=100", PRESET) == 0
    assert run_cli("eval", tmp_path).returncode == 0
    policy, env = load_policy(tmp_path), Asked()
    for seed in range(20):
        obs, info = env.reset(seed=seed)
        env.step(policy(obs, {"action_mask": env.action_masks()}))
    with pytest.raises(ValueError, match=r"got none.*info\['action_mask'\]"):
        policy(obs, info)


@pytest.mark.parametrize(
    "options",
    ["multi env.action_repeat=3", "tuple env.kwargs.place=obs agent.name=btr", "mixed agent.name=sac"],
)
def test_an_absent_branch_takes_its_first_choice(options):
    replay = collected(f"env.id={MODULE}:Units env.kwargs.kind={options}")
    masks = replay.get(replay.keys()).obs["action_mask"]
    assert len(masks) == 200 and 0 < masks.any(1).mean() < 1


@pytest.mark.slow
def test_a_saved_policy_takes_the_first_choice_of_an_absent_branch(tmp_path):
    assert train(tmp_path / "run", f"env.id={MODULE}:Units run.env_steps=100", PRESET) == 0
    assert run_cli("export-policy", tmp_path / "run", "--out", tmp_path / "policy.onnx").returncode == 0
    policy, env = load_policy(tmp_path / "run"), Units()
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for seed in range(20):
        obs, info = env.reset(seed=seed)
        action = policy(obs, info)
        exported = session.run(None, {"obs": obs[None], "action_mask": np.int8(info["action_mask"])[None]})[0]
        assert exported.tolist() == [action.tolist()]
        env.step(action)


@pytest.mark.slow
def test_an_outside_actors_masks_may_come_by_branch_and_be_empty(tmp_path):
    env, port = Asked("multi", "empty last"), free_port()
    options = f"runtime.mode=serial env.id={MODULE}:Asked env.kwargs.kind=multi workers.count=0 ingest.epsilon=0.5"
    obs, _ = env.reset(seed=0)
    with running(tmp_path / "run", port, f"{options} run.env_steps={env.length}", PRESET) as ended:
        client = connect(f"http://127.0.0.1:{port}", spool=tmp_path / "spool", timeout=120)
        with pytest.raises(ValueError, match="needs info"):
            client.reset(obs)
        client.reset(obs, {"action_mask": env.masks})
        for _ in range(env.length):
            action = client.act(obs)
            obs, reward, is_over, *_ = env.step(action)
            client.step(action, obs, reward, False, is_over, {"action_mask": env.masks})
        assert client.flush(120) and ended.result(120)
        client.close(timeout=0)
    (episode,) = read_dataset(tmp_path / "run")
    assert episode.terminated and np.array_equal(episode.obs["action_mask"], episode.obs["obs"][:, 1:])


def test_no_target_goes_on_from_a_truncation_that_allows_nothing(monkeypatch):
    step = Strict.step
    monkeypatch.setattr(Strict, "step", lambda *given: (*(got := step(*given))[:2], False, got[2], got[4]))
    replay = collected(f"env.id={MODULE}:Strict")
    batch = replay.get(replay.keys())
    assert np.array_equal(batch.discount > 0, batch.next_obs["action_mask"].any(1)) and batch.terminated.any()


@pytest.mark.parametrize("last", ["true", "empty", "none"])
@pytest.mark.parametrize(
    "options", ["replay.hindsight={strategy: episode}", "replay.hindsight={strategy: random, recompute: true}"]
)
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_relabelled_target_goes_through_its_states_own_mask(last, options, n_step, monkeypatch):
    monkeypatch.setattr("distreplay.checks.goals.MASK_STEPS", 10)
    replay = collected(f"env.id={MODULE}:Corridor env.kwargs.last='{last}' {options} replay.n_step={n_step}")
    batch = replay.sample(2000)
    place, goal = (batch.next_obs[key][:, 0] for key in ("achieved_goal", "desired_goal"))
    goes_on = batch.discount > 0
    assert np.array_equal(goes_on, place != goal)
    assert np.array_equal(batch.next_obs["action_mask"][goes_on], np.c_[place > 0, place >= 0, place < 4][goes_on])
    assert n_step > 1 or np.array_equal(batch.reward, -1.0 * goes_on)
    assert 0.5 < batch.relabelled.mean() < 0.85


def test_masks_that_differ_for_a_hidden_cause_are_not_blamed_on_the_goal():
    assert len(collected(f"env.id={MODULE}:Corridor env.kwargs.doors=true replay.hindsight={{}}", 2000)) == 2000


def demonstrate(folder, actions, **infos):
    """Train on one episode of two steps, and return the result."""
    env = Strict()
    episode = Episode(obs=np.zeros((3, 6)), action=np.array(actions), reward=np.zeros(2), terminated=True, **infos)
    write_dataset(folder / "data", [episode] * 30, env.observation_space, env.action_space)
    options = f"runtime.mode=serial env.id={MODULE}:Strict demos.path={folder}/data workers.count=0 run.env_steps=4"
    return run_cli("train", PRESET, *settings(folder / "run", options))


LATER = {"action_mask": np.int8([[0, 1, 1, 0, 0], [0, 0, 0, 0, 0]])}


@pytest.mark.parametrize(
    ("reset_info", "first"), [({}, [0, 0, 0, 1, 0]), ({"action_mask": [1, 0, 0, 1, 0]}, [1, 0, 0, 1, 0])]
)
def test_a_first_step_has_the_resets_mask_or_allows_only_its_own_action(reset_info, first, tmp_path):
    assert demonstrate(tmp_path, [5, 3], info=LATER, reset_info=reset_info).returncode == 0
    for episode in read_dataset(tmp_path / "run"):
        assert episode.obs["action_mask"].tolist() == [first, *LATER["action_mask"].tolist()]


@pytest.mark.parametrize(
    ("info", "words"),
    [
        (LATER, "the action of step 1, 6, is forbidden by its action mask, [0, 1, 1, 0, 0]"),
        ({}, "its info has no 'action_mask'"),
        ({"action_mask": np.ones((2, 4))}, "has 4 values, but the action has 5 choices"),
        ({"action_mask": np.full((2, 5), -1)}, "before step 1 must be 1 for a legal action"),
    ],
)
def test_a_dataset_that_breaks_its_masks_is_refused(info, words, tmp_path):
    result = demonstrate(tmp_path, [5, 6], info=info)
    assert result.returncode == 2 and "episode 0" in result.stderr and words in result.stderr, result.stderr
