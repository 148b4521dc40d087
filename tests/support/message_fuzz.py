"""Random messages, sound and damaged, and an independent check of what the reader makes of them."""

import io
import struct
import zlib
from collections import Counter

import numpy as np
import safetensors.numpy
from gymnasium import spaces

from distreplay import ReplayBuffer, SequenceSpec
from distreplay.client.compression import decompress
from distreplay.client.protocol import RunDescription
from distreplay.core.errors import InputError
from distreplay.runtime.ingest.messages import MessageReader
from distreplay.runtime.ingest.tensors import NotAMessage

UNIT = spaces.Box(-1, 1, (2,))
CAMERA = spaces.Box(0, 255, (2, 32, 32), np.uint8)
BUFFERS = [
    {"obs": {"arm": UNIT}},
    {"obs": {"arm": UNIT}, "n_step": 3, "info": {"cost": float}},
    {"obs": {"arm": UNIT, "/eye": CAMERA}, "frame_stack": {"/eye": 2}, "whole_episodes": True},
    {"obs": {"arm": UNIT}, "extra": {"memory": ((3,), "f4")}, "sequences": SequenceSpec(3, 2, state="memory")},
]
DTYPES = ["?", "u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"]
VALUES = [np.nan, np.inf, -np.inf, 3.4e38, -3.4e38, 1e300, 1e7, 2.0**31, 2.0**63, 2**31 - 2, -1, 0, 0.5, 1, 2, 3]
SCALARS = ["start", "before", "after", "continues", "terminated", "return", "success", "assisted", "rerecord"]
SCALARS += ["policy_id", "length"]
WORDS = [b"null", b"-1", b"1e9", b"99999999999999999999", b"[]", b"{}", b'"BF16"', b"true", b"\\ud800", b"[" * 5000]


def make_buffer(obs, capacity=200, **options):
    return ReplayBuffer(spaces.Dict(obs), UNIT, capacity, **{"seed": 0, "demo_share": 0.5, **options})


def reader_of(replay):
    spec = replay.spec
    run = RunDescription(
        obs=spec.stored,
        action=spec.action,
        info={name: shape for name, (shape, _) in spec.info.items()},
        track=("speed",),
        memory_size=3 * bool(spec.extra),
        piece_steps=replay.plan.piece_steps(20),
        history=spec.history,
        lookahead=spec.lookahead,
        success="last",
        max_message_bytes=10**6,
    )
    return MessageReader(replay.plan, run)


def pack(*episodes):
    named = {f"{i}/{name}": np.array(x) for i, tensors in enumerate(episodes) for name, x in tensors.items()}
    return safetensors.numpy.save(named)


def sound_episode(rng, spec):
    """A whole episode, or where the buffer takes them often a piece."""
    steps = int(rng.integers(1, 12))
    tensors = {"terminated": rng.random() < 0.5, "return": 1.0, "success": True}
    if not spec.whole_episodes and rng.random() < 0.5:
        steps += spec.history + spec.lookahead
        tensors = {"start": 9, "before": spec.history, "after": spec.lookahead, "continues": True, "terminated": False}
    tensors |= {"obs/arm": rng.uniform(-1.5, 1.5, (steps + 1, 2)), "action": rng.uniform(-1, 1, (steps, 2))}
    tensors |= {"reward": rng.normal(size=steps).astype("f4"), "intervened": rng.random(steps) < 0.3}
    tensors |= {"info/cost": rng.random(steps), "info/speed": rng.random(steps), "memory": rng.random((steps, 3))}
    if spec.frame_stack:
        frames = rng.integers(0, 256, (steps + 1, 32, 32), np.uint8)
        tensors["obs//eye"] = np.stack([np.concatenate([frames[:1], frames[:-1]]), frames], 1)
    return {name: np.array(values) for name, values in tensors.items()}


def damage_tensors(rng, tensors):
    name = rng.choice(list(tensors))
    values = tensors[name]
    match rng.integers(8):
        case 0:
            del tensors[name]
        case 1:
            tensors[name] = values.astype(rng.choice(DTYPES))
        case 2:
            tensors[name] = np.resize(values, rng.integers(0, 5, rng.integers(4)))
        case 3:
            tensors[name] = values[..., None]
        case 4:
            tensors[rng.choice(SCALARS)] = np.array(rng.choice(VALUES)).astype(rng.choice(DTYPES))
        case _ if values.size:
            tensors[name] = values.astype(float)
            tensors[name].flat[rng.integers(values.size)] = rng.choice(VALUES)


def damage_bytes(rng, body):
    header = 8 + int.from_bytes(body[:8], "little")
    at = int(rng.integers(min(header, len(body)) if rng.random() < 0.6 else len(body)))
    match rng.integers(5):
        case 0:
            return body[:at] + b"\0"
        case 1:
            return body[:at] + rng.bytes(rng.integers(1, 9)) + body[at:]
        case 2 if 8 <= at < header < 2**32:  # the header's length stays right
            text = body[8:at] + WORDS[rng.integers(len(WORDS))] + body[at + int(rng.integers(3)) : header]
            return len(text).to_bytes(8, "little") + text + body[header:]
        case _:
            return body[:at] + bytes([body[at] ^ 1 << int(rng.integers(8))]) + body[at + 1 :]


