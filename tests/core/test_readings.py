import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from distreplay.core.readings import AbsurdReading, ReadingLimits, check_reward
from distreplay.core.spaces import Space
from distreplay.core.values import BadValue

FLOAT32, INT32, INT64 = np.finfo(np.float32), np.iinfo(np.int32), np.iinfo(np.int64)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "allowed", "absurd"),
    [
        (-1, 1, np.float32, [1.01, -255, 65_535], [3.4e38, -1e20, 1e12, 1e9, 1e5]),
        (-50, 8, np.float32, [4e5], [9e5]),
        (0, 1e-3, np.float32, [5e4], [1e6]),
        (-np.inf, np.inf, np.float32, [-5e7], [3.4e38, -1e9]),
        (0, np.inf, np.float64, [2e6], [1e300, 1e9]),
        (FLOAT32.min, FLOAT32.max, np.float32, [5e7], [FLOAT32.max, 1e9]),
        (0, 1e10, np.float64, [1e9, 2e10], [1e12]),
        (INT32.min, INT32.max, np.int32, [70_000], [INT32.min, INT32.max]),
        (0, 4095, np.int64, [65_535], [INT64.min, 2**32 - 1]),
        (0, 255, np.uint8, [255], []),
        (-1, 1, np.float16, [65_000], []),
    ],
)
def test_only_readings_far_past_any_sloppy_bound_are_absurd(low, high, dtype, allowed, absurd):
    limits = ReadingLimits(Space.of(Box(low, high, (3,), dtype)))
    for value in allowed:
        limits.check({"obs": np.array([0, value, 0], dtype)})
    for value in absurd:
        with pytest.raises(AbsurdReading, match=r"obs\[1\] is .* absurd"):
            limits.check({"obs": np.array([0, value, 0], dtype)})


def test_each_element_has_the_limit_of_its_own_bounds():
    limits = ReadingLimits(Space.of(Box(np.zeros(2), np.array([1, 1e12]), dtype=np.float64)))
    limits.check({"obs": np.array([1, 1e12])})
    with pytest.raises(AbsurdReading, match=r"obs\[0\]"):
        limits.check({"obs": np.array([1e12, 1])})


def test_the_earliest_step_is_named_whichever_leaf_holds_it():
    limits = ReadingLimits(Space.of(Dict(arm=Box(-1, 1, (2,)), force=Box(-1, 1, ()), mode=Discrete(3))))
    leaves = {"arm": np.zeros((5, 2), np.float32), "force": np.zeros(5, np.float32), "mode": np.zeros(5, int)}
    leaves["arm"][4, 0] = 1e20
    leaves["force"][2] = -3.4e38
    assert [error.row for error in limits.find(leaves)] == [2, 4]
    with pytest.raises(AbsurdReading, match=r"obs\['force'\] is -3.4e\+38 at step 12"):
        limits.check(leaves, start=10)


def test_an_action_keeps_closer_to_its_bounds():
    limits = ReadingLimits(Space.of(Box(-2, 2, (1,)), "action"))
    limits.check({"action": np.array([180], np.float32)})
    with pytest.raises(AbsurdReading, match=r"action is 6.55e\+04"):
        limits.check({"action": np.array([65_535], np.float32)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [100, 101, 300, 350])
def test_one_bad_reading_is_found_anywhere_among_many_envs(rows, dtype):
    space = Space.of(Box(-1, 1, (100,), dtype))
    for row in (0, rows // 2, rows - 1):
        obs = np.ones((rows, 100), dtype)
        obs[row, row % 100] = np.finfo(dtype).max
        space.convert(obs, (rows,))
        assert [error.row for error in ReadingLimits(space).find({"obs": obs})] == [row]
        obs[row, row % 100] = np.nan
        with pytest.raises(BadValue, match="obs is nan") as caught:
            space.convert(obs, (rows,))
        assert caught.value.row == row


def test_rewards():
    check_reward(-999_999)
    check_reward(np.zeros(0))
    with pytest.raises(AbsurdReading, match=r"reward is 1e\+09,"):
        check_reward(1e9)
    with pytest.raises(AbsurdReading, match="at step 1") as caught:
        check_reward(np.array([0, -1e20], np.float32), start=0)
    assert caught.value.row == 1
