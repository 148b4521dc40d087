"""Files that are read back: a read that fails is not damage, and a change to any byte is noticed or harmless."""

import errno
import os
import threading

import numpy as np
import pytest

from distreplay.agents.prior.file import Prior, read_prior, write_prior
from distreplay.core import files
from distreplay.core.errors import CorruptError, InputError, Unreadable
from distreplay.core.weights import pack_weights, read_weights
from distreplay.replay.journal.npy import open_array
from distreplay.replay.journal.segment import SegmentName, check_segment, read_segment, write_segment
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.layout import HEADER
from distreplay.rewards.model import RewardModel, read_model, write_model
from tests.support.failing_reads import fail_reads


def manifest(folder):
    files.write_manifest(folder / "file", "test", 1, {"steps": 7})
    return folder / "file", lambda: files.read_manifest(folder / "file", "test", 1)


def listed_file(folder):
    entry = files.write_data(folder / "file", [b"weights"])
    return folder / "file", lambda: files.verify(folder, entry)


def policy(folder):
    arrays = {"w": np.arange(6, dtype="f4").reshape(2, 3), "count": np.array(3)}
    (folder / "file").write_bytes(pack_weights(arrays, {"score": -187.5, "agent": {"hidden": (64, 64)}}))

    def read():
        arrays, about = read_weights(folder / "file")
        return arrays, about["score"], about["agent"]

    return folder / "file", read


def prior(folder):
    arrays = {"layer0.weight0": np.ones((4, 4), "f4"), "layer0.bias0": np.ones((1, 4), "f4")}
    write_prior(folder / "file", Prior(1, (2,), [-1.0, -1.0], [1.0, 2.0], 1, (), arrays))
    return folder / "file", lambda: vars(read_prior(folder / "file"))


def reward(folder):
    write_model(folder / "file", RewardModel("tcc", (32, 32), np.ones(2), 0.5, np.ones((1, 2)), np.ones(1), {}))
    return folder / "file", lambda: vars(read_model(folder / "file"))


def segment(folder):
    rows = np.zeros(3, HEADER)
    entry = write_segment(folder, SegmentName("ab", 1, 0, 3, 0, False), Block(rows, {"main": np.ones(3)}), {})
    return folder / entry["file"], lambda: (check_segment(folder, entry), read_segment(folder, entry, rows.dtype))


def priorities(folder):
    np.save(folder / "file.npy", np.ones(3))
    return folder / "file.npy", lambda: open_array(folder / "file.npy", "f8", (3,))


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("make", [manifest, listed_file, policy, prior, reward, segment, priorities])
def test_a_read_that_fails_is_tried_again_and_is_never_damage(make, code, tmp_path, monkeypatch):
    path, read = make(tmp_path)
    expected = repr(read())
    failures = fail_reads(monkeypatch, path, code, times=2)
    assert repr(read()) == expected
    assert not failures

    fail_reads(monkeypatch, path, code, times=99)
    with pytest.raises(Unreadable, match=f"{path.name} cannot be read: {os.strerror(code)}") as raised:
        read()
    assert not isinstance(raised.value, CorruptError)


@pytest.mark.parametrize("make", [manifest, listed_file, policy, prior, reward])
def test_a_flipped_bit_anywhere_is_refused_or_changes_nothing(make, tmp_path):
    path, read = make(tmp_path)
    expected = repr(read())
    sound = path.read_bytes()
    for position in range(len(sound)):
        for bit in (1, 2):  # these turn a digit into another digit
            path.write_bytes(sound[:position] + bytes([sound[position] ^ bit]) + sound[position + 1 :])
            try:
                assert repr(read()) == expected, position
            except InputError as error:
                assert path.name in str(error)


@pytest.mark.parametrize(("old", "new"), [(b"[2,3]", b"[3,2]"), (b"F32", b"I32")])
def test_a_policy_with_another_shape_or_dtype_is_corrupt(old, new, tmp_path):
    path, read = policy(tmp_path)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(CorruptError, match="checksum"):
        read()


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RETRY_SECONDS", ())
    assert files.list_folder(tmp_path / "none") == []
    assert not files.exists(tmp_path / "none")
    (tmp_path / "loop").symlink_to("loop")
    for look in (files.list_folder, files.exists):
        with pytest.raises(Unreadable, match="loop cannot be read"):
            look(tmp_path / "loop")


def test_moving_aside_overwrites_nothing(tmp_path):
    for text in "abc":
        (tmp_path / "eval.csv").write_text(text)
        (tmp_path / "000001").mkdir()
        (tmp_path / "000001/manifest").write_text(text)
        assert files.move_aside(tmp_path / "eval.csv", tmp_path / "aside/1").read_text() == text
        files.move_aside(tmp_path / "000001", tmp_path / "aside/1")
    assert os.listdir(tmp_path) == ["aside"]
    assert sorted(path.read_text() for path in tmp_path.rglob("*") if path.is_file()) == list("aabbcc")


def test_two_writers_of_one_file_leave_one_whole_version(tmp_path, monkeypatch):
    both_have_written = threading.Barrier(2, timeout=10)
    monkeypatch.setattr(os, "fsync", lambda _: both_have_written.wait())
    other = threading.Thread(target=files.replace_file, args=(tmp_path / "file", b"long version"))
    other.start()
    files.replace_file(tmp_path / "file", b"short")
    other.join()
    assert [path.read_bytes() for path in tmp_path.iterdir()] in ([b"short"], [b"long version"])
