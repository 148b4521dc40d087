import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch

from distreplay.cli.data import collect, fit_reward
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset
from distreplay.rewards.fit import _calibrate
from distreplay.rewards.labeller import Labeller
from distreplay.rewards.videos import read_videos
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.runs import ODD, events, settings, started, summary, train, wait_for


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    collect("pixels_drq", folder / "videos", policy="dot", episodes=6, videos="gif")
    collect("pixels_drq", folder / "set", ["env.frame_stack=2"], policy="dot", episodes=6)
    fit_reward(folder / "videos", folder / "tcc", size="32", updates=5)
    fit_reward(folder / "set", folder / "classifier", objective="classifier", size="24x32", updates=5)
    return folder


def assert_labelled(run, model, kind, steps):
    """The dot's observation is its rendered frame, so each stored reward can be worked out again."""
    episodes, label = list(read_dataset(run)), Labeller.load(model, kind=kind)
    assert sum(map(len, episodes)) == steps
    for episode in episodes:
        assert set(episode.extra) == {"env_reward"} and (episode.extra["env_reward"] < 0).all()
        episode.extra["frame"] = (episode.obs["obs"] if kind == "subgoal" else episode.obs)[1:]
        again = label(episode)
        assert np.allclose(episode.reward, again.reward, atol=1e-4)
        assert kind != "subgoal" or (episode.obs["subgoal"][:-1] == again.extra["subgoal"]).all()


@pytest.mark.parametrize(("kind", "model"), [("goal", "tcc"), ("subgoal", "tcc"), ("classifier", "classifier")])
def test_every_step_of_a_run_is_labelled_and_the_run_keeps_its_model(kind, model, fitted, tmp_path):
    copy, run = shutil.copy(fitted / model, tmp_path), tmp_path / "run"
    options = f"reward.path={copy} reward.kind={kind} workers.piece_steps=7 run.log_seconds=0.01 run.env_steps=250"
    assert train(run, options, "video_reward") == 0
    os.unlink(copy)
    assert launch.resume(run, ["run.env_steps=333"]) == 0
    assert_labelled(run, fitted / model, kind, 333)
    assert {"reward/learned", "reward/env", "reward/correlation"} <= set(events(run).Tags()["scalars"])
    assert (fitted / f"{model}.png").read_bytes().startswith(b"\x89PNG")
    if kind == "subgoal":
        assert json.loads(run_cli("eval", run).stdout)["eval_return"] < 0


def test_a_pool_on_ray_labels_every_step_though_a_labeller_is_killed(fitted, tmp_path):
    options = f"reward.path={fitted / 'tcc'} reward.actors=2 run.env_steps=2010 learner.updates_per_step=0.1"
    with started("train", "video_reward", *settings(tmp_path, f"{options} eval.video=false")) as process:
        wait_for((tmp_path / "eval.csv").exists)
        os.kill(json.loads((tmp_path / "actors.json").read_text())["labeller 0"]["pid"], signal.SIGKILL)
        output = process.communicate(timeout=400)[0]
    assert process.returncode == 0 and summary(tmp_path)["restarts_by_role"] == {"labeller": 1}, output
    assert_labelled(tmp_path, fitted / "tcc", "goal", 2010)


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("pendulum_sac", ODD, "Odd-v0 has no rgb_array render mode"),
        ("video_reward", "reward.kind=classifier", "--objective tcc"),
        ("video_reward", "reward.kind=subgoal reward.actors=1", "cannot label subgoals"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(preset, overrides, message, fitted, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, f"reward.path={fitted / 'tcc'} {overrides}", preset)


def test_calibration_scales_the_logits_and_centres_the_embeddings(fitted):
    videos = read_videos(fitted / "videos", (8, 8))
    with torch.no_grad():
        net = torch.nn.Sequential(torch.nn.Linear(1, 1))
        net[0].weight.fill_(-1), net[0].bias.fill_(-20)

        def embed(frames):
            return net(torch.tensor([[frame.mean()] for frame in frames], dtype=torch.float32)).numpy()

        before = embed(videos[0].frames)
        _calibrate(net, videos, "classifier", embed)
        assert embed([video.frames[0] for video in videos]).mean() == pytest.approx(-3)
        assert np.ptp(embed(videos[0].frames) / before) < 1e-5
        _calibrate(net, videos, "tcc", embed)
        assert abs(np.concatenate([embed(video.frames) for video in videos]).mean()) < 1e-5
