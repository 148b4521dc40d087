"""`${env:NAME}` reaches the user's code, and no file or message. The value to look for is a canary."""

import os
import traceback

import gymnasium
import pytest
import torch

import distreplay
from distreplay.config.reader import dump
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.core.variables import with_variables, without_values
from distreplay.runtime import launch
from distreplay.runtime.host import Host
from tests.support.cli import run_cli
from tests.support.envs.odd_names import OddInfo
from tests.support.runs import SMALL, command, files

CANARY = "canary-" + "5d1c'\\ä"
MARK = "canary-5d1c"  # which every spelling of it holds
CONFIG = """
env:
  id: tests.config.test_variables:Simulator
  max_episode_steps: 10
  kwargs: {login: {urls: ["https://me:${env:SIM_KEY}@host", ${env:SIM_KEY}]}, literal: $${env:SIM_KEY}}
  wrappers: [{name: tests.config.test_variables:wrapper, args: {key: ${env:SIM_KEY}}}]
  reward: {name: tests.config.test_variables:reward, args: {key: ${env:SIM_KEY}}}
agent:
  name: sac
  encoder:
    name: tests.config.test_variables:encoder
    args:
      key: ${env:SIM_KEY}
"""


class Simulator(OddInfo):
    def __init__(self, login, literal, fails=None):
        super().__init__()
        assert login == {"urls": [f"https://me:{CANARY}@host", CANARY]} and literal == "${env:SIM_KEY}"
        self.login, self.fails, self.steps = login, fails, 0
        if fails in ("TypeError", "OSError"):
            raise {"TypeError": TypeError, "OSError": OSError}[fails](f"refused {login}")

    def step(self, action):
        self.steps += 1
        if self.fails == "late" and self.steps > 150:
            raise KeyError(self.login["urls"][0])
        return *super().step(action)[:4], {}


def wrapper(env, key):
    assert key == CANARY
    return gymnasium.Wrapper(env)


def reward(obs, action, next_obs, reward, info, key):
    assert key == CANARY
    return reward


def encoder(shape, key):
    if key != CANARY:
        raise LookupError(f"no such key: {key}")
    return torch.nn.Linear(shape[0], 4)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_KEY", CANARY)
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


def leaks(folder):
    return [path for path, content in files(folder).items() if MARK.encode() in content]


def test_every_command_reads_the_variable_and_none_stores_or_prints_it(config, tmp_path):
    run, small = tmp_path / "run", [*SMALL.split(), "run.env_steps=100", "runtime.mode=serial"]
    results = [
        run_cli("check", config, *small),
        run_cli("train", config, *small, f"run.dir={run}"),
        run_cli("resume", run, "run.env_steps=120"),
        run_cli("eval", run),
        run_cli("inspect", run),
        run_cli("collect", run, "--out", tmp_path / "demos", "--episodes", 1),
        run_cli("export-policy", run, "--out", tmp_path / "policy.onnx"),
        run_cli("sweep", config, *small, "--slurm", "--seeds", 1, "--out", tmp_path / "sweep"),
    ]
    assert [result.returncode for result in results] == [0] * len(results), results
    assert distreplay.load_policy(run)([0, 0]).shape == (1,)
    assert MARK not in repr(results) and not leaks(tmp_path)
    assert "https://me:${env:SIM_KEY}@host" in (run / "config.yaml").read_text()


@pytest.mark.slow
def test_rays_workers_read_the_variable_and_their_errors_hide_it(config, tmp_path):
    result = command("train", config, *SMALL.split(), f"run.dir={tmp_path}/run", "env.kwargs.fails=late")
    assert result.returncode == 1 and "KeyError" in result.stderr and "me:${env:SIM_KEY}@host" in result.stderr
    assert MARK not in result.stdout + result.stderr and not leaks(tmp_path)


@pytest.mark.parametrize(
    "override",
    [
        "env.kwargs.fails=TypeError",
        "env.kwargs.fails=OSError",
        "env.kwargs.fails=late",
        "agent.encoder.args.key=x${env:SIM_KEY}",
    ],
)
def test_an_error_shows_the_reference_in_place_of_the_value(override, config, tmp_path):
    words = [*SMALL.split(), "runtime.mode=serial", override]
    result = run_cli("train", config, *words, f"run.dir={tmp_path}/a")
    with pytest.raises((ValueError, RuntimeError)) as raised:
        distreplay.train(config, *words, f"run.dir={tmp_path}/b")
    for shown in (result.stderr, "".join(traceback.format_exception(raised.value))):
        assert "${env:SIM_KEY}" in shown and MARK not in shown
    assert result.returncode and not leaks(tmp_path)


def test_an_actor_hides_a_value_that_only_its_node_knows(monkeypatch):
    monkeypatch.setenv("PIN", "40415")
    with pytest.raises(RuntimeError) as raised:
        Host("worker").create(lambda: {}[with_variables("${env:PIN}", "")])
    assert "KeyError: '${env:PIN}'" in str(raised.value)
    assert "40415" not in "".join(traceback.format_exception(raised.value))
    assert without_values("step 1404159") == "step 1404159"


def test_each_line_of_a_value_is_hidden_and_its_spelling_in_a_url(monkeypatch):
    monkeypatch.setenv("PEM", "first/line\nsecond line")
    with_variables("${env:PEM}", "")
    assert without_values("first/line, first%2Fline%0Asecond+line") == "${env:PEM}, ${env:PEM}"


@pytest.mark.parametrize(
    "key", ["env.kwargs.login.urls.1", "env.wrappers.0.args.key", "env.reward.args.key", "agent.encoder.args.key"]
)
def test_an_unset_variable_is_refused_before_any_work(key, config, tmp_path):
    assert "UNSET_KEY" not in os.environ
    with pytest.raises(InputError, match=rf"{key} uses \$\{{env:UNSET_KEY\}}, but .* is not set"):
        launch.train(
            load_config(config, [f"{key}=${{env:UNSET_KEY}}", f"run.dir={tmp_path}/run", "runtime.mode=serial"])
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        *[
            (f"{key}=${{env:A}}", "cannot use")
            for key in ("run.dir", "demos.path", "env.id", "runtime.address", "run.seed")
        ],
        ("ingest={port: 1, host: ${env:A}}", "ingest.host cannot use"),
        ("env.wrappers=[${env:A}]", "cannot use"),
        ("env.kwargs={${env:A}: 1}", "Only a value"),
        ("env.kwargs.a=${env: A}", "with no space"),
        *[(f"env.kwargs.a={text}", "must name a variable") for text in ("${env:}", "${env:A", "${env:A,b}")],
    ],
)
def test_a_variable_is_never_taken_for_plain_text(override, words):
    with pytest.raises(InputError, match=words):
        load_config("pendulum_sac", [override])


def test_the_text_survives_overrides_and_a_dump(tmp_path):
    config = load_config(
        "pendulum_sac", ["env.kwargs={a: [${env:A}/b, $${env:B}], c: '${d}'}", "env.kwargs.e=${env:E}"]
    )
    (tmp_path / "config.yaml").write_text(dump(config))
    expected = {"a": ["${env:A}/b", "$${env:B}"], "c": "${d}", "e": "${env:E}"}
    assert config.env.kwargs == load_config(tmp_path / "config.yaml").env.kwargs == expected
