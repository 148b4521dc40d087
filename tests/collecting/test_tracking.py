"""Fine-tuning, and curves from an env's info."""

import gymnasium
import numpy as np
import pytest

from distreplay import load_policy
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.runs import events, newest, settings, summary, train

SHORT = "env.max_episode_steps=10 run.env_steps=100 eval.every_steps=50"
COUNTING = f"{SHORT} env.wrappers=[tests.collecting.test_tracking:Counting]"


class Counting(gymnasium.Wrapper):
    def reset(self, **options):
        self.count = 0
        return self.env.reset(**options)

    def step(self, action):
        *result, _ = self.env.step(action)
        self.count += 1
        return *result, {"count": self.count, "text": "a", "broken": np.nan} | ({"late": 3} if self.count > 8 else {})


@pytest.mark.parametrize("preset", ["pendulum_td3", "hopper_xqc"])
def test_a_run_starts_from_earlier_weights_and_its_targets_from_those(preset, tmp_path, capsys):
    options = f"{SHORT} env.id=Pendulum-v1"
    train(tmp_path / "first", options, preset)
    train(tmp_path / "second", f"{options} run.seed=1 run.env_steps=20 run.init_from={tmp_path}/first", preset)
    first, state = load_policy(tmp_path / "first").weights.arrays, newest(tmp_path / "second").learner().arrays
    targets = [name for name in state if "target_" in name and "weight" in name]
    assert targets and summary(tmp_path / "second")["updates"] == 0
    for name in [name for name in first if "target_" not in name and "returns." not in name] + targets:
        assert np.array_equal(state[name], first[name.removeprefix("learner.").removeprefix("target_")]), name
    (tmp_path / "first").rename(tmp_path / "gone")
    assert launch.resume(tmp_path / "second", ["run.env_steps=60"]) == 0
    assert capsys.readouterr().out.count("weights start from") == 1


def test_a_part_that_is_excepted_starts_as_in_a_fresh_run(tmp_path):
    train(tmp_path / "first", SHORT)
    options = f"{SHORT} run.seed=1 run.env_steps=20"
    train(tmp_path / "fresh", options)
    train(tmp_path / "second", f"{options} run.init_from={tmp_path}/first run.init_except=[actor]")
    first, fresh, second = (load_policy(tmp_path / name).weights.arrays for name in ("first", "fresh", "second"))
    assert not np.array_equal(first["actor.weight0"], fresh["actor.weight0"])
    for name in [name for name in first if "target_" not in name]:
        assert np.array_equal(second[name], (fresh if name.startswith("actor.") else first)[name]), name


def test_weights_that_cannot_be_used_are_named(tmp_path, capsys):
    train(tmp_path / "first", f"{SHORT} agent.hidden=[8,8]")
    source = f"run.init_from={tmp_path}/first/best.safetensors"
    train(tmp_path / "second", f"{SHORT} agent.hidden=[8] agent.actor_hidden=[8,8] {source}")
    said = capsys.readouterr().out
    assert "shapes differ: critic.bias1 (2, 1, 8) for (2, 1, 1)" in said and "lacks them: critic.bias2" in said
    for overrides, words in (
        (f"{source} run.init_except=[actor]", "no network of"),
        ("run.init_from=none", "not a run's"),
        (f"{source} run.init_except=[actors]", "no part 'actors'. It has log_temperature, critic, actor."),
    ):
        result = run_cli("check", "pendulum_sac", *overrides.split())
        assert result.returncode == 2 and "run.init_" in result.stderr and words in result.stderr


def test_tracked_entries_become_curves_that_plot_draws(tmp_path):
    train(tmp_path / "run", f"{COUNTING} run.track=[count,late,broken] run.log_seconds=1000")
    found = events(tmp_path / "run")
    curves = {tag: found.Scalars(tag)[0].value for tag in found.Tags()["scalars"] if "info/" in tag}
    assert curves == {"info/count": 5.5, "final_info/count": 10, "info/late": 3, "final_info/late": 3}
    assert run_cli("plot", tmp_path / "run", "--metric", "info/count", "--out", tmp_path / "a.svg").returncode == 0
    assert "info/count" in (tmp_path / "a.svg").read_text()
    assert "Did you mean info/count" in run_cli("plot", tmp_path / "run", "--metric", "info/cuont").stderr
    assert "one number" in run_cli("check", "pendulum_sac", *settings(tmp_path, f"{COUNTING} run.track=[text]")).stderr
