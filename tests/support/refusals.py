"""The calls that either kind of buffer must refuse, with nothing changed."""

import dataclasses

import numpy as np
import pytest

from distreplay import Hindsight, Masks, Prioritized
from distreplay.replay.io.unpack_episodes import stream
from distreplay.replay.storage.drawing import DrawRequest
from distreplay.replay.storage.shard import Shard
from tests.support.buffers import GOALS, PLAIN, buffer, episode, goal_episode

OPTIONS = {
    "plain": {"priority": PLAIN},
    "pieces": {"priority": PLAIN, "masks": Masks(), "window": 6, "demo_share": 0.25},
    "hindsight": {
        "priority": Prioritized(eps=0),
        "further_priorities": {"other": PLAIN},
        "masks": Masks(),
        "n_step": 2,
        # It fails on any step whose cost is negative.
        "hindsight": Hindsight(lambda achieved, goal, info: np.where(info["cost"] < 0, np.nan, 1), fraction=1),
    },
}


def story(steps=8, cost=0.0, **more):
    return goal_episode(np.arange(steps + 1), 3, **{"info": {"cost": np.full(steps, cost)}, **more})


def plain(value):
    """A nested value with its arrays as lists, so that `==` compares all of it."""
    if dataclasses.is_dataclass(value):
        return plain(dataclasses.asdict(value))
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tobytes() if isinstance(value, np.ndarray) else value


def window_lengths(shard):
    return {name: list(priority.windows) for name, priority in shard.store.priorities.items()}


def whole_state(replay, folder):
    router, shards = replay.router, []
    for handle in router.handles:
        held = handle.call(Shard.snapshot).result()
        held["pushes"] = [counts for _, *counts in held["pushes"]]  # each router has a random name
        held["rows"] = handle.call(Shard.read, held["tail"], held["head"], 10**9).result(), list(stream(handle))
        shards.append({**held, "trees": None if handle.remote else window_lengths(handle.target)})
    files = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    saved = replay._segments and (replay._segments.path, replay._segments.log(0).entry)
    return (
        plain([replay.state(), replay._next_id, router.prefetchers, router.settle(True), shards]),
        files,
        plain(saved),
    )


