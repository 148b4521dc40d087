import pytest

from distreplay.config.presets import presets
from distreplay.config.reader import dump
from distreplay.config.schema import load_config
from distreplay.errors import InputError

TEXT = "env:\n  id: Pendulum-v1  # café\nagent:\n  name: sac\n  lr: 1e-4\nreplay:\n  capacity: 1e6\n"


def read(folder, text, *overrides):
    path = folder / "mon réglage.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, overrides)


def test_numbers_as_people_write_them(tmp_path):
    config = read(tmp_path, TEXT)
    assert config.agent.lr == 0.0001 and repr(config.replay.capacity) == "1000000"
    assert read(tmp_path, TEXT.replace("1e6", "1_000_000")) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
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
