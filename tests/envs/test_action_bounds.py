import numpy as np
import pytest

from distreplay.core.errors import InputError
from tests.support.simulators import setup_of
from tests.support.workers import collect_all

PLAIN = "env.id=Pendulum-v1"
VECTOR = "env.id=tests.support.envs.vector:OnDevice env.vector=true"


@pytest.mark.parametrize("random_steps", [0, 1000])
@pytest.mark.parametrize(
    ("env", "bounds"), [(PLAIN, [0.5, 1]), (VECTOR, [-3, 2]), (VECTOR, [[-1, 10], 20]), (VECTOR, [[0, 1], [1, 2]])]
)
def test_random_and_chosen_actions_keep_within_the_bounds(env, bounds, random_steps):
    setup = setup_of(f"{env} env.action_bounds={bounds} workers.envs=4 workers.random_steps={random_steps}")
    batch, _ = collect_all(setup, 200)
    low, high = map(np.array, bounds)
    shares = (batch.action - low) / (high - low)
    assert shares.min() >= 0 and shares.max() <= 1 and np.ptp(shares, 0).min() > 0.3
    assert (setup.agent.action.leaves["action"].high == high).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{PLAIN} env.action_bounds=[1]", r"must be \[low, high\]"),
        (f"{PLAIN} env.action_bounds=[]", r"must be \[low, high\]"),
        (f"{PLAIN} env.action_bounds=[a,1]", "must be a finite number"),
        (f"{PLAIN} env.action_bounds=[-.inf,1]", "must be a finite number"),
        (f"{PLAIN} env.action_bounds=[[[0],1],1]", "must be a finite number"),
        (f"{PLAIN} env.action_bounds=[1,1]", "each low must be below its high"),
        (f"{PLAIN} env.action_bounds=[-3,1]", "the env takes only.*Narrow them"),
        (f"{VECTOR} env.action_bounds=[[0,0,0],1]", r"a list of shape \(2,\)"),
        ("env.id=CartPole-v1 env.action_bounds=[0,1]", "one Box of floats"),
    ],
)
def test_bad_bounds_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        setup_of(overrides)
