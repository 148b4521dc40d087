"""The manual's examples run, and it names every setting."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from distreplay.config.presets import presets
from distreplay.config.schema import Config, load_config
from distreplay.runtime import launch

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/replay.md", "docs/methods.md"])
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    assert blocks(page, "python") and subprocess.run([sys.executable, "example.py"], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("page", ["docs/training.md", "docs/methods.md"])
def test_yaml_examples_pass_the_checks(page, tmp_path):
    for text in blocks(page, "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        assert launch.check(load_config(tmp_path / "example.yaml", ["replay.capacity=1e4"]).resolved()).cpus


def settings_in(hint):
    if dataclasses.is_dataclass(hint):
        for field in dataclasses.fields(hint):
            yield field.name
            yield from settings_in(get_type_hints(hint)[field.name])
    for part in get_args(hint):
        yield from settings_in(part)


def test_every_setting_and_preset_is_in_the_manual():
    named = set(re.findall(r"[`.](\w+)(?=`)", "".join(page.read_text() for page in ROOT.glob("docs/*.md"))))
    settings = {name for field in Config.model_fields.values() for name in settings_in(field.annotation)}
    assert len(settings) > 100 and not {*settings, *presets()} - named
