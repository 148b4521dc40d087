"""A simulator that is not installed, or is of another version."""

import sys
from importlib.util import find_spec

import pytest

from distreplay.core.errors import InputError
from tests.support.runs import train
from tests.support.simulators import setup_of


@pytest.mark.parametrize(
    ("env_id", "module", "way_out"),
    [
        ("maniskill:PushCube-v1", "mani_skill", r'pip install "\.\[maniskill\]"'),
        ("playground:CartpoleBalance", "mujoco_playground", r'pip install "\.\[playground\]"'),
        ("isaaclab:Isaac-Cartpole-v0", "isaaclab", "Install Isaac Lab 2 or 3"),
    ],
)
def test_one_that_is_not_installed_is_refused_before_the_run(env_id, module, way_out, tmp_path):
    if find_spec(module):
        pytest.skip("It is installed.")
    with pytest.raises(InputError, match=f"not installed.*{way_out}"):
        train(tmp_path / "run", f"env.id={env_id}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("prefix", "package", "version", "message"),
    [
        ("maniskill", "mani_skill", "3.0.0b22", "from 3.0.1 and below 3.1, but 3.0.0b22 is installed"),
        ("maniskill", "mani_skill", "3.10.0", "but 3.10.0 is installed"),
        ("maniskill", "mani_skill", "3.0.2.dev1", "cannot be imported"),
        ("playground", "playground", "0.0.5", "from 0.2 and below 0.3, but 0.0.5 is installed"),
        ("playground", "playground", "1.0", "but 1.0 is installed"),
        ("playground", "playground", "0.2.1+local", "cannot be imported"),
    ],
)
def test_another_version_or_a_broken_install_is_refused(prefix, package, version, message, tmp_path, monkeypatch):
    folder = tmp_path / f"{package}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("mani_skill.utils.registration", "mujoco_playground"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"{message}.*pip install"):
        setup_of(f"env.id={prefix}:Any")
