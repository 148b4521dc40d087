"""ManiSkill's adapter, on the stand-in. test_real_maniskill.py has the real one."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from distreplay.core.errors import InputError
from distreplay.envs.simulators.maniskill import ManiSkill
from tests.support.fake_cuda import fake_cuda
from tests.support.runs import scores, train
from tests.support.simulators import maniskill_steps, played, setup_of, stand_ins

SLIDE = "env.id=maniskill:Slide-v1 workers.envs=3"


@pytest.fixture(autouse=True)
def registration():
    with stand_ins():
        from mani_skill.utils import registration

        yield registration


@pytest.mark.parametrize(("obs_mode", "limit"), [("state", None), ("rgb", 4), ("state", 9)])
def test_on_a_cpu_the_stored_steps_are_those_of_a_plain_loop_over_each_env(registration, obs_mode, limit):
    play = played(f"{SLIDE} env.kwargs.obs_mode={obs_mode} env.max_episode_steps={limit or 'null'}", 120)
    assert all(scene.is_closed for scene in registration.scenes)
    assert play.stored == maniskill_steps(partial(registration.make, "Slide-v1", obs_mode=obs_mode), play, limit or 6)
    assert play.outcomes["length"].max() == (limit or 6)
    assert 0 < play.outcomes["success"].sum() == sum(step.terminated for step in play.stored) < len(play.outcomes)


def test_on_a_gpu_one_scene_has_all_envs_and_a_partial_reset_disturbs_no_other(registration):
    with fake_cuda():
        play = played(f"{SLIDE} workers.device=cuda", 90)
    assert [(scene.num_envs, scene.device.type) for scene in registration.scenes] == [(1, "cuda"), (3, "cuda")]
    assert len(play.stored) == 90 and (play.ended.any(1) & ~play.ended.all(1)).sum() > 2
    for step in play.stored:
        assert step.next_obs == pytest.approx([step.obs[0] + step.action[0] / 2, step.obs[1] + 1], abs=1e-6)
        assert (step.reward, step.terminated) == (step.next_obs[0], step.next_obs[0] > 0.8)


def test_with_terminations_ignored_only_time_ends_an_episode():
    play = played(f"{SLIDE} workers.envs=1 env.kwargs.ignore_terminations=true env.success=any", 120)
    assert not any(step.terminated for step in play.stored)
    assert set(play.outcomes["length"]) == {6} and 0 < play.outcomes["success"].mean() < 1


def test_only_the_scenes_that_are_drawn_have_a_renderer(registration):
    with closing(ManiSkill("Slide-v1", 3, render_mode="rgb_array", rendered=2)) as env:
        env.reset(seed=0)
        assert env.render().shape == (2, 16, 16, 3)
    assert [scene.render_backend for scene in registration.scenes] == ["cpu", "cpu", "none"]


def test_pixels_show_an_episodes_last_state():
    for step in played(f"{SLIDE} env.pixels=true", 30).stored:
        assert step.next_obs[0] == int(torch.tensor(128 + 20 * np.float32(step.reward)))


def test_a_run_trains_and_scores_success(tmp_path):
    assert train(tmp_path / "run", f"{SLIDE} run.stop_metric=success run.track=[elapsed_steps]") == 0
    assert all(0 <= float(line["eval_success"]) <= 1 for line in scores(tmp_path / "run"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.id=maniskill:Slid-v1", "not one of the tasks of ManiSkill. Did you mean Slide-v1"),
        ("env.id=maniskill:", "not one of the tasks of ManiSkill"),
        ("env.id=maniskill:SlideYCB-v1", "lacks assets.*download_asset SlideYCB-v1"),
        ("env.kwargs.obs_mode=sound", "cannot build Slide-v1.*Unsupported obs mode: sound"),
        ("env.kwargs.colour=red", "cannot build Slide-v1.*colour"),
        ("env.kwargs.num_envs=4", "set by the run"),
        ("env.kwargs.sim_backend=gpu", "has no GPU. Set workers.device=cuda"),
        ("env.kwargs.ignore_terminations=never", "must be true or false"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        setup_of(f"{SLIDE} {overrides}")


def test_envs_that_were_meant_for_a_gpu_are_not_built_one_by_one():
    with pytest.raises(InputError, match="1,024 envs one by one"):
        ManiSkill("Slide-v1", 1024)
    ManiSkill("Slide-v1", 65, sim_backend="cpu").close()
