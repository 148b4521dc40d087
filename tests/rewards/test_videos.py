import numpy as np
import pytest
from PIL import Image

from distreplay.core.errors import InputError
from distreplay.core.media import write_video
from distreplay.rewards import videos
from distreplay.rewards.videos import read_videos


def greys(count, height=20, width=30):
    return [np.full((height, width, 3), 20 * i, np.uint8) for i in range(count)]


def test_videos_as_people_keep_them(tmp_path):
    write_video(tmp_path / "take 10.gif", greys(5), 10)
    write_video(tmp_path / "-take 2 é.mp4", greys(8, 48, 64), 10)
    (tmp_path / "-take 2 é.mp4").rename(tmp_path / "-take 2 é.MP4")
    (tmp_path / "frames").mkdir()
    for i, frame in enumerate(greys(12)):
        mode, suffix = (("L", "PNG"), ("RGBA", "png"), ("RGB", "Jpg"))[i % 3]
        Image.fromarray(frame).convert(mode).save(tmp_path / f"frames/shot_{i}.{suffix}")
    for stray in (".DS_Store", "notes.txt", "._take 10.gif", "frames/Thumbs.db", "frames/._shot_1.png", "cover.png"):
        (tmp_path / stray).write_bytes(b"\0junk")
    (tmp_path / "loop").symlink_to(tmp_path)
    found = read_videos(tmp_path, (16, 16))
    assert sorted(len(video.frames) for video in found) == [5, 8, 12]
    for video in found:
        assert video.frames.shape[1:] == (16, 16, 3)
        assert np.allclose(video.frames.mean((1, 2, 3)), 20 * np.arange(len(video.frames)), atol=4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (None, "holds no video"),
        ("broken.mp4", "broken.mp4 cannot be decoded"),
        ("broken.gif", "broken.gif cannot be decoded"),
        ("short.gif", "short.gif is too short: it has 2"),
        ("huge.mp4", "huge.mp4 has 2 GB"),
        ("long.mp4", "long.mp4 has at least 12 frames"),
        ("wide.gif", "wide.gif is 90×20"),
    ],
)
def test_a_bad_video_is_named(name, message, tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "MAX_FRAMES", 10)
    monkeypatch.setattr(videos, "MAX_PIXELS", 1000)
    if made := {"short.gif": greys(2), "long.mp4": greys(12), "wide.gif": greys(5, 20, 90)}.get(name):
        write_video(tmp_path / name, made, 10)
    elif name:
        with (tmp_path / name).open("wb") as file:
            file.write(b"#EXTM3U\n")
            file.truncate(2_000_000_000 if name == "huge.mp4" else 99)
    with pytest.raises(InputError, match=message):
        read_videos(tmp_path, (16, 16))
