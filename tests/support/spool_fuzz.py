"""One seeded case of damage to a spool, with the check of what comes out of it. It needs neither torch nor a run."""

import numpy as np
import safetensors.numpy

from distreplay.client.message import Message
from distreplay.client.pieces import STEPS, TAKE_BACK, parse
from distreplay.client.protocol import RunDescription
from distreplay.client.spool import Spool
from distreplay.client.stamp import StampedPolicy
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from tests.support import spools

RUN_ID = "0123456789abcdef"
POLICY = StampedPolicy(RUN_ID, 7, 99, b"a model" * 40)


def box(shape, dtype="float32", root="obs"):
    return Space({"kind": "box", "shape": shape, "dtype": dtype, "low": "-inf", "high": "inf"}, root)


def random_run(rng):
    whole = rng.random() < 0.25
    return RunDescription(
        obs=box([int(rng.choice([1, 3, 40, 400]))]),
        action=box([1], root="action"),
        info={},
        track=(),
        memory_size=0,
        piece_steps=None if whole else int(rng.integers(1, 30)),
        history=0 if whole else int(rng.integers(3)),
        lookahead=int(rng.integers(3)),
        success="last",
        max_message_bytes=10**6,
        id=RUN_ID,
        max_episode_steps=int(rng.integers(5, 60)) if whole else None,
    )


def observation(run, number):
    """What the robot sees before the step of that number. Its reward is its number, and its action minus that."""
    return number + np.arange(run.obs.leaves["obs"].shape[0], dtype=np.float32) / 1024


def play(spool, lengths):
    """Record episodes that terminate. Returns the range of each one's numbers."""
    episodes = []
    number = 0
    for length in lengths:
        episodes.append(range(number, number + length))
        spools.begin(spool, {"obs": observation(spool.run, number)})
        for number in episodes[-1]:
            obs = {"obs": observation(spool.run, number + 1)}
            ends = number == episodes[-1][-1], False
            spools.step(spool, [-number], obs, number, ends, {})
        number += 1
    return episodes


def drain(spool):
    """Yield each stretch of a spool, with its tensors as the library reads them from its message."""
    while spool.ready:
        piece = spool.ready[0]
        for stretch in [] if piece.kind == TAKE_BACK else spool.read(piece):
            message = Message([spool.tensors(piece, stretch)])
            file = b"".join(message.part(start, 777) for start in range(0, message.size, 777))
            yield stretch, {name[2:]: values for name, values in safetensors.numpy.load(file).items()}
        spool.confirm(piece)


def mutated(rng, data, others):
    data = bytearray(data)
    at = int(rng.integers(max(len(data), 1)))
    kind = rng.integers(9)
    if kind <= 1 and data:
        data[at] ^= 1 << int(rng.integers(8))
    elif kind == 2:
        sector = slice(at // 512 * 512, at // 512 * 512 + 512)
        data[sector] = bytes(len(data[sector]))
    elif kind == 3:
        data[at : at + 50] = rng.bytes(len(data[at : at + 50]))
    elif kind == 4:
        del data[at:]
    elif kind == 5:
        data += bytes(int(rng.integers(1, 3000))) if rng.random() < 0.5 else rng.bytes(int(rng.integers(1, 3000)))
    elif kind == 6:  # a stale block of another file
        other = others[rng.integers(len(others))]
        data[at:] = other[at : len(data)].ljust(len(data) - at, b"\xff")
    elif kind == 7:
        data[at:at] = rng.bytes(int(rng.integers(1, 9)))
    else:
        return None
    return bytes(data)


def numbers_at_risk(path, before, after, run, size):
    """The steps that may be lost: that of each changed record, the next, and those that need it as their history."""
    piece = parse(path)
    changed = [i for i in range(len(before) // size) if before[i * size :][:size] != (after or b"")[i * size :][:size]]
    first = piece.first - piece.before
    return {number for i in changed for number in range(first + i - 1, first + i + 1 + run.history)}


def run_case(seed, folder):
    """Raises AssertionError for a wrong value or a needless loss. Returns what came of the damage."""
    rng = np.random.default_rng(seed)
    run = random_run(rng)
    spool = Spool(folder, 10**9)
    spool.use_for(run)
    spool.save_policy(run, POLICY)
    episodes = play(spool, rng.integers(1, 50, rng.integers(1, 5)).tolist())
    size = spool.dtype.itemsize
    spool.close()

    files = {path: path.read_bytes() for path in sorted(folder.rglob("*.*")) if path.name != ".lock"}
    paths = list(files)
    at_risk = set()
    changed = {}
    for index in set(rng.integers(len(paths), size=rng.integers(1, 4)).tolist()):
        path = paths[index]
        changed[path] = mutated(rng, files[path], list(files.values()))
        if changed[path] is None:
            path.unlink()
        else:
            path.write_bytes(changed[path])
        if path.suffix == STEPS:
            at_risk |= numbers_at_risk(path, files[path], changed[path], run, size)

    spool = Spool(folder, 10**9)
    try:
        saved = spool.files.saved_run()
        assert saved in (None, run)
        spool.use_for(run)
        policy = spool.policy_of(run)
        found = list(drain(spool))
    except InputError as error:
        assert "has format version" in str(error)
        return "refused"
    finally:
        spool.close()
    assert policy == POLICY or (policy is None and folder / "policy.onnx" in changed)

    arrived = []
    for stretch, tensors in found:
        numbers = np.arange(len(tensors["reward"]) + 1) + stretch.first - tensors["before"]
        (episode,) = [episode for episode in episodes if stretch.first in episode]
        assert numbers[0] in episode and numbers[-2] in episode
        assert np.array_equal(tensors["obs"], [observation(run, int(number)) for number in numbers])
        assert np.array_equal(tensors["reward"], numbers[:-1])
        assert np.array_equal(tensors["action"][:, 0], -numbers[:-1])
        assert tensors["terminated"] == (numbers[-2] == episode[-1] and not tensors["continues"])
        assert tensors["start"] == (numbers[0] - episode[0] if run.piece_steps else 0)
        assert not tensors["start"] or tensors["before"] >= run.history
        own = numbers[tensors["before"] : len(numbers) - 1 - tensors["after"]].tolist()
        arrived += own
        if "return" in tensors:
            assert (tensors["return"], tensors["length"]) == (sum(episode), len(episode))
            assert own[-1] == episode[-1]
            assert set(episode) <= set(arrived) or None in changed.values()
    assert arrived == sorted(set(arrived))
    lost = set(range(episodes[-1].stop)) - set(arrived)
    assert lost <= at_risk, (lost, at_risk)
    if all(data is not None and len(data) == len(files[path]) for path, data in changed.items()):
        assert spool.damaged_steps == len(lost)
        kept = [path.read_bytes() for path in folder.glob("damaged/*")]
        assert all(data in kept for path, data in changed.items() if path.suffix == STEPS and data != files[path])
    return "steps set aside" if lost else "whole"