def compressed(rng, body):
    """Compress a message as the manual says, in blocks that begin anywhere. Some say wrong things of themselves."""
    at = min(8 + int.from_bytes(body[:8], "little"), len(body))
    parts = [body[:at]]
    sound = at >= 8 and at == 8 + int.from_bytes(body[:8], "little")
    while at < len(body):
        block = np.frombuffer(body[at : at + int(rng.integers(1, 20_000))], np.uint8)
        at += len(block)
        lag = int(rng.choice([0, 256, 1024, 5000]))
        differences = block.copy()
        if lag:
            differences[lag:] -= block[:-lag]
        stream = zlib.compress(differences.tobytes(), 1) if rng.random() < 0.7 else b""
        head = [len(block), len(stream), lag]
        if rng.random() < 0.1:
            sound = False
            which = rng.integers(3)
            head[which] = [0, 1, head[which] + 1, max(head[which] - 1, 0), 2**40, 2**64 - 1][rng.integers(6)]
        parts += [struct.pack("<QQQ", *head), stream or block.tobytes()]
    return b"".join(parts), sound


def decompressed(body):
    """The slow and trusting twin of `decompress`."""
    at = 8 + int.from_bytes(body[:8], "little")
    parts = [body[:at]]
    while at < len(body):
        size, stream_size, lag = struct.unpack_from("<QQQ", body, at)
        data = body[at + 24 : at + 24 + (stream_size or size)]
        at += 24 + len(data)
        data = zlib.decompress(data) if stream_size else data
        if stream_size and 0 < lag < size:
            rows = np.frombuffer(data + bytes(-size % lag), np.uint8).reshape(-1, lag)
            data = rows.cumsum(0, np.uint8).tobytes()[:size]
        parts.append(data)
    return b"".join(parts)


def through_compression(rng, body):
    """Return what a message is once it was compressed, perhaps damaged, and unpacked. None: it is refused."""
    packed, sound = compressed(rng, body)
    size = len(body)
    if rng.random() < 0.2:
        sound = False
        packed = damage_bytes(rng, packed)
    if rng.random() < 0.1:
        sound = False
        size = int(rng.choice([0, size - 1, size + 1, 10**6]))
    try:
        found = bytes(decompress(io.BytesIO(packed), size))
    except ValueError as error:
        assert not sound and 10 < len(str(error)) < 1000
        return None
    assert len(found) == size and found == decompressed(packed) and (found == body or not sound)
    return found


def check_arrival(replay, arrival, sent):
    """Each own step is stored once with the values that were sent, and no absurd number is near one that is drawn."""
    steps = len(sent["reward"])
    own = range(int(np.sum(sent.get("before", 0))), steps - int(np.sum(sent.get("after", 0))))
    obs = sent["obs/arm"].astype("f4")
    marks = sent.get("intervened", np.zeros(steps)).ravel() != 0
    columns = obs[:-1], obs[1:], sent["action"].astype("f4"), sent["reward"].astype("f4"), marks
    expected = Counter(b"".join(column[t].tobytes() for column in columns) for t in own)

    rows = replay.plan.layout.unpack(arrival.block)
    columns = rows["obs/arm"], rows["obs/arm"][1:], rows["action/action"], rows["reward"], rows["flags"] & 16 != 0
    found = Counter(b"".join(column[t].tobytes() for column in columns) for t in np.flatnonzero(rows["flags"] & 1))
    assert found == expected and arrival.stop - arrival.first == len(own)

    sound = rows[rows["episode"] != arrival.spoiled.id] if arrival.spoiled else rows
    limits = {"obs/arm": 1e6, "action/action": 1e3, "reward": 1e8, "extra/memory": 1e8, "info/cost": 1e30}
    assert all((np.abs(sound[name]) <= limit).all() for name, limit in limits.items() if name in rows.dtype.names)
    assert not any(np.isinf(values).any() for values in arrival.tracked.values())
    replay.add_rows([sound])
    batch = replay.sample(4)
    assert np.abs([batch.obs["arm"], batch.next_obs["arm"]]).max() <= 1e6


class Fuzzer:
    def __init__(self):
        self.buffers = [make_buffer(**options) for options in BUFFERS]
        self.readers = [reader_of(replay) for replay in self.buffers]

    def case(self, seed):
        """Try one message, and return what became of it. Anything but a refusal or the right rows raises."""
        rng = np.random.default_rng(seed)
        replay = self.buffers[seed % len(BUFFERS)]
        episodes = [sound_episode(rng, replay.spec) for _ in range(rng.integers(1, 4))]
        to_tensors, to_bytes = rng.integers(0, 3, 2) * (rng.random(2) < [0.9, 0.4])
        with np.errstate(all="ignore"):
            for _ in range(to_tensors):
                damage_tensors(rng, episodes[rng.integers(len(episodes))])
        body = pack(*episodes)
        for _ in range(to_bytes):
            body = damage_bytes(rng, body)
        if rng.random() < 0.3:
            unpacked = through_compression(rng, body)
            if unpacked is None:
                return "not unpacked"
            to_bytes += unpacked != body
            body = unpacked
        try:
            arrivals = self.readers[seed % len(BUFFERS)].read("fuzz", 1000, body)
        except InputError as error:
            assert (to_tensors or to_bytes) and 10 < len(str(error)) < 1000
            return "no message" if isinstance(error, NotAMessage) else "refused"
        assert to_tensors or to_bytes or len(arrivals) == len(episodes)
        try:
            tensors = safetensors.numpy.load(body)
        except safetensors.SafetensorError as error:  # it is stricter about JSON, such as a lone surrogate in a name
            return f"read, where the library says {error}"
        for index, arrival in enumerate(arrivals):
            sent = {name.partition("/")[2]: x for name, x in tensors.items() if name.startswith(f"{index}/")}
            check_arrival(replay, arrival, sent)
        return "cut" if any(arrival.spoiled for arrival in arrivals) else "read"
