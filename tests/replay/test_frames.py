"""Images in a buffer: what comes back, what they take, and what happens when memory or the disk runs out."""

import copy
import errno
import logging
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from gymnasium import spaces

from distreplay import GoalMix, Hindsight, Prioritized, ReplayBuffer
from distreplay.core.errors import CorruptError, DiskFull, InputError
from distreplay.replay import plan
from distreplay.replay.frames import decoding, pages
from distreplay.replay.frames.codecs import CODECS
from distreplay.replay.frames.decoding import decode
from distreplay.replay.frames.packing import BlobWriter
from distreplay.replay.storage.drawing import DrawRequest
from distreplay.replay.storage.shard import Shard
from tests.support.buffers import buffer
from tests.support.frames import SCREEN, add, assert_holds, noise
from tests.support.runs import wait_for
from tests.support.twin import film

STACKS = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def ball(count):
    """A ball that crosses a background of noise, so that no frame compresses by itself."""
    frames = noise(1).repeat(count, 0)
    for t, frame in enumerate(frames):
        frame[t % 80 : t % 80 + 4, t // 3 % 80 : t // 3 % 80 + 4] = 255
    return frames


@pytest.mark.parametrize("compress", ["auto", "none", *CODECS])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64", "bool"])
def test_frames_of_any_dtype_come_back_bit_for_bit(compress, dtype):
    frames = film(70, np.random.default_rng(0), (3, 19, 21))
    frames = (frames > 99) if dtype == "bool" else frames.astype(dtype) if dtype == "uint8" else -frames.astype(dtype)
    space = spaces.MultiBinary([3, 19, 21]) if dtype == "bool" else spaces.Box(0, 1, (3, 19, 21), dtype)
    frames = frames.astype(space.dtype)
    replay = buffer(obs=space, compress=compress)
    add(replay, frames)
    assert len(assert_holds(replay, [frames])) == 69
    assert next(replay.episodes()).obs.tobytes() == frames.tobytes()
    assert replay.sample(3).obs.flags.writeable


def test_a_frame_larger_than_a_page_and_than_a_codecs_block_comes_back():
    frames = film(4, np.random.default_rng(1), (1500, 1500, 2))
    replay = buffer(obs=spaces.Box(0, 255, frames.shape[1:], np.uint8))
    add(replay, frames)
    assert len(assert_holds(replay, [frames])) == 3


def test_a_background_is_stored_once_and_noise_as_it_is():
    sizes = {}
    for name, frames in (("ball", ball(321)), ("noise", noise(321))):
        replay = buffer(1000, obs=STACKS, frame_stack=4, priority=Prioritized())
        add(replay, frames)
        sizes[name] = replay.stats()["bytes"] / 321
    assert sizes["ball"] < 500
    assert 84 * 84 < sizes["noise"] < 1.02 * (84 * 84 + 29 + 8 + 16.5)


def test_vectors_are_frames_only_under_a_codecs_name():
    for compress, compressed in (("auto", False), ("lz4", True)):
        replay = buffer(obs=spaces.Box(0, 1, (2000,)), compress=compress)
        add(replay, np.eye(2000, dtype="f4")[:50])
        assert (replay.stats()["bytes"] < 50 * 400) == compressed


@pytest.mark.parametrize("compress", ["auto", "none"])
def test_a_draw_carries_each_distinct_frame_once(compress):
    replay = buffer(1000, obs=STACKS, frame_stack=4, n_step=3, compress=compress)
    add(replay, noise(900))
    columns, _ = answer = replay.router.handles[0].call(Shard.draw, DrawRequest(), 64).result()
    distinct = {min(max(step + offset, 0), 899) for step in columns["step"] for offset in range(-3, 4)}
    assert len(distinct) * 84 * 84 < len(pickle.dumps(answer, 5)) < (len(distinct) + 3) * 84 * 84


@pytest.mark.parametrize("stored", ["uint8", "float32"])
def test_goals_that_are_images_are_relabelled(stored):
    """A goal from the env, or from an achieved goal that is stored in another form, is a frame of no row."""
    image = spaces.Box(0, 1, (32, 32))
    frames = film(40, np.random.default_rng(2)) / np.float32(255)
    hindsight = Hindsight(
        lambda achieved, desired, info: (achieved == desired).all((-1, -2)),
        "final",
        mix=GoalMix(0.2, 0.4, 0.4),
        sample_goals=lambda n: np.ones((n, 32, 32)),
    )
    obs = spaces.Dict(achieved_goal=image, desired_goal=image)
    replay = buffer(obs=obs, hindsight=hindsight, storage={"achieved_goal": "uint8", "desired_goal": stored})
    add(replay, {"achieved_goal": frames, "desired_goal": np.full_like(frames, 0.2)})
    assert not all(replay.sample(1).relabelled[0] for _ in range(40))  # such a draw has no goal at all
    for _ in range(2):
        batch = replay.sample(200)
        goals = batch.obs["desired_goal"]
        own, env, final = ((goals == goal).all((1, 2)) for goal in (np.float32(0.2), 1, frames[-1]))
        assert (own == ~batch.relabelled).all() and (own | env | final).all() and env.any() and final.any()
        assert (batch.next_obs["desired_goal"] == goals).all()
        assert (batch.reward == (frames[batch.step + 1] == goals).all((1, 2))).all() and batch.reward.any()


@pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
def test_damaged_frames_are_an_error_and_never_a_read_outside_their_data(codec):
    frames = film(20, np.random.default_rng(3)).reshape(20, -1)
    writer = BlobWriter(codec, frames.size)
    refs, data = writer.add_group(frames), writer.finish()
    assert (decode(refs, data, 1024) == frames).all()
    for field, value in (("start", len(data)), ("start", -5), ("size", 2000), ("size", -1), ("base_size", 10**9)):
        wrong = refs.copy()
        wrong[field][7] = value
        with pytest.raises(CorruptError):
            decode(wrong, data, 1024)
    with pytest.raises(CorruptError):
        decode(refs, np.full_like(data, codec.id), 1024)


def test_a_shard_near_its_memory_says_so_evicts_and_grows_again(monkeypatch, caplog):
    replay, films, room = buffer(10**5, obs=SCREEN, priority=Prioritized()), [], 5 * 10**6
    monkeypatch.setattr(pages, "LEAST_PAGES", 1)
    monkeypatch.setattr(pages, "free_memory", lambda: 15 * 10**7 + room - replay.stats()["bytes"])
    monkeypatch.setattr(pages, "total_memory", lambda: 10**9)
    for number in range(30):
        films.append(noise(101, number))
        add(replay, films[-1])
        assert replay.stats()["bytes"] < room + pages.PAGE
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "running out of memory" in warning.message and "100,000" in warning.message
    held = assert_holds(replay, films)
    assert held == [(episode, step) for episode in range(30) for step in range(100)][-len(held) :]
    assert len(held) > 400 and replay.stats()["evicted"] == 3000 - len(held)
    batch = replay.sample(500)
    assert set(zip(batch.episode.tolist(), batch.step.tolist(), strict=True)) <= set(held)
    room *= 2
    add(replay, noise(301))
    assert len(replay) == len(held) + 300


def frame_files(folder):
    opened = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return [path for path in opened if os.path.realpath(path).startswith(str(folder))]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_disk_is_reused_once_the_buffer_is_full_and_nothing_is_left_on_it(tmp_path):
    replay, films = buffer(300, obs=SCREEN, disk=tmp_path / "new" / "folder"), [noise(101, seed) for seed in range(20)]
    for frames in films:
        add(replay, frames)
    assert len(assert_holds(replay, films)) == 297
    (file,) = frame_files(tmp_path)
    assert 300 * 84 * 84 <= os.stat(file).st_size < 400 * 84 * 84 + 2 * pages.PAGE
    assert not list((tmp_path / "new" / "folder").iterdir())
    del replay
    assert not frame_files(tmp_path)


@pytest.mark.parametrize("fault", ["margin", errno.ENOSPC, errno.EIO])
def test_a_disk_that_takes_no_more_refuses_an_add_and_loses_nothing(fault, tmp_path, monkeypatch):
    replay, films, write = buffer(500, obs=SCREEN, disk=tmp_path), [noise(201), noise(451, 1)], os.pwrite
    add(replay, films[0])
    before = replay.stats()

    def failing(file, data, at):
        if at >= 2.5 * pages.PAGE:
            raise OSError(fault, os.strerror(fault))
        return write(file, data[:100_000], at)

    with monkeypatch.context() as patch:
        patch.setattr(*((pages, "_room", lambda _: 0) if fault == "margin" else (os, "pwrite", failing)))
        with pytest.raises(DiskFull, match=f"{tmp_path}, takes no more frames"):
            add(replay, films[1])
        assert replay.stats() == before and len(assert_holds(replay, films)) == 200
    add(replay, films[1])
    assert len(assert_holds(replay, films)) == 498


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_may_not_share_the_disk(tmp_path):
    replay = buffer(obs=SCREEN, disk=tmp_path)
    add(replay, noise(5))
    if not (child := os.fork()):
        try:
            replay.sample(1)
        finally:
            os._exit("forked process" in str(sys.exception()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1 and len(replay.sample(1)) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_keeps_no_batch_that_it_has_drawn(monkeypatch):
    """It has none of its parent's threads, so work that is queued for them would hold its batch for ever."""
    monkeypatch.setattr(decoding, "PART_BYTES", 84 * 84)
    replay = buffer(obs=SCREEN)
    add(replay, ball(50))
    replay.sample(512)
    if not (child := os.fork()):
        freed = False
        try:
            pixels = weakref.ref(replay.sample(64).obs.base)
            wait_for(lambda: pixels() is None, 10)
            freed = True
        finally:
            os._exit(freed)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_bad_options_are_named(tmp_path, caplog, monkeypatch):
    (tmp_path / "file").touch()
    for options, message in (
        ({"compress": "zip"}, "compress must be auto or none or lz4 or zstd"),
        ({"compress": True}, "compress must be auto or"),
        ({"disk": True}, "disk must be the path of a folder"),
        ({"disk": ""}, "disk must be the path of a folder"),
        ({"disk": "s3://bucket/frames"}, "a folder on each shard's node"),
        ({"disk": tmp_path / "file" / "below"}, "is no folder that can be written to"),
    ):
        with pytest.raises(InputError, match=message):
            buffer(obs=SCREEN, **options)
    buffer(disk=tmp_path)
    assert "disk has no effect" in caplog.text

    monkeypatch.setattr(plan, "free_memory", lambda: 10**9)
    monkeypatch.setattr(plan, "disk_room", lambda _: 5 * 10**9)
    with pytest.raises(InputError, match=r"needs 7\.1 GB at 7\.1 kB a step.*on a disk"):
        buffer(10**6, obs=SCREEN, compress="none")
    with pytest.raises(InputError, match=r"needs 7\.1 GB of disk.*room for 5 GB"):
        buffer(10**6, obs=SCREEN, compress="none", disk=tmp_path)
    assert buffer(10**6, obs=SCREEN).capacity == 10**6


def test_a_copy_has_its_own_frames(tmp_path):
    replay, films = buffer(150, obs=SCREEN, disk=tmp_path), [ball(101), noise(101), noise(101, 1)]
    add(replay, films[0])
    add(replay, films[1])
    held, twin = assert_holds(replay, films), copy.deepcopy(replay)
    add(replay, films[2])
    assert assert_holds(twin, films) == held


def test_a_thread_draws_images_after_the_main_thread_has_ended():
    program = """
import threading
from tests.replay.test_frames import *
replay = buffer(1000, obs=SCREEN)
add(replay, ball(900))
replay.sample(512)
threading.Thread(target=lambda: (threading.main_thread().join(), print(len(replay.sample(512))))).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "512\n"


@pytest.mark.parametrize("options", [{}, {"compress": "none", "shards": 3}, {"compress": "zstd", "capacity": 900}])
def test_a_save_holds_compressed_frames_and_loads_under_other_options(options, tmp_path):
    replay, films = buffer(700, obs=SCREEN, shards=2), [ball(150) + np.uint8(n) for n in range(6)]
    for frames in films:
        add(replay, frames)
        replay.save(tmp_path / "saved")
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.np?")) < 900 * 500
    loaded = ReplayBuffer.load(tmp_path / "saved", disk=tmp_path / "disk", **options)
    assert sorted(assert_holds(loaded, films)) == sorted(assert_holds(replay, films))


def test_vectors_become_frames_in_a_load_and_vectors_again(tmp_path):
    replay, films = buffer(obs=spaces.Box(0, 1, (300,))), [np.eye(300, dtype="f4")[:60]]
    add(replay, films[0])
    for compress, small in (("lz4", True), ("auto", False)):
        replay.save(tmp_path)
        replay = ReplayBuffer.load(tmp_path, compress=compress)
        assert len(assert_holds(replay, films)) == 59 and (replay.stats()["bytes"] < 60 * 200) == small


def test_a_load_is_refused_or_evicts_where_its_frames_do_not_fit(tmp_path, monkeypatch, caplog):
    replay, films = buffer(10**4, obs=SCREEN), [noise(500, seed) for seed in range(6)]
    for frames in films:
        add(replay, frames)
    replay.save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "free_memory", lambda: 10**7)
        with pytest.raises(InputError, match="The saved frames take 21 MB, but the memory has room for 10 MB"):
            ReplayBuffer.load(tmp_path)
        assert len(ReplayBuffer.load(tmp_path, disk=tmp_path)) == 6 * 499
    monkeypatch.setattr(pages.MemoryPages, "limit", lambda *_: 12)  # others take the memory after the check
    held = assert_holds(ReplayBuffer.load(tmp_path), films)
    assert 1500 < len(held) < 1800 and held[-1] == (5, 498) and "running out of memory" in caplog.text
