from dataclasses import replace

import numpy as np
import pytest

from distreplay import ReplayBuffer
from distreplay.replay.frames import decoding, packing, pages, store
from distreplay.replay.storage import layout, mirror
from tests.support.exercise import NAMED, Exercise
from tests.support.mirrors import HalfMirrored, Mirrored, MirroredApart
from tests.support.twin import Options


@pytest.mark.parametrize("name", NAMED)
def test_named_combinations(name, tmp_path):
    done = Exercise(NAMED[name], ReplayBuffer, 0, tmp_path).run(200)
    assert done.rows_checked > 300
    assert bool(done.relabelled) == bool(NAMED[name].strategy)
    assert done.stale or NAMED[name].alpha is None


@pytest.fixture
def small_parts(monkeypatch):
    """Frames cross pages, groups and threads' parts all the time. Under a codec's name, the goals are frames too."""
    monkeypatch.setattr(pages, "PAGE", 700)
    monkeypatch.setattr(store, "PAGE", 700)
    monkeypatch.setattr(packing, "GROUP", 7)
    monkeypatch.setattr(decoding, "PART_BYTES", 20_000)
    monkeypatch.setattr(layout, "LEAST_ARRAY", 1)
    monkeypatch.setattr(mirror, "COPIED_BYTES", 50)


@pytest.mark.parametrize("name", NAMED)
def test_named_combinations_with_frames(name, small_parts, tmp_path):
    number = list(NAMED).index(name)
    options = replace(NAMED[name], compress=("lz4", "auto", "zstd", "none")[number % 4], disk=number % 3 == 0)
    done = Exercise(options, ReplayBuffer, 1, tmp_path).run(100)
    assert done.rows_checked > 100 and done.replay.plan.layout.frames


@pytest.mark.parametrize("name", NAMED)
def test_named_combinations_with_sequences(name, tmp_path):
    options = replace(
        NAMED[name], capacity=90, sequences=[(4, 2, 2), (5, 0, 5), (3, 4, 1)][list(NAMED).index(name) % 3]
    )
    assert Exercise(options, ReplayBuffer, 2, tmp_path).run(150).sequences_checked > 50


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("turn", range(3))
def test_named_combinations_beside_a_learner(name, turn, small_parts, tmp_path):
    number = list(NAMED).index(name)
    kind = (Mirrored, MirroredApart, HalfMirrored)[(number + turn) % 3]
    changes = [
        {},
        {"compress": ("lz4", "auto", "zstd", "none")[number % 4], "disk": number % 3 == 0},
        {"compress": (None, "auto")[number % 2], "capacity": 90, "sequences": (4, 2, 2)},
    ]
    before = kind.from_device
    done = Exercise(replace(NAMED[name], **changes[turn]), kind, 3, tmp_path).run(60)
    assert done.rows_checked > 50
    assert kind.from_device > before or (kind is Mirrored and not done.replay.plan.layout.frames)


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(n, marks=pytest.mark.slow) for n in range(25, 45))])
@pytest.mark.parametrize("sequences", [False, True])
def test_random_combinations(seed, sequences, small_parts, tmp_path):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    strategy, shards = pick(None, None, None, "future", "final", "episode", "random"), pick(1, 2, 4)
    piece = None if strategy else pick(None, 1, 5)
    options = Options(
        shards=shards,
        capacity=shards * pick(13, 20, 300) + pick(0, 1),
        n_step=pick(1, 2, 5),
        gamma=pick(0.5, 1.0),
        alpha=pick(None, 0.0, 0.6, 1.0),
        stack=pick(1, 2, 4),
        past=pick(0, 0, 2),
        window=pick(1, 4),
        strategy=strategy,
        ends_at_goal=pick(True, False),
        env_goals=pick(True, False),
        recompute=pick(True, False),
        to_go=not piece and pick(True, False),
        clip=pick(None, "step", "sum"),
        masks=pick(True, False),
        demo_share=pick(0.0, 0.25),
        piece=piece,
    )
    options.residual = not options.recompute and pick(True, False)
    if seed >= 30:
        options.compress, options.disk = pick("auto", "none", "lz4", "zstd"), pick(True, False)
    if sequences:
        options.sequences = (length := pick(1, 3, 8), pick(0, 1, 5), pick(1, length, (length + 1) // 2))
    kind = (ReplayBuffer, MirroredApart, ReplayBuffer, Mirrored, HalfMirrored)[seed % 5]
    done = Exercise(options, kind, seed, tmp_path).run(80)
    assert done.rows_checked > 50 and bool(done.sequences_checked) == sequences
