"""Whatever `render` gives as a picture becomes one frame."""

import os

import numpy as np
import pytest
import torch
from PIL import Image

from distreplay.envs.rendering import as_frame
from tests.support.cli import run_cli
from tests.support.runs import command, events, settings, train

PICTURE = np.arange(8 * 6 * 3, dtype=np.uint8).reshape(8, 6, 3)
TWO = np.hstack([PICTURE, 255 - PICTURE])
CAMERAS = "env.id=tests.support.envs.camera:TwoCameras"


@pytest.mark.parametrize(
    ("drawn", "frame"),
    [
        ([PICTURE, 255 - PICTURE], TWO),
        ({"front": PICTURE / 255, "wrist": torch.tensor(255 - PICTURE)}, TWO),
        (np.stack([PICTURE, 255 - PICTURE]), TWO),
        ((PICTURE, PICTURE[:5]), np.hstack([PICTURE, PICTURE * (np.arange(8) < 5)[:, None, None]])),
        (torch.tensor(PICTURE[None]), PICTURE),
        (PICTURE.astype(np.float32), PICTURE),
        (PICTURE.astype(np.int64), PICTURE),
        (PICTURE.transpose(2, 0, 1), PICTURE),
        (np.dstack([PICTURE, PICTURE[..., 0]]), PICTURE),
        (PICTURE[..., 0], PICTURE[..., [0, 0, 0]]),
        (np.full((8, 6, 3), 1.01), np.full((8, 6, 3), 255)),
    ],
)
def test_a_picture_in_any_form_becomes_a_frame(drawn, frame):
    assert as_frame(drawn).dtype == np.uint8 and np.array_equal(as_frame(drawn), frame)


@pytest.mark.parametrize("drawn", [None, "text", [], [PICTURE, None], PICTURE * 9.0, PICTURE * np.nan, np.zeros(5)])
def test_what_is_no_picture_stays_as_it_is(drawn):
    assert as_frame(drawn) is drawn


@pytest.mark.parametrize("env", [CAMERAS, "env.id=tests.support.envs.camera:two_cameras env.vector=true"])
def test_two_cameras_make_one_video(env, tmp_path):
    run = tmp_path / "run"
    assert train(run, f"{env} run.env_steps=10 eval.video=true", "cartpole_dqn") == 0
    clip = events(run).Images("eval/episode")[0]
    assert (clip.height, clip.width) == (8, 16)
    assert run_cli("collect", run, "--episodes", 1, "--videos", "gif", "--out", tmp_path / "videos").returncode == 0
    first = np.array(Image.open(next((tmp_path / "videos").iterdir())).convert("RGB"))
    assert (first[:, :8] == 0).all() and (first[:, 8:] == 255).all()


def test_a_render_that_gives_no_picture_is_named_as_the_cause(tmp_path):
    refused = run_cli("check", "cartpole_dqn", *settings(tmp_path, f"{CAMERAS} env.kwargs.drawn=text eval.video=true"))
    assert "renders str" in refused.stderr and "install" not in refused.stderr


def test_init_needs_no_display_for_a_mujoco_env_that_draws_its_observations(tmp_path):
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    done = command("init", "tests.support.envs.mujoco_camera:Ball", "--out", tmp_path / "config.yaml", env=env)
    assert done.returncode == 0, done.stderr
    assert "name: drq" in (tmp_path / "config.yaml").read_text()
