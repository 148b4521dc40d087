import sys

from distreplay.core import imports


def test_switching_between_code_folders_lists_each_once_with_the_current_one_first(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(imports, "_folders", [])
    monkeypatch.setattr(imports, "_earlier", set())
    for name in "ababa":
        (tmp_path / name).mkdir(exist_ok=True)
        imports.look_in(tmp_path / name)
    assert [entry for entry in sys.path if entry.startswith(str(tmp_path))] == [str(tmp_path / name) for name in "ab"]
