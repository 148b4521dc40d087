"""The commands, flags, presets, extras and files of every release."""

import json
import re
import runpy
import tomllib
from pathlib import Path

import pytest
import typer

import distreplay
from distreplay.cli import app
from tests.support.cli import run_cli

ROOT = Path(distreplay.__file__).parent.parent

# For each command: a line that gives all that it requires, and its other flags with their defaults.
COMMANDS = {
    "train": ("CONFIG a=1 b=2", {"--resume": False, "--same-task": False}),
    "check": ("CONFIG a=1 b=2", {"--address": None}),
    "resume": ("RUN_DIR a=1 b=2", {"--same-task": False}),
    "eval": (
        "RUN_DIR a=1 b=2",
        {"--episodes": None, "--seed": None, "--which": "best", "--video": None, "--sample": False},
    ),
    "export-policy": ("RUN_DIR --out FILE", {"--which": "best"}),
    "sweep": (
        "CONFIG a=1 b=2 --grid a=1,2 --grid b=1,2",
        {"--seeds": 3, "--out": None, "--parallel": None, "--address": None, "--slurm": False}
        | {"--trials": None, "--prune": True},
    ),
    "plot": ("RUN_DIR RUN_DIR", {"--out": Path("curves.png"), "--metric": None, "--x": None}),
    "inspect": ("PATH", {"--verify": False}),
    "presets": ("", {}),
    "init": ("ENV", {"--out": Path("config.yaml")}),
    "schema": ("", {}),
    "submit": (
        "CONFIG a=1 b=2 --address URL",
        {"--resume": False, "--follow": True, "--any-version": False, "--same-task": False},
    ),
    "status": ("--address URL", {"--follow": False}),
    "stop": ("JOB --address URL", {}),
    "fetch": ("JOB", {"--address": None, "--out": None}),
    "collect": (
        "SOURCE a=1 b=2 --out FOLDER",
        {"--policy": None, "--episodes": 100, "--seed": 0, "--noise": 0.0, "--which": "best", "--videos": None},
    ),
    "export": ("DATASET --out FOLDER", {}),
    "fit-prior": ("DATASET --out FILE", {"--history": 1, "--updates": 1500, "--seed": 0}),
    "fit-reward": (
        "VIDEOS --out FILE --encoder-arg a=1 --encoder-arg b=2",
        {"--objective": None, "--encoder": None, "--size": "64", "--key": None}
        | {"--updates": 2000, "--subgoals": 3, "--seed": 0, "--device": "cpu"},
    ),
}
CHOICES = {
    "eval": "--which=best --which=last",
    "plot": "--metric=return --metric=success --x=env_steps --x=updates --x=seconds --metric=loss/critic",
    "sweep": "--range=a=1..2 --no-prune",
    "submit": "--follow --no-follow",
    "status": "JOB",
    "collect": "--which=best --which=last --videos=gif --videos=mp4",
    "fit-reward": "--objective=tcc --objective=classifier --device=cpu --device=cuda --size=24x32",
}
PRESETS = """
    cartpole_dqn pendulum_sac pendulum_td3 pendulum_sunrise bitflip_her fetch_reach_her fetch_push_her halfcheetah_sac
    pixels_drq pixels_ksl pixels_dqn pixels_her mujoco_drq atari_apex maze_sac maze_sil maze_her maze_prior maze_demos
    pendulum_offline video_reward cartpole_vector halfcheetah_xqc hopper_xqc fetch_pick_tqc minatar_btr atari_btr
    bitflip_50 memory_r2d2 pendulum_recurrent
"""
EXTRAS = "robotics mujoco atari plot cluster datasets video dinov2 sb3 bench envpool onnx ingest search wandb mlflow"
MAKE_TARGETS = "demo test lint data install bench"
FILES = """
    constraints.txt cluster.yaml launch/cluster/rayjob.yaml launch/cluster/slurm.sbatch launch/cluster/Dockerfile
    examples/replay_alone.py examples/goal_env/config.yaml examples/own_agent/config.yaml
    examples/vector_env/config.yaml examples/robot/config.yaml examples/robot/robot.py
"""
BENCHMARKS = (
    "atari cliffwalk cluster ensemble gpu labelling learning memory pixels saving sb3 scaling soak collect long_draws"
)


@pytest.fixture(scope="module")
def parse():
    """A function that parses a command's line without running it, and returns the values by flag."""
    commands = typer.main.get_command(app).commands

    def values(name, line):
        found = commands[name].make_context(name, line.split()).params
        return {flag: found.get(param.name) for param in commands[name].params for flag in param.opts}

    return values


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_arguments_flags_and_defaults(name, parse):
    line, defaults = COMMANDS[name]
    values = parse(name, line)
    assert {flag: values[flag] for flag in defaults} == defaults
    for choice in CHOICES.get(name, "").split():
        parse(name, f"{line} {choice}")


@pytest.mark.parametrize(("name", "line"), [("submit", "CONFIG"), ("status", ""), ("stop", "JOB")])
def test_the_address_is_read_from_the_environment(name, line, parse, monkeypatch):
    monkeypatch.setenv("DISTREPLAY_ADDRESS", "URL")
    assert parse(name, line)["--address"] == "URL"


def test_help_and_the_version_are_printed():
    assert run_cli("--help").returncode == 0 and distreplay.__version__ in run_cli("--version").stdout


def test_every_preset_is_listed():
    assert set(PRESETS.split()) <= {line.split()[0] for line in run_cli("presets").stdout.splitlines()}


def test_init_writes_a_config_and_the_schema(tmp_path):
    assert run_cli("init", "CartPole-v1", cwd=tmp_path).returncode == 0
    schema = re.search(r"\$schema=(\S+)", (tmp_path / "config.yaml").read_text())[1]
    assert json.loads((tmp_path / schema).read_text()) == json.loads(run_cli("schema").stdout)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_settings_page_is_printed_by_its_module(capsys):
    runpy.run_module("distreplay.config.reference", run_name="__main__")
    assert "replay.capacity" in capsys.readouterr().out


def test_the_clone_keeps_its_extras_make_targets_and_files():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(EXTRAS.split()) <= set(project["optional-dependencies"]) and "distreplay" in project["scripts"]
    assert set(MAKE_TARGETS.split()) <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    files = [*FILES.split(), *(f"benchmarks/{name}.py" for name in BENCHMARKS.split())]
    assert not [name for name in files if not (ROOT / name).is_file()]