def refusals(replay, folder):
    """Calls that the buffer must refuse, by method. Most are wrong only in what is checked last."""
    good, keys, nan = story(), replay.keys()[:2], np.full(8, np.nan)
    foreign = buffer().encode(episode(8))
    calls = {
        "add": [
            lambda: replay.add(None),
            lambda: replay.add(story(reward=nan)),
            lambda: replay.add(story(id=2**63)),
            lambda: replay.add(good, nan),
            lambda: replay.add(good, {"unknown": np.ones(8)}),
        ],
        "add_all": [
            lambda: replay.add_all([good, good, story(info={})]),
            lambda: replay.add_all([good, good], [None, -np.ones(8)]),
            lambda: replay.add_all([good], []),
        ],
        "encode": [lambda: replay.encode(story(reward=nan))],
        "add_rows": [lambda: replay.add_rows([foreign])],
        "writer": [lambda: replay.writer(piece_steps=0), lambda: replay.writer().step(0, 0, 0, False, False)],
        "sample": [
            lambda: replay.sample(0),
            lambda: replay.sample(10**30),
            lambda: replay.sample(4, beta=2),
            lambda: replay.sample(4, by="unknown"),
        ],
        "sample_windows": [
            lambda: replay.sample_windows(4, 9),
            lambda: replay.sample_windows(4, 100_000, uniform=True),
            lambda: replay.sample_windows(4, 100_000),
            lambda: replay.sample_windows(4, 10**30),
            lambda: replay.sample_windows(2**24, 2**24),
            lambda: replay.sample_windows(4, 7, beta=-1),
        ],
        "sample_episodes": [lambda: replay.sample_episodes(1000), lambda: replay.sample_episodes(1, beta=np.nan)],
        "draw": [lambda: replay.draw(DrawRequest(length=10), 4, 0.4)],
        "batches": [
            lambda: replay.batches(4, ends_only=True),
            lambda: replay.batches(4, length=10**30),
            lambda: replay.batches(4, length=7, max_staleness=-1),
        ],
        "update_priorities": [
            lambda: replay.update_priorities(keys, [5, np.inf]),
            lambda: replay.update_priorities(keys, [5]),
            lambda: replay.update_priorities(keys, [5, 5], by="unknown"),
        ],
        "set_aside": [lambda: replay.set_aside(0), lambda: replay.set_aside([0, 0.5])],
        "put_back": [lambda: replay.put_back([0, 2**63])],
        "sample_sequences": [lambda: replay.sample_sequences(4)],
        "get": [lambda: replay.get([*keys, -5])],
        "get_priorities": [lambda: replay.get_priorities([*keys, -5]), lambda: replay.get_priorities([0.5])],
        "save": [lambda: replay.save(folder / "file"), lambda: replay.save(folder / "file" / "below")],
        "load": [
            lambda: type(replay).load(folder / "absent"),
            lambda: type(replay).load(folder / "saved", hindsight=replay.hindsight, n_step=10**30),
        ],
        "load_state": [lambda: replay.load_state({"rng": {"bit_generator": "other"}, "turn": 1})],
    }
    if replay.spec.demo_share:  # one shard holds a piece, so it refuses what the others go ahead with
        calls["sample_windows"].append(lambda: replay.sample_windows(4, 7))
        calls["sample_episodes"].append(lambda: replay.sample_episodes(1))
        calls["batches"].append(lambda: next(replay.batches(4, length=7)))
    else:
        calls["add"].append(lambda: replay.add(good, demo=True))
        calls["batches"].append(lambda: replay.batches(4, length=100_000))
    if replay.hindsight:
        calls["add"] += [lambda: replay.add(story(3000)), lambda: replay.add(story(start=2))]
        calls["sample"].append(lambda: replay.sample(2000, uniform=True))
        calls["sample_windows"].append(lambda: replay.sample_windows(2000, 7, uniform=True))
        calls["sample_episodes"].append(lambda: replay.sample_episodes(len(replay) // 8, uniform=True))
        calls["batches"].append(lambda: next(replay.batches(2000, uniform=True, max_staleness=0)))
    return calls


def use(replay, rng):
    """Make one random call that works, and return all that it gives."""
    move = rng.integers(4)
    if move == 0:
        return replay.add(story(), rng.random(8), demo=bool(replay.spec.demo_share and rng.random() < 0.3))
    if move == 1 and not replay.spec.demo_share:
        return plain(replay.sample_episodes(2))
    batch = replay.sample(8) if move == 2 else replay.sample_windows(8, int(rng.integers(2, 7)))
    replay.update_priorities(batch.key, rng.random(batch.key.shape))
    return plain(batch)


def check_refusals(name, kind, shards, folder, rounds=None):
    """Make the refused calls in a random order, and compare after each, or only after each of some `rounds`."""
    options = {"obs": GOALS, "info": {"cost": float}, "shards": shards, **OPTIONS[name]}
    with buffer(2000, kind, **options) as replay, buffer(2000, **options) as twin:
        for one in (replay, twin):
            for _ in range(2):
                one.add(story())
            if name == "pieces":
                one.add(story(after=5, continues=True))
            if name == "hindsight":  # only uniform draws meet the step on which the reward function fails
                one.add(story(cost=-1.0), {"main": np.zeros(8), "other": np.zeros(8)})
            for length in range(2, 7):  # more than are kept, so that a further tree would push one out
                one.sample_windows(1, length)
        (folder / "file").touch()
        replay.save(folder / "saved")
        calls = [call for group in refusals(replay, folder).values() for call in group]
        order = np.random.default_rng(0).permutation(len(calls))
        for seed, group in enumerate(np.array_split(order, rounds or len(calls))):
            before, lines = whole_state(replay, folder), [calls[i].__code__.co_firstlineno for i in group]
            for i in group:
                with pytest.raises(ValueError):
                    calls[i]()
            assert whole_state(replay, folder) == before, f"the calls on lines {lines}"
            assert use(replay, np.random.default_rng(seed)) == use(twin, np.random.default_rng(seed)), lines
        assert replay.stats() == twin.stats()
