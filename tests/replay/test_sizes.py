"""Each size that a buffer takes has a limit, which its refusal states."""

import numpy as np
import pytest
from gymnasium import spaces

from distreplay import Derived, Episode, Masks, ReplayBuffer
from distreplay.core.errors import InputError
from distreplay.replay import plan
from tests.support.buffers import buffer, episode

CALLS = {
    "capacity": lambda n: buffer(n * 10**4),
    "shards": lambda n: buffer(shards=n),
    "n_step": lambda n: buffer(n_step=n),
    "window": lambda n: buffer(window=n),
    "frame_stack": lambda n: buffer(frame_stack=n),
    "frame_stack by key": lambda n: buffer(frame_stack={"obs": n}),
    "masks": lambda n: buffer(masks=Masks(n)),
    "past_actions": lambda n: buffer(derived=Derived(past_actions=n)),
    "extra": lambda n: buffer(extra={"x": ((n,), "float32")}),
    "info": lambda n: buffer(info={"x": (n, "bool")}),
    "sample": lambda n: buffer().sample(n),
    "sample_episodes": lambda n: buffer().sample_episodes(n),
    "sample_windows": lambda n: buffer().sample_windows(1, n),
    "batches": lambda n: buffer().batches(n),
    "batches of windows": lambda n: buffer().batches(1, length=n),
}


@pytest.mark.parametrize("size", [10**12, 10**30, 10**400], ids=["1e12", "1e30", "1e400"])
@pytest.mark.parametrize("name", CALLS)
def test_a_huge_size_is_refused_with_its_limit(name, size):
    with pytest.raises(InputError, match=r"must be at most \d"):
        CALLS[name](size)


def test_sizes_that_are_too_large_only_together_are_refused():
    with pytest.raises(InputError, match=r"extra/x of shape \(1000000, 1000000\), a step takes over 2 GB"):
        buffer(extra={"x": ((10**6, 10**6), "float32")})
    with pytest.raises(InputError, match=r"16,777,216 × 1,000,000 steps needs \d+ TB"):
        buffer().sample_windows(np.int32(2**24), np.int32(10**6))
    with pytest.raises(InputError, match="4 transitions needs 16 TB"):
        ReplayBuffer(spaces.Discrete(2), spaces.Discrete(10**12), 10, derived=Derived(one_hot=True)).sample(4)
    with pytest.raises(InputError, match="No window of 100 steps fits in capacity=100"):
        buffer(100).batches(1, length=100)


@pytest.mark.parametrize(
    "draw",
    [
        lambda replay: replay.sample(40),
        lambda replay: replay.sample_windows(8, 5),
        lambda replay: replay.sample_windows(8, 5, ends_only=True),
        lambda replay: replay.sample_episodes(1),
        lambda replay: replay.get(replay.keys()),
        lambda replay: next(replay.batches(8, length=5, decode=False)),
    ],
)
def test_a_draw_is_refused_only_if_its_arrays_do_not_fit_in_free_memory(draw, monkeypatch):
    replay = buffer(obs=spaces.Box(0, 1, (2, 1000)), frame_stack=2, storage={"obs": "uint8"})
    replay.add(Episode(obs=np.zeros((21, 1000)), action=[0] * 20, reward=[0] * 20, terminated=True))
    batch = draw(replay)
    taken = sum(obs.nbytes for obs in (batch.obs, batch.next_obs) if obs is not None)
    monkeypatch.setattr(plan, "SMALL_DRAW_BYTES", 0)
    monkeypatch.setattr(plan, "free_memory", lambda: 1.05 * taken)
    draw(replay)
    monkeypatch.setattr(plan, "free_memory", lambda: 0.95 * taken)
    with pytest.raises(InputError, match="is free"):
        draw(replay)


def test_the_largest_n_step_sums_to_the_end_and_is_loaded_again(tmp_path):
    replay = buffer(n_step=2**31 - 1, gamma=1)
    replay.add(episode(3, reward=[1, 2, 4]))
    replay.save(tmp_path)
    replay = ReplayBuffer.load(tmp_path)
    assert replay.get(replay.keys()).reward.tolist() == [7, 6, 4]
