"""The manual's examples run, and it names every setting."""

import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from distreplay.config import reference
from distreplay.config.presets import presets
from distreplay.config.schema import load_config
from distreplay.runtime import launch

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/replay.md", "docs/methods.md"])
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    assert blocks(page, "python") and subprocess.run([sys.executable, "example.py"], cwd=tmp_path).returncode == 0


def test_the_example_of_own_parts_runs(tmp_path):
    """It imports nothing of distreplay, so it needs no process of its own."""
    (tmp_path / "parts.py").write_text("\n".join(blocks("docs/extending.md", "python")))
    assert blocks("docs/extending.md", "python") and runpy.run_path(str(tmp_path / "parts.py"))


@pytest.mark.parametrize("page", ["docs/config.md", "docs/methods.md"])
def test_yaml_examples_pass_the_checks(page, tmp_path):
    for text in blocks(page, "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        assert launch.check(load_config(tmp_path / "example.yaml", ["replay.capacity=1e4"]).resolved()).cpus


def test_the_settings_page_is_generated_and_explains_every_setting():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == reference.page(), "Run: python -m distreplay.config.reference > docs/settings.md"
    assert page.count("\n| `") > 120 and not re.search(r"[|:] +\|$", page.replace("| default | |", ""), re.MULTILINE)


def test_the_map_of_the_code_has_the_packages_in_the_order_of_their_imports():
    table = (ROOT / "README.md").read_text().partition("| in `distreplay/` |")[2].partition("\n\n")[0]
    rows = [row.split("|")[1:3] for row in table.splitlines()[2:]]
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [layer.split(" | ") for layer in contracts[0]["layers"]]
    assert [re.findall(r"`(\w+)/`", names) for names, _ in rows] == layers
    packages = {path.parent.name for path in ROOT.glob("distreplay/*/__init__.py")}
    assert packages == {name for layer in layers for name in layer}
    for layer, (_, text) in zip(layers, rows, strict=True):
        for folder in re.findall(r"`(\w+)/`", text):
            assert any((ROOT / "distreplay" / name / folder).is_dir() for name in layer), folder


def test_every_preset_is_named_and_every_link_leads_somewhere():
    assert all(f"`{preset}`" in (ROOT / "docs/training.md").read_text() for preset in presets())
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")):
        for file, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page} → {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not heading or heading in anchors, f"{page} → {file}#{heading}"
