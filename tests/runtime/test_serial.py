"""Whole runs in one process."""

import signal
import time

import numpy as np
import pytest

from distreplay import ReplayBuffer, load_policy
from distreplay.acting.torch_actor import TorchActor
from distreplay.collecting.random_actions import epsilons
from distreplay.collecting.settings import WorkerSettings
from distreplay.config.presets import presets
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError, RunError
from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from tests.support.buffers import content
from tests.support.runs import ODD, events, files, newest, scores, summary, train


def test_a_run_repeats_bit_for_bit_with_a_stream_for_each_env(tmp_path):
    def run(name, seed):
        options = f"{ODD} workers.count=4 workers.envs=2 replay.shards=2 replay.priority.alpha=0.6 run.seed={seed}"
        assert train(tmp_path / name, f"{options} run.log_seconds={0.001 if name == 'a' else 9}") == 0
        saved = newest(tmp_path / name)
        digests = [content(ReplayBuffer.load(saved.folder))]
        digests += [store["priorities"]["main"]["sha256"] for store in saved.replay.stores]
        return digests, {name: array.tobytes() for name, array in saved.learner().arrays.items()}

    first = run("a", 3)
    assert first == run("b", 3) and first[0] != run("c", 4)[0]
    episodes = list(read_dataset(tmp_path / "a"))
    assert len({episode.obs[0, 0] for episode in episodes}) == len(episodes) >= 30
    assert all(episode.obs[:, 1].tolist() == list(range(len(episode) + 1)) for episode in episodes)


def test_what_a_run_leaves(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("distreplay.runtime.driver.coordinator.CHECK_SECONDS", 0.01)  # it may end within one
    folder = tmp_path / "mes expériences"
    config = load_config("bitflip_her", ["env.kwargs.bits=4", "run.env_steps=3000", "runtime.mode=serial"])
    more = {"dir": folder, "stop_at": None, "log_seconds": 0.01}
    assert launch.train(config.with_settings(run=more, eval={"every_steps": 1000})) == 0
    assert f"--logdir '{folder}'" in capsys.readouterr().out
    done = summary(folder)
    assert (done["env_steps"], done["updates"], done["replay_size"], done["restarts"]) == (3000, 500, 3000, 0)
    assert done["eval_success"] > 0.9 and done["seconds"] > 0 and done["updates_per_second"] > 0
    assert [row["env_steps"] for row in scores(folder)] == ["1000", "2000", "3000"]
    assert load_config(folder / "config.yaml").replay.priority.beta_steps == 3000
    board = events(folder)
    assert [point.step for point in board.Scalars("eval/success")] == [1000, 2000, 3000]
    wanted = (
        "train/return train/success loss/critic agent/q rate/env_steps_per_second rate/updates_per_second "
        "shard_1/size shard_1/priority_mass replay/sample_age replay/stale_updates workers/policy_lag "
        "wait/learner_for_workers wait/workers_for_learner run/restarts run/lost_steps"
    )
    assert set(wanted.split()) <= set(board.Tags()["scalars"])
    assert board.Tags()["histograms"] == ["replay/priorities"]
    flip_third = {"observation": np.int8([0, 0, 0, 0]), "desired_goal": np.int8([0, 0, 1, 0])}
    assert load_policy(folder)(flip_third) == 2


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("cartpole_dqn", ""),
        ("pendulum_td3", "replay.reward_clip.low=-2 agent.grad_clip=1 agent.augment=[{name: scale}, {name: noise}]"),
        ("pendulum_sunrise", ""),
        ("fetch_reach_her", "replay.storage.observation=float32 replay.info=[is_success]"),
        ("maze_sil", "eval.max_steps=20"),
        ("maze_her", "eval.max_steps=20 env.max_episode_steps=50"),
        ("pixels_dqn", "env.frame_stack=2 env.grayscale=true env.resize=[24,28]"),
        ("pixels_ksl", "env.frame_stack=3 workers.piece_steps=7 replay.priority.alpha=0.5"),
        ("pixels_her", "env.frame_stack=2"),
        ("atari_apex", "workers.envs=1 eval.max_steps=20"),
        ("pendulum_sac", "env.id=tests.support.envs.odd:Odd-v0 env.frame_stack=2 learner.updates_per_step=null"),
        ("bitflip_her", "env.id=tests.support.envs.odd:ScaledBits-v0 replay.hindsight.recompute=true"),
        ("bitflip_her", "env.id=tests.support.envs.odd:Meddling-v0 workers.envs=1"),
    ],
)
def test_options_combine_in_a_run_that_resumes(preset, overrides, tmp_path):
    assert train(tmp_path, overrides, preset) == 0
    first = summary(tmp_path)["updates"]
    assert launch.resume(tmp_path, ["run.env_steps=400"]) == 0
    done = summary(tmp_path)
    assert done["env_steps"] == done["replay_size"] == 400 and done["updates"] > first > 0


