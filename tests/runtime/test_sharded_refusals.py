"""Calls that a ShardedReplay refuses, on a real Ray."""

import numpy as np
import pytest

from distreplay import ShardedReplay
from tests.support.buffers import PLAIN, buffer, episode
from tests.support.refusals import check_refusals

pytestmark = pytest.mark.usefixtures("ray_session")


def test_a_refused_call_changes_nothing(tmp_path):
    check_refusals("hindsight", ShardedReplay, 2, tmp_path, rounds=4)


def test_a_refused_iterator_holds_back_no_updates_and_a_closed_buffer_writes_nothing(tmp_path):
    with buffer(100, ShardedReplay, priority=PLAIN, shards=1) as replay:
        replay.add(episode(8))
        batches = replay.batches(4, length=3, max_staleness=6)
        next(batches)
        replay.add(episode(8, continues=True), np.ones(8))
        with pytest.raises(ValueError, match="window=3"):
            for _ in range(7):
                next(batches)
        assert replay.router.prefetchers == 0
    with pytest.raises(ValueError, match="closed"):
        replay.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())
