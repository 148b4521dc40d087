"""ManiSkill itself, on its CPU backend. `make test-simulators` installs it."""

from functools import partial
from importlib.util import find_spec

import pytest

from distreplay.core.errors import InputError
from tests.support.runs import scores, train
from tests.support.simulators import maniskill_steps, played, setup_of

pytestmark = pytest.mark.skipif(not find_spec("mani_skill"), reason="`make test-simulators` runs it")


@pytest.mark.parametrize(
    ("task", "options", "limit"),
    [
        ("PushCube-v1", {}, 50),
        ("MS-CartpoleBalance-v1", {}, 1000),
        ("PickCube-v1", {"obs_mode": "state_dict", "control_mode": "pd_ee_delta_pos"}, 7),
    ],
)
def test_the_stored_steps_are_those_of_a_plain_loop(task, options, limit):
    options = {**options, "enhanced_determinism": True}  # or resets draw from torch's generator, in the envs' order
    kwargs = " ".join(f"env.kwargs.{name}={value}" for name, value in options.items())
    own_limit = f"env.max_episode_steps={limit if limit == 7 else 'null'}"
    play = played(f"env.id=maniskill:{task} {kwargs} {own_limit} workers.envs=2", 140)
    import gymnasium

    make = partial(gymnasium.make, task, num_envs=1, render_backend="none", **options)
    assert play.stored == maniskill_steps(lambda: make().unwrapped, play, limit)
    assert len(play.outcomes) >= 2 and any(step.terminated for step in play.stored) == (limit == 1000)


def test_two_robots_train_under_a_schedule_and_are_scored_on_success(tmp_path):
    task = "env.id=maniskill:TwoRobotPickCube-v1 env.max_episode_steps=10 run.stop_metric=success run.env_steps=100"
    assert train(tmp_path / "run", f"{task} env.schedule.robot_init_qpos_noise=0.1") == 0
    assert float(scores(tmp_path / "run")[-1]["eval_success"]) == 0


def test_a_camera_gives_frames_or_says_what_it_lacks():
    small = "env.kwargs.obs_mode=rgb env.kwargs.sensor_configs.width=32 env.kwargs.sensor_configs.height=32"
    try:
        setup = setup_of(f"env.id=maniskill:PushCube-v1 {small} eval.video=true")
    except InputError as error:
        assert "no Vulkan device" in str(error)
    else:
        assert setup.agent.obs.leaves["sensor_data/base_camera/rgb"].shape == (32, 32, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.id=maniskill:PushCub-v1", "Did you mean PushCube-v1"),
        ("env.id=maniskill:PushCube-v1 env.kwargs.control_mode=levitate", "cannot build PushCube-v1.*levitate"),
        ("env.id=maniskill:PushCube-v1 env.kwargs.colour=red", "cannot build PushCube-v1.*colour"),
        ("env.id=maniskill:AnymalC-Reach-v1", "lacks assets"),
    ],
)
def test_bad_settings_are_refused(overrides, message, monkeypatch):
    monkeypatch.delenv("MS_SKIP_ASSET_DOWNLOAD_PROMPT", raising=False)
    with pytest.raises(InputError, match=message):
        setup_of(overrides)
