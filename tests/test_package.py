"""The wheel, and the examples, from a folder outside the checkout."""

import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest

from distreplay import load_policy
from tests.support.cli import run_cli
from tests.support.runs import summary

ROOT = Path(__file__).parent.parent
# Importing one of these fails, as it would in an installation with no extras.
EXTRAS = "ale_py cv2 gymnasium_robotics h5py imageio matplotlib minari mujoco pyarrow pygame scipy stable_baselines3"


def test_the_wheel_trains_a_preset_to_its_score_with_no_extras(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site, names = tmp_path / "site", zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"distreplay"}
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run(install, check=True)
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({EXTRAS.split()}))\n")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True}
    subprocess.run([sys.executable, "-c", f"import distreplay; assert {str(site)!r} in distreplay.__file__"], **options)
    subprocess.run([site / "bin/distreplay", "train", "bitflip_her", "env.kwargs.bits=8"], **options)
    assert summary(tmp_path / "runs/bitflip_her")["status"] == "solved"


@pytest.mark.parametrize(("example", "more"), [("goal_env", []), ("own_agent", ["run.stop_at=-500"])])
def test_an_example_learns(example, more, tmp_path):
    result = run_cli("train", ROOT / "examples" / example / "config.yaml", "runtime.mode=serial", *more, cwd=tmp_path)
    assert result.returncode == 0 and summary(tmp_path / "runs/config")["status"] == "solved", result.stderr


def test_an_actor_with_a_state_learns_and_acts_alike_in_torch_and_onnx(tmp_path):
    config = ROOT / "examples/held_actions/config.yaml"
    run_cli("train", config, "runtime.mode=serial", "run.stop_at=-200", "run.dir=run", cwd=tmp_path)
    assert summary(tmp_path / "run")["status"] == "solved"
    assert json.loads(run_cli("eval", "run", "--seed", 5, cwd=tmp_path).stdout)["eval_return"] > -300
    assert run_cli("export-policy", "run", "--out", "held.onnx", cwd=tmp_path).returncode == 0

    session = onnxruntime.InferenceSession(tmp_path / "held.onnx")
    policy = load_policy(tmp_path / "run")
    env = gymnasium.make("Acrobot-v1")
    obs, memory = env.reset(seed=0)[0], np.zeros((1, 2), np.float32)
    held_steps = 0
    for _ in range(50):
        held, steps_left = memory[0]
        (action,), memory = session.run(None, {"obs": obs[None], "memory": memory})
        assert action == policy(obs) and (not steps_left or action == held)
        held_steps += steps_left > 0
        obs = env.step(action)[0]
    assert held_steps > 10


def test_the_replay_alone_learns(capsys):
    runpy.run_path(str(ROOT / "examples/replay_alone.py"), run_name="__main__")
    words = capsys.readouterr().out.split()
    assert int(words[words.index("after") - 1].rstrip(",")) >= 150
