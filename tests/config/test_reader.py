from pathlib import Path

import numpy as np
import pytest

from distreplay.config.own_files import data_paths, with_data_paths
from distreplay.config.presets import presets
from distreplay.config.reader import dump
from distreplay.config.schema import load_config
from distreplay.config.sections import PrioritySettings
from distreplay.core.errors import InputError

TEXT = "env:\n  id: Pendulum-v1  # café\nagent:\n  name: sac\n  lr: 1e-4\nreplay:\n  capacity: 1e6\n"


def read(folder, text, *overrides):
    path = folder / "mon réglage.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, overrides)


def test_numbers_as_people_write_them(tmp_path):
    config = read(tmp_path, TEXT)
    assert config.agent.lr == 0.0001 and repr(config.replay.capacity) == "1000000"
    assert read(tmp_path, TEXT.replace("1e6", "1_000_000")) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_saved_on_windows_is_the_same_config(tmp_path, encoding):
    assert read(tmp_path, TEXT.replace("\n", "\r\n").encode(encoding)) == read(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1e-4", "fast", r":5: agent\.lr .*fast"),
        ("1e-4", "-1", r":5: agent\.lr must be above 0"),
        ("capacity", "capcity", r":7: replay\.capcity .*Did you mean replay\.capacity"),
        ("1e6", "1.5", r":7: replay\.capacity"),
        ("  lr: 1e-4", "  lr: 1e-4\n  lr: 1", r":6: agent\.lr .*twice"),
        ("  lr", "\tlr", r":5: .*tab"),
        ("sac", "sacc", r":4: agent\.name"),
        ("1e6", "!!python/object/apply:os.getcwd []", r":7: "),
        ("  capacity: 1e6", "  priority: {alpha: -1}", r":7: replay\.priority\.alpha"),
        ("  lr: 1e-4", "  dueling: true", r":5: agent\.dueling"),
        ("1e-4", "true", r":5: agent\.lr must be a number or a section .*, not true"),
        ("1e-4", "1e-4\n  hidden: {a: b}", r":6: agent\.hidden must be a list"),
        ("1e-4", "1e-4\n  seed: 1", r":6: agent\.seed .*Did you mean run\.seed"),
        ("1e-4", "[1, 2", r":5: 'lr: \[1, 2' is not valid YAML"),
        ("1e6", "1e6\nreplay.capacity: 5", r":8: replay\.capacity is given twice, first at .*:7"),
        ("1e6", "1e6\n---\nrun: {}", r":9: A second document"),
        ("  id: Pendulum-v1", "  pixels: no", r":1: env\.id is missing"),
        ("Pendulum-v1", "“Pendulum-v1”", r":2: .*curly quotes"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_key(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"mon réglage\.yaml{message}"):
        read(tmp_path, TEXT.replace(old, new))


def test_overrides_reach_into_sections_and_switch_them_off():
    config = load_config("bitflip_her", ["env.kwargs.bits=5", "replay.hindsight=null", "agent.hidden=[4, 4]"])
    assert (config.env.kwargs, config.replay.hindsight, config.agent.hidden) == ({"bits": 5}, None, (4, 4))
    with pytest.raises(InputError, match=r"Did you mean run\.seed"):
        load_config("bitflip_her", ["run.sed=1"])


@pytest.mark.parametrize("preset", presets())
def test_a_resolved_preset_reads_back_equal(preset, tmp_path):
    config = load_config(preset).resolved()
    assert read(tmp_path, dump(config)) == config


def test_a_value_in_a_legacy_code_page_is_refused_and_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r":8: .*Save the config as UTF-8"):
        read(tmp_path, (TEXT + "run: {dir: café}").encode("cp1252"))


def test_invisible_characters_from_editors_change_nothing(tmp_path):
    pasted = TEXT.replace("  lr: ", "\t# a comment\n\t\n\xa0\xa0lr:\xa0").replace("replay", "\ufeffreplay")
    assert read(tmp_path, pasted + "---\n\x1a") == read(tmp_path, TEXT)


ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
PAST_THE_LIMITS = {
    "bytes": ("#" * 1_000_001, "over 1,000,000 bytes"),
    "depth": ("a: " + "[" * 40 + "]" * 40, "more than 32 deep"),
    "aliases": (ALIAS_BOMB, "over 50,000 values"),
    "alias inside itself": ("a: &a [*a]", "over 50,000 values"),
}


@pytest.mark.parametrize(("text", "message"), PAST_THE_LIMITS.values(), ids=PAST_THE_LIMITS)
def test_input_past_the_limits_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_anchors_merge_and_their_names_may_be_used_again(tmp_path):
    kwargs = "{a: &a {x: 1, y: 2}, b: &b {y: 3, z: 4}, c: {x: 9, <<: [*a, *b]}, d: &a 5, e: *a}"
    found = read(tmp_path, f"{TEXT}env.kwargs: {kwargs}").env.kwargs
    assert (found["c"], found["e"]) == ({"x": 9, "y": 2, "z": 4}, 5)


def test_a_value_is_read_by_the_type_of_its_setting(tmp_path):
    config = read(tmp_path, TEXT + "run: {dir: 010, seed: 010, env_steps: '1e3'}\nenv.kwargs: {a.b: 1e3, c: '1e3'}")
    assert (config.run.dir, config.run.seed, config.run.env_steps) == ("010", 10, 1000)
    assert config.env.kwargs == {"a.b": 1000, "c": "1e3"}
    for text in ("[a", "a: b", "#1", "{a: 1, a: 2}"):
        assert read(tmp_path, TEXT, f"run.dir={text}").run.dir == text
    with pytest.raises(InputError, match=r"env\.reward must be text"):
        read(tmp_path, TEXT, "env.reward=[a]")


def test_a_dict_may_hold_numpy_values_paths_and_settings_objects():
    data = {"extends": "pendulum_sac", "run": {"seed": np.int64(3), "dir": Path("out")}}
    config = load_config(data | {"replay.priority": PrioritySettings(alpha=0.5), "env.kwargs": {"key": len}})
    assert (repr(config.run.seed), config.run.dir, config.replay.priority.alpha) == ("3", "out", 0.5)
    assert config.env.kwargs == {"key": len}


def test_data_is_found_beside_the_config_and_can_be_moved(tmp_path):
    (tmp_path / "prior.safetensors").touch()
    config = read(tmp_path, TEXT + "agent.prior.path: prior.safetensors\ndemos.path: absent")
    assert data_paths(config) == {"demos.path": Path("absent"), "agent.prior.path": tmp_path / "prior.safetensors"}
    assert with_data_paths(config, {"agent.prior.path": Path("moved")}).agent.prior.path == Path("moved")
