"""Images that are built on the learner's device, against those that NumPy gives for the same draws."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces

from distreplay import Derived
from distreplay.learning.stacks import StackBuilder
from distreplay.learning.transfer import PinnedTransfer, Transfer
from distreplay.replay.frames import decoding
from tests.support.buffers import buffer
from tests.support.fake_cuda import fake_cuda
from tests.support.frames import SCREEN, add, assert_holds, noise
from tests.support.twin import film


def filled(dtype, shape, **options):
    """Two cameras, one of them stacked. Frames repeat, and episodes are shorter than a window."""
    stack = spaces.Box(0, 255, (4, *shape), dtype)
    replay = buffer(300, obs=spaces.Dict(stack=stack, single=SCREEN), frame_stack={"stack": 4}, shards=2, **options)
    rng = np.random.default_rng(0)
    for number, count in enumerate((40, 3, 25, 8)):
        frames = film(count, rng, shape).astype(dtype)
        frames[2] = frames[1]
        add(replay, {"stack": frames, "single": noise(count, number)})
    return replay


DRAWS = {
    "transitions": lambda replay, **how: next(replay.batches(32, **how)),
    "windows": lambda replay, **how: next(replay.batches(8, length=5, **how)),
    "ends": lambda replay, **how: next(replay.batches(8, length=5, ends_only=True, **how)),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize(("dtype", "shape"), [("uint8", (32, 32)), ("uint8", (33, 35)), ("float32", (3, 19, 21))])
def test_they_equal_numpys_and_the_host_never_waits(device, draw, dtype, shape):
    options = {"n_step": 3, "derived": Derived(return_to_go=True)}
    expected = draw(filled(dtype, shape, **options))
    with fake_cuda() if device == "cuda" else contextlib.nullcontext() as gpu:
        where = torch.device(device)
        images = StackBuilder(PinnedTransfer(where) if gpu else Transfer(), where)
        with gpu.no_waits() if gpu else contextlib.nullcontext():
            batch = draw(filled(dtype, shape, **options), images=images)
        for name in ("obs", "next_obs", "final_obs"):
            for key, array in (getattr(expected, name, None) or {}).items():
                tensor = getattr(batch, name)[key]
                assert tensor.device.type == device
                np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)


def test_padding_is_zeros_though_a_frame_starts_where_its_reference_points():
    replay = buffer(obs=SCREEN, whole_episodes=True)
    add(replay, noise(6))
    add(replay, noise(2, 1))
    columns = replay._sampler.episodes(None, 2)
    expected = replay._unpack(dict(columns), None, 0).obs
    built = replay._unpack(columns, None, 0, images=StackBuilder(Transfer(), torch.device("cpu"))).obs
    assert np.array_equal(built.numpy(), expected) and (expected.reshape(12, -1).max(1) == 0).sum() == 4


def test_each_distinct_frame_is_sent_once():
    sent = []

    class Watched(Transfer):
        def send(self, batches):
            sent.append(batches)
            return batches

    replay = buffer(1000, obs=spaces.Box(0, 255, (4, 84, 84), np.uint8), frame_stack=4)
    frames = noise(900)
    add(replay, frames)
    batch = next(replay.batches(64, images=StackBuilder(Watched(), torch.device("cpu"))))
    needed = {max(step + offset, 0) for step in batch.step for offset in range(-3, 2)}
    (pixels,) = sent
    assert sorted(frame.tobytes() for frame in pixels.numpy()) == sorted(frames[i].tobytes() for i in needed)


@pytest.mark.parametrize("cores", [1, 3, 12])
def test_frames_are_decoded_on_as_many_threads_as_there_are_cores(cores, monkeypatch):
    replay = buffer(1000, obs=SCREEN)
    frames = noise(cores * 40 + 1)
    add(replay, frames)
    all_at_work = threading.Barrier(cores, timeout=60)
    decode_part = decoding._decode_part

    def with_the_others(*args):
        all_at_work.wait()
        decode_part(*args)

    monkeypatch.setattr(decoding, "_decode_part", with_the_others)
    monkeypatch.setattr(decoding, "_cores", lambda: cores)
    decoding._pool.cache_clear()
    try:
        assert len(assert_holds(replay, [frames])) == cores * 40
    finally:
        decoding._pool.cache_clear()
