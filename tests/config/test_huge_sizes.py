"""Every whole number in a config has a limit, or is one of the few for which a huge value is harmless."""

import json
import re
from typing import get_args, get_origin

import pytest

from distreplay.config.fields import is_section, settings_of, union_members
from distreplay.config.schema import Config, load_config
from distreplay.config.sections import Resources
from distreplay.core.errors import InputError
from distreplay.runtime.launch import check
from tests.support.cli import run_cli

# Budgets, periods and thresholds, which are only ever compared with a counter.
HARMLESS = {
    "agent.actor_every",
    "agent.target_every",
    "checkpoint.keep",
    "env.max_episode_steps",
    "eval.every_steps",
    "eval.max_steps",
    "eval.video_every",
    "ingest.random_steps",
    "learner.publish_every",
    "learner.slack",
    "replay.max_staleness",
    "replay.min_size",
    "replay.priority.beta_steps",
    "run.env_steps",
    "run.max_restarts",
    "run.seed",
    "workers.epsilon_steps",
    "workers.piece_steps",
    "workers.random_steps",
}
# Reservations, which are compared with what a cluster has when the run joins it.
RESERVED = {f"runtime.resources.{role}.memory" for role in settings_of(Resources)}


def whole_number_keys(section, prefix="", needs=()):
    """Yield each key that holds whole numbers, a pattern for its value, and the overrides that its section needs."""
    settings = settings_of(section)
    for name, setting in settings.items():
        if prefix and (name == "name" or (setting.is_required() and name != "id")):
            value = next(iter(get_args(setting.annotation)), {float: 0.5, int: 1}.get(setting.annotation, "some:thing"))
            needs = (*needs, f"{prefix}{name}={value}")
    for name, setting in settings.items():
        for kind in union_members(setting.annotation):
            if is_section(kind):
                yield from whole_number_keys(kind, f"{prefix}{name}.", needs)
            elif kind is int:
                yield prefix + name, "{0}", needs
            elif get_origin(kind) is tuple and int in get_args(kind):
                default = setting.get_default(call_default_factory=True)
                yield prefix + name, "[" + ",".join(["{0}"] * len(default or get_args(kind))) + "]", needs


KEYS = list(whole_number_keys(Config))
BASE = {"env": {"id": "Pendulum-v1"}, "agent": {"name": "sac"}, "runtime": {"mode": "serial"}}


def test_the_schema_yields_the_keys_of_every_kind_of_section():
    expected = {
        "agent.hidden",
        "agent.members",
        "agent.encoder.channels",
        "reward.size",
        "runtime.resources.shard.memory",
    }
    assert expected | HARMLESS <= {key for key, *_ in KEYS}


@pytest.mark.parametrize("huge", [10**13, 10**30, 10**400], ids=["1e13", "1e30", "1e400"])
def test_a_huge_value_is_refused_with_its_key_and_its_limit(huge):
    unlimited = set()
    for key, pattern, needs in KEYS:
        if key in HARMLESS | RESERVED and huge < 1e308:
            continue
        try:
            check(load_config(BASE, [*needs, f"{key}={pattern.format(huge)}"]).resolved())
        except InputError as error:
            if key.rpartition(".")[2] in str(error) and re.search("at most|limit|is free|whole number", str(error)):
                continue
            unlimited.add(f"{key}: {str(error)[:150]}")
        except Exception as error:
            unlimited.add(f"{key}: {error!r:.150}")
        else:
            unlimited.add(key)
    assert not unlimited, "\n".join(sorted(unlimited))


@pytest.mark.parametrize("learns", [True, False])
def test_a_run_works_with_huge_values_where_they_are_harmless(learns, tmp_path):
    endless = {"run.env_steps", "replay.min_size", "env.max_episode_steps"}
    keys = HARMLESS - endless - {"ingest.random_steps"} if learns else endless
    small = ["agent.hidden=[8]", "learner.batch_size=8", "replay.min_size=200", "run.env_steps=220", "eval.episodes=1"]
    small.append("eval.confirm_episodes=1")
    stops = [] if learns else ["eval.every_steps=20", "eval.max_steps=5", "run.stop_at=-1000"]
    overrides = [*small, *stops, "replay.priority.alpha=0.5", *(f"{key}={10**18}" for key in sorted(keys))]
    done = run_cli("train", "pendulum_sac", "runtime.mode=serial", f"run.dir={tmp_path}/run", *overrides)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["updates"] == 20 * learns
