"""Frames travel compressed and arrive as they were, and no message unpacks to more than it says."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import safetensors.numpy

from distreplay.client.compression import decompress
from distreplay.client.message import Message
from tests.support.message_fuzz import decompressed, pack
from tests.support.station import post, proxy, station

pytestmark = pytest.mark.usefixtures("hurried")


def scene(count, shape=(60, 80), dtype=np.uint8):
    """A bright spot that moves over a background of noise."""
    frames = np.tile(np.random.default_rng(0).integers(256, size=shape).astype(dtype), (count, 1, 1))
    for step, frame in enumerate(frames):
        frame[step % 50 : step % 50 + 5, :5] = 255
    return frames


def stacked(frames, depth):
    return frames[np.maximum(np.arange(len(frames))[:, None] + np.arange(1 - depth, 1), 0)]


NOISE = np.random.default_rng(1).integers(256, size=(40, 60, 80), dtype=np.uint8)


@pytest.mark.parametrize(
    ("frames", "share"),
    [
        (scene(500), 0.02),
        (scene(40, dtype=np.float32), 0.05),
        (scene(3, (1100, 1000)), 0.4),
        (scene(80)[::2], 0.05),
        (stacked(NOISE, 4), 0.3),
        (NOISE, None),
    ],
)
def test_frames_shrink_and_come_back_bit_for_bit(frames, share):
    tensors = {"obs/eye": frames, "obs/noise": NOISE[:1], "reward": np.arange(3.0), "terminated": np.array(True)}
    message = Message([tensors], compressing=True, stacks=["obs/eye"] * (frames.ndim == 4))
    body = b"".join(message.part(start, 1777) for start in range(0, message.size, 1777))
    assert (message.unpacked is None) == (share is None)
    if share:
        assert len(body) - NOISE[0].nbytes < share * frames.nbytes
        assert decompress(io.BytesIO(body), message.unpacked) == decompressed(body)
        body = decompressed(body)
    np.testing.assert_equal(safetensors.numpy.load(body), {f"0/{name}": x for name, x in tensors.items()})


@pytest.mark.parametrize("compress", [True, False])
def test_a_camera_takes_less_of_the_link_also_in_parts(tmp_path, compress):
    frames = scene(21)
    sent = []
    with (
        station(tmp_path / "run", "env.spaces.obs={shape: [60, 80, 1], dtype: uint8}") as run,
        proxy(run.port, lambda body: 413 if compress and len(body) > 4000 else sent.append(body) or body) as (port, _),
        run.connect(tmp_path / "spool", f"http://127.0.0.1:{port}", compress=compress) as client,
    ):
        client.reset(frames[0, ..., None])
        for step in range(20):
            client.step([0], frames[step + 1, ..., None], step, step == 19, False)
        assert client.flush(60)
    assert np.array_equal(run.episodes[0]["obs"][..., 0], frames)
    assert sum(map(len, sent)) < frames.nbytes / 5 if compress else sum(map(len, sent)) > frames.nbytes


def bomb(claimed):
    """A message whose one block unpacks to 50 MB, and the size that it claims to have."""
    plain = pack({"reward": np.zeros(3)})[:-24]
    stream = zlib.compress(bytes(50_000_000), 1)
    return plain + struct.pack("<QQQ", claimed, len(stream), 0) + stream, len(plain) + claimed


def test_a_message_takes_no_more_memory_than_it_claims_and_may_claim_only_what_fits(tmp_path):
    body, size = bomb(2_000_000)
    tracemalloc.start()
    with pytest.raises(ValueError, match="does not unpack to its 2,000,000 bytes"):
        decompress(io.BytesIO(body), size)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size + 5_000_000
    with station(tmp_path / "run") as run:
        status, answer = post(run.port, f"/v1/actors/a/steps?first=0&unpacked={size}", body)
        assert status == 400 and "cannot be unpacked" in answer["error"]
        status, answer = post(run.port, "/v1/actors/a/steps?first=0&unpacked=50000000000", body)
        assert status == 422 and "Unpacked, the message has 50,000,000,000 bytes" in answer["error"]
