"""Opening a `ShardedReplay`'s journal deletes and overwrites nothing."""

import shutil

from distreplay import ShardedReplay
from tests.support.buffers import buffer, content, episode


def test_a_journal_keeps_what_it_cannot_use_and_outlives_a_torn_manifest(tmp_path, ray_session, caplog):
    with buffer(100, ShardedReplay, shards=1, journal=tmp_path) as replay:
        for first in 0, 10:
            replay.add(episode(5, first))
            replay.flush()
        sound = {step: values for step, values in content(replay).items() if values[0][0] >= 10}
    older, newer = sorted(tmp_path.glob("chunks/rows-*"))
    older.write_bytes(torn := older.read_bytes()[:-30])
    stray = shutil.copy(newer, newer.with_name("rows-abcdef-00000001-0-6-5.npz"))
    (tmp_path / "replay.json").write_bytes(b'{"form')

    with buffer(100, ShardedReplay, shards=1, journal=tmp_path) as replay:
        assert content(replay) == sound and len(sound) == 5
    aside = {path.name: path.read_bytes() for path in tmp_path.glob("aside/**/*") if path.is_file()}
    assert aside == {"replay.json": b'{"form', older.name: torn, stray.name: newer.read_bytes()}
    assert f"are kept in {tmp_path}/aside/chunks: 2" in caplog.text and "Its spare copy is used" in caplog.text