def test_pixel_runs_show_augmented_frames_and_a_clip(tmp_path):
    train(tmp_path, "run.log_seconds=0.01", "pixels_drq")
    board = events(tmp_path)
    assert board.Images("learner/augmented")[0].encoded_image_string.startswith(b"\x89PNG")
    assert board.Images("eval/episode")[0].encoded_image_string.startswith(b"GIF")


@pytest.mark.parametrize("preset", [name for name in presets() if "data/" not in str(load_config(name))])
def test_presets_pass_the_checks(preset):
    try:
        needs = launch.check(load_config(preset, ["replay.capacity=10_000"]).resolved())
    except InputError as error:
        if "OSMesa" in str(error):
            pytest.skip("no renderer for MuJoCo")
        raise
    assert needs.cpus >= 4


@pytest.mark.parametrize("length", [1, 700, -1])
def test_the_ratio_holds_whatever_the_episodes_length(length, tmp_path):
    options = "run.env_steps=1500 learner.slack=1 workers.piece_steps=600 eval.max_steps=5 learner.updates_per_step=0.1"
    train(tmp_path, f"{ODD} env.kwargs.length={length} {options}")
    assert summary(tmp_path)["updates"] == 145


def test_the_ladder_is_dealt_across_the_workers():
    settings = WorkerSettings(count=2, envs=4, epsilon=0.4)
    assert np.allclose(epsilons(settings, 0, 0), 0.4 ** np.array([1, 3, 5, 7]))
    assert np.allclose(epsilons(settings, 1, 0), 0.4 ** np.array([2, 4, 6, 8]))


@pytest.mark.parametrize(
    ("preset", "options", "first", "last"),
    [
        ("pendulum_sac", "epsilon=0.1", 0.1, 0.1),
        ("cartpole_dqn", "epsilon=0.4", 0.4, 0.4),
        ("cartpole_dqn", "epsilon=null", 1, 0.05),
        ("pendulum_sac", "epsilon=0.1 epsilon_final=0.02", 0.1, 0.02),
        ("pendulum_sac", "epsilon=0.01 epsilon_steps=5", 0.01, 0.01),
        ("pendulum_sac", "epsilon=0.1 epsilon_start=1", 1, 0.05),
    ],
)
def test_a_lone_env_keeps_the_epsilon_that_is_set(preset, options, first, last):
    workers = load_config(preset, [f"workers.{text}" for text in ("envs=1", *options.split())]).resolved().workers
    assert [epsilons(workers, 0, step)[0] for step in (0, 10**9)] == pytest.approx([first, last])


def test_a_lone_env_keeps_the_epsilon_that_a_resume_sets(tmp_path):
    train(tmp_path, "workers.envs=1 workers.epsilon=0.1 run.env_steps=20 eval.max_steps=1 run.log_seconds=1e-6")
    launch.resume(tmp_path, ["workers.epsilon=0.25", "run.env_steps=40"])
    rates = {point.step: point.value for point in events(tmp_path).Scalars("workers/epsilon")}
    assert {round(rate, 6) for step, rate in rates.items() if step < 20} <= {0.1} and rates[40] == 0.25


def test_workers_send_first_priorities(tmp_path):
    """With no update and γ = 0, |δ| is |reward − Q|, and Pendulum's rewards dwarf a new network's Q."""
    train(tmp_path, "replay.priority.alpha=1 replay.min_size=1000 replay.gamma=0", "pendulum_td3")
    replay = ReplayBuffer.load(newest(tmp_path).folder)
    assert np.corrcoef(replay.get_priorities(replay.keys()), -replay.get(replay.keys()).reward)[0, 1] > 0.9


