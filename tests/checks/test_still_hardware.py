"""A run with no workers takes no trial step, and with outside actors alone it never resets its env either."""

import re

import numpy as np
import pytest

from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.datasets import write_dataset
from distreplay.replay.episode import Episode
from distreplay.runtime import launch
from tests.support.envs.glitching import MOVES, Robot
from tests.support.outside_runs import ROBOT
from tests.support.runs import train


def check(overrides):
    MOVES.clear()
    return launch.check(load_config(ROBOT, re.split(r" +(?=[\w.]+=)", overrides.strip())).resolved()).setup


@pytest.mark.parametrize(
    "options",
    [
        "",
        "env.kwargs.choices=3",
        "env.kwargs.choices=3 env.kwargs.masked=true",
        "env.kwargs.choices=3 env.action_mask=legal",
        "replay.hindsight.mix={rollout: 0.5, achieved: 0.25, env: 0.25} replay.info=[force]",
        "env.reward=tests.support.own_parts:step_count run.track=[force] run.stop_metric=success eval.video=true",
        "env.frame_stack=3 env.action_repeat=2 env.max_episode_steps=9",
        "env.pixels=true env.grayscale=true env.frame_stack=2",
        "env.pixels=true env.resize=[32,32] env.kwargs.blind=true",
        "agent.encoder.name=tests.support.own_parts:Encoder env.id=tests.support.envs.glitching:Glitch",
    ],
)
def test_no_option_moves_the_env_of_outside_actors(options):
    check(f"ingest.port=0 {options}")
    assert MOVES == []


def test_what_trial_steps_would_show_comes_from_the_spaces_and_the_config():
    info = "replay.info=[force,touch] ingest.info.touch={shape: [4], dtype: bool}"
    setup = check(f"ingest.port=0 env.pixels=true {info}")
    assert setup.agent.obs.leaves["observation"].shape == (48, 64, 3)
    assert setup.replay.frame_bytes == 48 * 64 * 3
    assert setup.replay.spec.info == {"force": ((), "float64"), "touch": ((4,), "bool")}
    masked = check("ingest.port=0 env.kwargs.choices=3 env.kwargs.masked=true")
    assert masked.agent.action.action_mask and not masked.may_lack_masks
    assert check("ingest.port=0 env.kwargs.choices=3").may_lack_masks


@pytest.mark.parametrize(
    ("options", "way_out"),
    [
        ("env.wrappers=[tests.support.envs.glitching:Peeking]", "tries to reset .* env.spaces"),
        ("env.pixels=true env.kwargs.blind=true", "Set env.resize"),
    ],
)
def test_what_needs_a_move_is_refused(options, way_out):
    with pytest.raises(InputError, match=way_out):
        check(f"ingest.port=0 {options}")
    assert MOVES == []


def test_an_offline_run_reads_the_demonstrations_and_not_the_env(tmp_path):
    pytest.importorskip("minari")
    env = Robot()
    obs = {key: np.zeros((4, 2), np.float32) for key in env.observation_space}
    info = {"touch": np.zeros((3, 4), bool)}
    episode = Episode(obs=obs, action=np.zeros((3, 2), np.float32), reward=np.zeros(3), terminated=False, info=info)
    write_dataset(tmp_path / "data", [episode], env.observation_space, env.action_space)
    setup = check(f"demos.path={tmp_path}/data replay.hindsight={{}} replay.info=[touch] run.stop_metric=success")
    assert setup.replay.spec.info == {"touch": ((4,), "bool")}
    assert MOVES == []


def test_an_offline_run_measures_the_frames_of_demonstrations_in_a_bucket(tmp_path):
    dot = {"env": {"id": "distreplay.envs.tasks.dot:Dot"}, "agent": {"name": "drq"}}
    uri = f"file://{tmp_path}/bucket/run"
    assert train(uri, "runtime.mode=serial run.env_steps=20 replay.min_size=100 eval.max_steps=2", dot) == 0
    in_bucket, in_folder = (
        launch.check(load_config(dot, ["workers.count=0", f"demos.path={path}"]).resolved()).setup.replay
        for path in (uri, tmp_path / "bucket/run")
    )
    assert in_bucket.measured == in_folder.measured < in_bucket.layout.frame_bytes
