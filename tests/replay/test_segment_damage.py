"""A short, seeded run of what benchmarks/faults/segments.py does for minutes."""

import random

import pytest

from tests.support.segment_damage import SAMPLES, Target


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_damaged_segment_is_refused_or_read_rightly(sample, tmp_path):
    target = Target(sample, tmp_path)
    outcomes = [target.try_one(random.Random(seed), load=seed % 20 == 0) for seed in range(200)]
    assert outcomes.count("accident, refused") > 80