def test_a_run_stops_at_its_score(tmp_path):
    assert train(tmp_path, "run.stop_at=-5000") == 0
    assert (summary(tmp_path)["status"], summary(tmp_path)["eval_at"]) == ("solved", 100)


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("cartpole_dqn", "env.id=CartPol-v1", "Did you mean CartPole"),
        ("cartpole_dqn", "env.id=Pendulum-v1", "needs only Discrete, Multi"),
        ("pendulum_sac", f"{ODD} env.kwargs.bound=.inf", "-inf to inf"),
        ("pendulum_sac", "replay.hindsight.strategy=final", "has no goals"),
        ("bitflip_her", "env.id=tests.support.envs.odd:ScaledBits-v0", "reward of -5.*gives -1"),
        ("fetch_reach_her", "replay.hindsight.mix.env=1", "no sample_goals"),
        ("maze_her", "replay.hindsight.mix.env=0.4", "add up to 1"),
        ("maze_her", "replay.capacity=1000", "600 steps.*holds 500"),
        ("pendulum_sac", "replay.capacity=1e12", r"needs 4\d TB"),
        ("pendulum_sac", "learner.device=cuda:99", "needs 100 GPU"),
        ("pendulum_sac", f"{ODD} replay.info=[price]", "'price'.*cost"),
        ("pendulum_sac", "run.stop_metric=success", "gives neither"),
        ("pendulum_sac", "workers.count=0", "demos.path"),
        ("pendulum_sac", "runtime.address=auto", "serial"),
        ("pendulum_sac", "demos.path=nowhere", "no dataset at"),
        ("pixels_ksl", "agent.window=21", "at most 20 steps"),
        ("pixels_drq", "agent.augment=[{name: wobble}]", "wobble"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(preset, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", overrides, preset)
    assert not (tmp_path / "run").exists()


def test_another_runs_folder_is_never_overwritten(tmp_path):
    train(tmp_path)
    before = files(tmp_path)
    with pytest.raises(InputError, match="holds another run"):
        train(tmp_path)
    with pytest.raises(InputError, match=r"cannot change run\.seed"):
        train(tmp_path, "run.seed=1", resume=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "(?s)Odd-v0.*Traceback.*odd.py.*gripper"), ("nan", r"Odd-v0.*NaN in obs at step 5")],
)
def test_an_env_fault_stops_the_run_and_keeps_what_was_sound(fault, message, tmp_path):
    with pytest.raises(RunError, match=message):
        train(tmp_path, f"{ODD} env.kwargs.fault={fault} env.kwargs.after=125")
    episodes = list(read_dataset(tmp_path))
    assert sum(map(len, episodes)) >= 200 and all(np.isfinite(episode.obs).all() for episode in episodes)
    assert summary(tmp_path)["status"] == "failed"
    assert summary(tmp_path)["env_steps"] == summary(tmp_path)["replay_size"]  # the episodes under way too


def test_any_error_in_the_learner_is_shown_after_a_save(tmp_path):
    with pytest.raises(RunError, match=r"(?s)The learner failed.*own_parts.py.*KeyError: 'late'") as caught:
        train(tmp_path, "agent.augment=[{name: tests.support.own_parts:fails_late}]")
    assert isinstance(caught.value.__cause__, KeyError)
    assert summary(tmp_path)["replay_size"] == summary(tmp_path)["env_steps"] > 100
    assert newest(tmp_path).learner().updates >= 10


def test_the_time_limit_stops_a_run_that_can_be_resumed(tmp_path, capsys):
    def slow(event):
        time.sleep(3 * (event["event"] == "eval"))

    assert train(tmp_path, "run.env_steps=1e7 run.max_seconds=3", callbacks=[slow]) == 75
    assert "distreplay resume" in capsys.readouterr().out
    assert summary(tmp_path)["status"] == "stopped" and newest(tmp_path)


def test_a_run_under_nohup_outlives_its_terminal(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(tmp_path, callbacks=[lambda event: signal.raise_signal(signal.SIGHUP)]) == 0
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("priorities", [False, True])
def test_a_worker_reads_the_critics_only_for_first_priorities(priorities, tmp_path, monkeypatch):
    loaded, load = [], TorchActor.load

    def noting(self, weights, *critics):
        if critics:  # which only a worker says
            loaded.append(any(name.startswith("critic.") for name in weights.arrays))
        load(self, weights, *critics)

    monkeypatch.setattr(TorchActor, "load", noting)
    train(tmp_path, f"{ODD} learner.slack=4" + " replay.priority.alpha=0.6" * priorities)
    assert len(loaded) > 1 and set(loaded) == {priorities}
    assert any(name.startswith("critic.") for name in load_policy(tmp_path).weights.arrays)
