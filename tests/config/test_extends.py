import json
import os
from pathlib import Path

import jsonschema
import pytest
import yaml

from distreplay.config import reference
from distreplay.config.presets import PRESETS
from distreplay.config.reader import dump
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.yaml").write_text(text)
    return folder / "top.yaml"


def test_sections_merge_and_all_else_is_replaced(tmp_path):
    top = write(
        tmp_path,
        base="extends: bitflip_her\nreplay.priority.alpha: 0.3\nenv: {kwargs: {other: 1}}\nrun: {seed: 1}",
        more="run: {seed: 2, env_steps: 7}\nagent: {hidden: [1, 2]}",
        top="extends: [base.yaml, more.yaml]\nagent: {hidden: [3]}\nreplay: {priority: {}, hindsight: null}",
    )
    config = load_config(top, ["run.env_steps=9"])
    assert (config.run.seed, config.run.env_steps, config.run.stop_at) == (2, 9, 0.95)
    assert config.env.kwargs == {"bits": 20, "other": 1} and config.agent.hidden == (3,) and config.agent.lr == 1e-3
    assert config.replay.priority.alpha == 0.3 and config.replay.hindsight is None and config.replay.shards == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"top": "extends: a.yaml", "a": "extends: top.yaml"}, r"a.yaml:1: .* circle: .*top.yaml → .*a.yaml → "),
        ({"top": "extends: bitflip_he"}, "top.yaml:1: .*Did you mean bitflip_her"),
        ({"top": "extends: {a: 1}"}, "must name a file or a preset"),
        ({"top": "extends: a.yaml", "a": "extends: cartpole_dqn\nagent: {lr: fast}"}, "a.yaml:2: agent.lr"),
        ({"top": "extends: cartpole_dqn\nrun: {seed: 1}\nrun: {env_steps: 5}"}, "top.yaml:3: run is given twice"),
        ({"top": "extends: cartpole_dqn\nrun: {stop_at: 1, stop_at: 2}"}, "run.stop_at is given twice"),
        ({"top": f"extends: {['a.yaml'] * 9}", "a": f"extends: {['cartpole_dqn'] * 9}"}, "more than 16 files"),
    ],
)
def test_refusals_name_their_file(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path, **files))


def test_the_schema_takes_every_preset_and_refuses_what_the_reader_does():
    validator = jsonschema.Draft7Validator(json.loads(json.dumps(reference.json_schema())))
    validator.check_schema(validator.schema)
    for path in (*PRESETS.glob("*.yaml"), *Path(__file__).parents[2].glob("examples/*/config.yaml")):
        validator.validate(yaml.safe_load(path.read_text()))
        validator.validate(yaml.safe_load(dump(load_config(path))))
    for wrong in ({"replay": {"capcity": 1}}, {"agent": {"lr": "fast"}}, {"agent": {"name": "dqn", "critics": 2}}):
        assert not validator.is_valid(wrong)


def test_a_config_may_come_through_a_pipe():
    out, into = os.pipe()
    os.write(into, b"extends: pendulum_sac\nrun: {seed: 7}")
    os.close(into)
    assert load_config(f"/dev/fd/{out}").run.seed == 7
    os.close(out)


@pytest.mark.parametrize(
    ("line", "target"),
    [
        ("halfcheetah_xqc env.id=HumanoidStandup-v5", None),
        ("pendulum_sac env.id=gymnasium:MountainCarContinuous-v0", None),
        ("halfcheetah_xqc env.id=Ant-v5 run.stop_at=3000", 3000),
        ("halfcheetah_xqc run.stop_at=3000 env.id=Ant-v5", 3000),
        ("halfcheetah_xqc env.id=envpool:HalfCheetah-v4", 5000),
        ("pendulum_sac env.id=tests.support.envs.glitching:Glitch", -200),
        ("fetch_pick_tqc env.id=FetchPush-v4", 0.8),
    ],
)
def test_a_presets_return_to_stop_at_stays_with_its_task(line, target):
    preset, *overrides = line.split()
    assert load_config(preset, overrides).run.stop_at == target


def test_a_file_that_names_another_task_keeps_only_its_own_target(tmp_path):
    top = write(tmp_path, top="extends: cartpole_dqn\nenv: {id: Acrobot-v1}")
    assert load_config(top).run.stop_at is None
    top = write(tmp_path, top="extends: cartpole_dqn\nenv: {id: Acrobot-v1}\nrun: {stop_at: -100}")
    assert load_config(top, ["env.id=MountainCar-v0"]).run.stop_at == -100
