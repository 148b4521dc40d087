"""Demonstrations are checked against the task, and each way out that a refusal names works."""

import json
import re
from dataclasses import replace

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box

from distreplay import Episode, ReplayBuffer
from distreplay.cli import data
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset, write_dataset
from distreplay.runtime import launch
from distreplay.runtime.demos import add_demos
from tests.support.cli import run_cli
from tests.support.envs.goals import Reach
from tests.support.envs.shaped import PAIR, SPACES, Shaped
from tests.support.runs import train
from tests.test_docs import blocks

HERE = "tests.datasets.test_task_fit"
SHAPED = "env.id=tests.support.envs.shaped:Shaped"
REACH = "env.id=tests.support.envs.goals:Reach"
HINDSIGHT = "replay.hindsight={}"
COSTLY = "{name: tests.support.envs.goals:Changed, args: {cost: 0.1}}"
SHIFT = np.array([1, 2, 1, 1])  # for `reaching`: 1 more than the function gives, at each step
CLIPPED = "env.wrappers=[{name: gymnasium.wrappers:ClipReward, args: {min_reward: 0, max_reward: 2}}]"


class Tipping(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 1, *rest


def of_everything(obs, action, next_obs, reward, info):
    return obs[0] + 2 * action[1] + 3 * next_obs[1] + 4 * reward + 5 * info["step"]


def of_the_state(obs, action, next_obs, reward, info):
    return np.ravel(next_obs)[0]


def of_a_rare_entry(obs, action, next_obs, reward, info):
    return info.get("crashed", 0)


def of_b(obs, action, next_obs, reward, info):
    return next_obs["b"][0]


def doubled(obs, action, next_obs, reward, info):
    return 2 * reward


def of_the_goal(obs, action, next_obs, reward, info):
    return next_obs["achieved_goal"][0]


def of_the_terms(obs, action, next_obs, reward, info):
    return sum(value for name, value in info.items() if name.startswith("reward_"))


def guarded(obs, action, next_obs, reward, info):
    try:
        return info["bonus"]
    except Exception:
        return 0


def of_text_and_flag(obs, action, next_obs, reward, info):
    return (info.get("phase") == "grasp") + 2 * (info.get("held") is True)


def clipping():
    """Its wrapper changes no reward of the first episode."""
    return gymnasium.wrappers.ClipReward(Shaped(), 0, 9)


def wild(env):
    return lambda obs: np.array([6, 0.5])


def words(overrides):
    return re.split(r" +(?=[\w.]+=)", overrides.strip())


def stored(path, overrides=""):
    """The episodes that a run's buffer gets of a dataset."""
    config = load_config("pendulum_sac", words(f"{SHAPED} replay.capacity=999 demos.path={path} {overrides}"))
    setup = launch.check(config.resolved()).setup
    spec = setup.replay.spec
    replay = ReplayBuffer(spec.obs, spec.action, 999, frame_stack=setup.env.stacks, storage=config.replay.storage)
    add_demos(replace(config.demos, share=0), replay, setup)
    return list(replay.episodes())


def refusal(path, overrides=""):
    with pytest.raises(InputError) as caught:
        stored(path, overrides)
    return str(caught.value)


def collected(path, overrides=""):
    data.collect("pendulum_sac", path, words(f"{SHAPED} {overrides}"), policy="random", episodes=2)
    return path


def written(path, obs=PAIR, action=PAIR, **last):
    """Two episodes of three steps, with the least value of each space, but for the `last` rows of the second."""

    def rows(space, count, name):
        low = np.full((), space.start) if isinstance(space, gymnasium.spaces.Discrete) else space.low.clip(-1e3)
        return [np.array([low] * count), np.array([*[low] * (count - 1), low * 0 + last.get(name, low)])]

    pairs = zip(rows(obs, 4, "seen"), rows(action, 3, "taken"), strict=True)
    episodes = [Episode(obs=seen, action=taken, reward=np.ones(3), terminated=False) for seen, taken in pairs]
    write_dataset(path, episodes, obs, action)
    return path


def edit(path, name, row, value):
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        file[f"episode_1/{name}"][row] = value


def test_actions_out_of_bounds_are_refused_or_clipped(tmp_path):
    message = refusal(path := written(tmp_path / "wild", taken=[0, 3]))
    assert re.search(r"episode 1 of .*: action\[1\] is 3 at step 2, and its bounds are \[-1, 1\]", message)
    assert "demos.actions=clip" in message and stored(path, "demos.actions=clip")[1].action[2].tolist() == [0, 1]
    assert stored(written(tmp_path / "rounded", taken=1.0005))[1].action[2].tolist() == [1, 1]

    fit = "fit-prior", path, "--updates=1", "--out", tmp_path / "prior"
    assert re.search(r"Episode 1 .* is 3 at step 2.*--clip", run_cli(*fit).stderr)
    assert run_cli(*fit, "--clip").returncode == 0


def test_collect_clips_a_policys_actions(tmp_path, caplog):
    data.collect("pendulum_sac", tmp_path / "data", [SHAPED], policy=f"{HERE}:wild", episodes=1)
    assert stored(tmp_path / "data")[0].action.tolist() == [[1, 0.5]] * 5
    assert caplog.text.count("It is clipped") == 1


def test_actions_with_other_bounds_are_refused_or_mapped(tmp_path):
    message = refusal(path := written(tmp_path / "torques", action=Box(-6, 6, (2,)), taken=3))
    assert re.search(r"episode 0 .* is -6 at step 0.* in \[-6, 6\], and the env in \[-1, 1\].*actions=rescale", message)
    assert stored(path, "demos.actions=rescale")[1].action[:, 0].tolist() == [-1, -1, 0.5]

    wide = "env.kwargs.action=wide"
    assert "in [-1, 1], and the env in [-2, 2]" in refusal(path := written(tmp_path / "unit", taken=0.5), wide)
    assert stored(path, f"{wide} demos.actions=rescale")[1].action[:, 0].tolist() == [-2, -2, 1]
    assert stored(path, f"{wide} demos.actions=clip")[1].action[:, 0].tolist() == [-1, -1, 0.5]


def test_choices_with_another_start_or_out_of_range(tmp_path):
    path = written(tmp_path / "data", action=SPACES["three_from_one"], taken=3)
    assert re.search(r"episode 1 .* is 3 at step 2.*actions=rescale", refusal(path, "env.kwargs.action=three"))
    assert stored(path, "env.kwargs.action=three demos.actions=rescale")[1].action.tolist() == [0, 0, 2]
    assert "is 3 at step 2" in refusal(path, "env.kwargs.action=three demos.actions=clip")
    assert "rescale" not in refusal(path, "env.kwargs.action=four")
    assert "cannot map" in refusal(path, "env.kwargs.action=four demos.actions=rescale")


def test_observations_in_other_units(tmp_path):
    message = refusal(path := written(tmp_path / "degrees", seen=57))
    assert re.search(r"episode 1 .*obs\[0\] is 57 at step 3, and its bounds are \[-1, 1\].*demos.obs=keep", message)
    assert stored(path, "demos.obs=keep")[1].obs[3, 0] == 57
    assert stored(written(tmp_path / "loose", seen=2.5))[1].obs[3, 0] == 2.5

    assert "demos.obs=rescale" in refusal(
        path := written(tmp_path / "unit", SPACES["floats"], seen=0.2), "env.kwargs.obs=bytes"
    )
    assert stored(path, "env.kwargs.obs=bytes demos.obs=rescale")[1].obs[:, 0, 0, 0].tolist() == [0, 0, 0, 51]
    dark = written(tmp_path / "dark", SPACES["floats_255"], seen=0.2)
    assert re.search(r"episode 1 .*within \[0, 1\]", refusal(dark, "env.kwargs.obs=floats_255"))
    assert "within [0, 1]" in refusal(dark, "env.kwargs.obs=bytes")


def test_other_dtypes_and_open_bounds_are_taken(tmp_path):
    path = written(tmp_path / "data", seen=0.5, taken=0.25)
    episode = stored(path, "env.kwargs.obs=open env.kwargs.action=double")[1]
    assert (episode.obs[3, 0], episode.action[2, 0], episode.action.dtype) == (0.5, 0.25, np.float64)


def test_the_manuals_function_maps_episodes_and_leaves_some_out(tmp_path, monkeypatch):
    (tmp_path / "manuals_map.py").write_text(*blocks("docs/datasets.md", "python"))
    monkeypatch.syspath_prepend(tmp_path)
    degrees = gymnasium.spaces.Dict(angles=Box(-180, 180, (2,)))
    episode = Episode(obs={"angles": np.full((4, 2), 45)}, action=np.zeros((3, 2)), reward=np.ones(3), terminated=True)
    write_dataset(path := tmp_path / "data", [episode, replace(episode, reward=[1, np.nan, 1])], degrees, PAIR)
    assert "demos.map" in refusal(path)
    (mapped,) = stored(path, "demos.map=manuals_map:in_radians")
    assert mapped.obs == pytest.approx(np.pi / 4)
    assert "episode 0" in refusal(written(tmp_path / "plain"), "demos.map=manuals_map:in_radians")


@pytest.mark.parametrize("name", ["observations", "actions", "rewards"])
def test_nan_is_named(tmp_path, name):
    edit(path := written(tmp_path / "data"), name, 2, np.nan)
    assert re.search(r"episode 1 .* is nan at step 2.*demos.map", refusal(path))


@pytest.mark.parametrize(
    ("flags", "rows", "said", "parts"),
    [
        ("terminations", 1, "terminates", [([1, 2], True), ([4, 5], False)]),
        ("truncations", 1, "is truncated", [([1], False), ([4, 5], False)]),
        ("terminations", slice(1, 5), "terminates", [([1, 2], True)]),
    ],
)
def test_an_end_inside_an_episode_is_refused_or_split_at(tmp_path, flags, rows, said, parts):
    edit(path := collected(tmp_path / "data"), flags, rows, True)
    assert re.search(f"Episode 1 of .* {said} at step 1, .*demos.split=true", refusal(path))
    data.export(path, tmp_path / "split", split=True)
    for episodes in (stored(path, "demos.split=true"), list(read_dataset(tmp_path / "split"))):
        assert [(episode.reward.tolist(), episode.terminated) for episode in episodes[1:]] == parts


@pytest.mark.parametrize("options", ["", "env.frame_stack=2"])
def test_demonstrations_get_the_reward_of_the_envs_steps(tmp_path, options):
    own = f"{options} env.reward={HERE}:of_everything"
    paid = [episode.reward for episode in read_dataset(collected(tmp_path / "own", own))]
    for path in (collected(tmp_path / "plain", options), tmp_path / "own"):
        np.testing.assert_allclose([episode.reward for episode in stored(path, own)], paid, rtol=1e-6)


def test_rewards_that_cannot_be_worked_out_are_refused(tmp_path):
    plain = collected(tmp_path / "plain")
    message = refusal(plain, f"env.reward={HERE}:of_a_rare_entry")
    assert re.search(r"episode 0 .*needs info\['crashed'\] at step 0.*demos.reward=dataset", message)
    assert stored(plain, f"env.reward={HERE}:of_a_rare_entry demos.reward=dataset")[0].reward[4] == 5

    other = collected(tmp_path / "other", f"env.reward={HERE}:doubled")
    assert "those of env.reward=" in refusal(other)
    assert "needs the env's own reward" in refusal(other, f"env.reward={HERE}:of_everything")
    episode = stored(other, f"env.reward={HERE}:of_the_state")[0]
    assert np.array_equal(episode.reward, episode.obs[1:, 0])

    for name, options, cause in [
        ("repeated", "env.action_repeat=2", "summed over the 2 steps"),
        ("grey", "env.kwargs.obs=bytes env.grayscale=true", "needs obs as the env gives it"),
    ]:
        assert cause in refusal(collected(tmp_path / name, options), f"{options} env.reward={HERE}:of_the_state")


def test_demonstrations_follow_an_edit_of_the_reward_function(tmp_path, monkeypatch):
    path = collected(tmp_path / "data", options := f"env.reward={HERE}:of_the_state")
    monkeypatch.setattr(f"{HERE}.of_the_state", lambda obs, action, next_obs, reward, info: next_obs[1])
    episode = stored(path, options)[0]
    assert np.array_equal(episode.reward, episode.obs[1:, 1])


@pytest.mark.parametrize("function", ["of_the_terms", "guarded"])
def test_an_info_that_was_not_kept_does_not_pass_for_an_empty_one(tmp_path, function):
    assert "which the dataset lacks" in refusal(written(tmp_path / "data"), f"env.reward={HERE}:{function}")


def test_the_reward_function_gets_text_and_flags_as_python_has_them(tmp_path):
    with h5py.File((path := written(tmp_path / "data")) / "data/main_data.hdf5", "a") as file:
        for episode in file.values():
            infos = episode.require_group("infos")
            infos["phase"] = ["reach", "reach", "grasp", "grasp"]
            infos["held"] = [False, False, False, True]
    assert stored(path, f"env.reward={HERE}:of_text_and_flag")[0].reward.tolist() == [0, 1, 3]


def test_reward_wrappers_count_in_a_factory_and_in_minaris_env_spec(tmp_path):
    def recorded_under(name, **kwargs):
        file = written(tmp_path / f"{name}{len(kwargs)}") / "data/metadata.json"
        wrapper = gymnasium.envs.registration.WrapperSpec(name, f"gymnasium.wrappers:{name}", kwargs)
        spec = gymnasium.envs.registration.EnvSpec("Shaped-v0", "absent:Shaped", additional_wrappers=(wrapper,))
        file.write_text(json.dumps(json.loads(file.read_text()) | {"env_spec": spec.to_json()}))
        return file.parent.parent

    factory = f"env.id={HERE}:clipping"
    assert "does not say" in refusal(written(tmp_path / "plain"), f"{factory} workers.count=0")
    clipped = recorded_under("ClipReward", min_reward=0, max_reward=9)
    assert len(stored(clipped, factory)) == len(stored(recorded_under("RecordEpisodeStatistics"))) == 2
    for path, options in [(clipped, ""), (clipped, CLIPPED), (recorded_under("NormalizeObservation"), "")]:
        assert re.search(r"was recorded under (Clip|Normalize).*demos.same_task=true", refusal(path, options))


def test_a_runs_steps_and_their_export_keep_the_reward_that_they_got(tmp_path):
    options = f"env.reward={HERE}:doubled env.kwargs.stray=50 env.action_repeat=2"
    train(tmp_path / "run", f"{SHAPED} {options} run.env_steps=6 eval.episodes=1")
    data.export(tmp_path / "run", tmp_path / "data")
    for path in (tmp_path / "run", tmp_path / "data", collected(tmp_path / "collected", options)):
        assert stored(path, options)[0].reward.tolist() == [6, 14, 10]


@pytest.mark.parametrize(
    "options", ["env.action_repeat=2", f"env.wrappers=[{HERE}:Tipping]", f"{CLIPPED} workers.count=0"]
)
def test_steps_of_other_timing_or_wrappers_need_the_users_word(tmp_path, options):
    for path, run_with, cause in [
        (collected(tmp_path / "plain"), options, "was recorded with"),
        (collected(tmp_path / "changed", options.removesuffix(" workers.count=0")), "", "was recorded with"),
        (written(tmp_path / "unknown"), options, "does not say"),
    ]:
        assert re.search(f"{cause}.*demos.same_task=true", refusal(path, run_with))
        assert len(stored(path, f"{run_with} demos.same_task=true")) == 2


def test_a_dataset_holds_no_argument_of_the_env(tmp_path):
    collected(tmp_path / "data", "env.kwargs.stray=1.23456")
    assert "23456" not in (tmp_path / "data/data/metadata.json").read_text()


def test_the_steps_of_a_run_with_a_learned_reward_come_with_the_envs(tmp_path):
    episode = replace(next(iter(read_dataset(written(tmp_path / "plain")))), extra={"env_reward": [7, 8, 9]})
    write_dataset(tmp_path / "data", [episode], PAIR, PAIR)
    assert stored(tmp_path / "data")[0].reward.tolist() == [7, 8, 9]
    assert stored(tmp_path / "data", "demos.reward=dataset")[0].reward.tolist() == [1, 1, 1]


def test_the_reward_function_gets_no_mask_and_any_dropped_leaf(tmp_path):
    options = f"env.kwargs.obs=ab env.reward={HERE}:of_b replay.storage.b=drop"
    path = collected(tmp_path / "data", "env.kwargs.obs=ab")
    assert np.array_equal(stored(path, options)[0].reward, next(iter(read_dataset(path))).obs["b"][1:, 0])
    taxi = "env.id=Taxi-v4 env.max_episode_steps=3"
    episode = stored(collected(tmp_path / "taxi", taxi), f"{taxi} env.reward={HERE}:of_the_state")[0]
    assert np.array_equal(episode.reward, episode.obs["obs"][1:])


def reaching(path, add=0.0, steps=4):
    """An episode that is at its goal after its third step, with the env's rewards plus `add`."""
    achieved = np.float32([[0, 0], [0.2, 0], [0.95, 0], [1, 0], [0.5, 0]])[: steps + 1]
    achieved[2, 0] = np.nextafter(np.float32(0.95), np.float32(1))  # within the radius only by rounding
    obs = {"achieved_goal": achieved, "desired_goal": np.tile(np.float32([1, 0]), (steps + 1, 1))}
    reward = np.array([-1, -1, 0, -1])[:steps] + add
    env = Reach()
    episode = Episode(obs=obs, action=np.zeros((steps, 2)), reward=reward, terminated=False)
    write_dataset(path, [episode], env.observation_space, env.action_space)
    return path


@pytest.mark.parametrize("options", [REACH, f"{REACH} {HINDSIGHT}", f"{REACH} {HINDSIGHT} workers.count=0"])
def test_rewards_are_compared_with_a_goal_envs_function(tmp_path, options):
    assert stored(reaching(tmp_path / "right"), options)[0].reward.tolist() == [-1, -1, 0, -1]
    message = refusal(path := reaching(tmp_path / "shifted", add=1), options)
    assert re.search(r"episode 0 .*reward is 0 at step 0, but the env's compute_reward gives -1.*reward=env", message)
    assert stored(path, f"{options} demos.reward=env")[0].reward[[0, 2, 3]].tolist() == [-1, 0, -1]


def test_a_goal_envs_rewards_are_checked_only_where_they_count(tmp_path):
    path = reaching(tmp_path / "shifted", add=1)
    assert "compute_reward gives -1" in refusal(path, f"{REACH} env.reward={HERE}:doubled")
    assert stored(path, f"{REACH} env.reward={HERE}:of_the_goal")[0].reward[0] == pytest.approx(0.2)
    assert stored(path, f"{REACH} replay.hindsight.recompute=true")
    scaled = f"{REACH} env.kwargs.scale=3"
    assert stored(collected(tmp_path / "own", scaled), scaled)[0].reward[0] == -3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shift_of_the_rewards_does_not_pass_for_a_residual(tmp_path, workers):
    options = f"{REACH} replay.hindsight.residual=true workers.count={workers}"
    assert stored(reaching(tmp_path / "crash", add=np.array([0, -5, 0, 0])), options)[0].reward[1] == -6
    message = refusal(path := reaching(tmp_path / "shifted", add=SHIFT), options)
    assert re.search(r"episode 0 .*reward is 0 at step 0, but .* gives -1.*demos.reward=env", message)
    assert stored(path, f"{options} demos.reward=env")[0].reward[0] == -1


def test_residuals_like_the_envs_own_are_taken(tmp_path):
    options = f"{REACH} replay.hindsight.residual=true env.wrappers=[{COSTLY}] demos.same_task=true"
    assert stored(reaching(tmp_path / "costly", add=-np.arange(1, 5) / 100), options)
    assert "The env's differ by" in refusal(reaching(tmp_path / "shifted", add=SHIFT), options)


def test_a_function_that_the_env_does_not_pay_by_judges_nothing(tmp_path):
    path, options = reaching(tmp_path / "data", add=np.array([-2, -2, 0, -2])), f"{REACH} env.kwargs.scale=3"
    assert stored(path, options)[0].reward.tolist() == [-3, -3, 0, -3]
    assert "its steps get other rewards" in refusal(path, f"{options} demos.reward=env")


@pytest.mark.parametrize("steps", [3, 4])
def test_an_episode_that_the_env_would_have_ended_is_refused_or_ended(tmp_path, steps):
    path, options = reaching(tmp_path / "data", steps=steps), f"{REACH} env.kwargs.says_ends=true"
    assert re.search(r"not terminated at step 2, .*compute_terminated.*demos.reward=env", refusal(path, options))
    (episode,) = stored(path, f"{options} demos.reward=env")
    assert episode.terminated and len(episode) <= 3 and episode.reward[-1] == 0
