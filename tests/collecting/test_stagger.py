"""With many envs, first episodes time out one after another."""

import numpy as np
import pytest

from distreplay.collecting.evaluator import Evaluator
from distreplay.collecting.messages import Lease
from tests.support.envs.levels import LEVELS
from tests.support.envs.lockstep import LOCKSTEP
from tests.support.workers import dqn_setup, first_snapshot, local_worker

ENVS = 32
LIMIT = 4


def played(overrides, turns=3 * LIMIT):
    """Return the lengths of the episodes that ended in each row, the stored steps, and the last lease's result."""
    setup = dqn_setup(f"workers.envs={ENVS} {overrides}")
    worker, replay = local_worker(setup, track=setup.config.run.track)
    loop = worker._loop
    lengths = [[0] for _ in loop.envs.all]
    step = loop.step

    def counted(*args, **kwargs):
        steps = step(*args, **kwargs)
        for row, ended in zip(steps.envs, steps.ended, strict=True):
            lengths[row][-1] += 1
            lengths[row] += [0] * int(ended)
        return steps

    loop.step = counted
    result = worker.collect(Lease(turns * len(lengths), 0, 60), first_snapshot(setup))
    assert result.error is None
    worker.finish()
    worker.close()
    return [row[:-1] for row in lengths], replay.get(replay.keys()), result


@pytest.mark.parametrize(
    "env",
    [
        "env.id=MountainCar-v0",
        "env.id=MountainCar-v0 env.action_repeat=2 env.wrappers=[gymnasium.wrappers:RecordEpisodeStatistics]",
        "env.id=envpool:MountainCar-v0",
        "env.id=envpool:MountainCar-v0 env.action_repeat=2 env.frame_stack=2",
        f"{LEVELS}:Levels env.vector=true",
        f"{LEVELS}:Levels env.vector=true env.action_repeat=2",
        f"{LEVELS}:Pair",
    ],
)
def test_first_episodes_are_spread_truncated_and_not_scored(env):
    limit = 2 if ":Levels" in env else LIMIT
    lengths, steps, result = played(f"{env} env.max_episode_steps={limit}")
    counts = np.bincount([row[0] for row in lengths])[1:]
    team = len(lengths) // ENVS
    assert len(counts) == limit
    assert np.ptp(counts) <= team
    assert {length for row in lengths for length in row[1:]} == {limit}
    assert not steps.terminated.any()
    assert set(result.outcomes["length"]) == {limit}
    assert len(result.outcomes) * team == sum(row.count(limit) for row in lengths)
    if "MountainCar" in env:  # whose position moves by its new velocity, but not at a reset
        before, after = steps.obs.reshape(len(steps.obs), -1), steps.next_obs.reshape(len(steps.obs), -1)
        assert abs(after[:, -2] - before[:, -2]).max() < 0.03
        assert set(result.outcomes["score"]) == {-limit * (2 if "repeat" in env else 1)}


def test_envpool_is_staggered_over_its_own_limit():
    lengths, _, result = played("env.id=envpool:MountainCar-v0 replay.capacity=20_000", turns=420)
    assert sorted(row[0] for row in lengths) == [-(-200 * (env + 1) // ENVS) for env in range(ENVS)]
    assert {row[1] for row in lengths} == set(result.outcomes["length"]) == {200}


def test_an_env_that_outlasts_its_registered_limit_is_scored_whole():
    lengths, _, result = played(
        "env.id=distreplay/Dot-v0 env.wrappers=[tests.support.envs.levels:Longer] agent={name: sac}", 60
    )
    assert max(row[0] for row in lengths) == 25
    assert set(result.outcomes["length"]) == {25}


def test_a_first_episode_that_ends_by_itself_is_scored():
    lengths, _, result = played("env.max_episode_steps=3200", turns=60)
    assert sorted(result.outcomes["length"]) == sorted(length for row in lengths for length in row)


def test_a_shortened_episode_gives_no_final_info():
    _, _, result = played("env.id=envpool:MountainCar-v0 env.max_episode_steps=4 run.track=[elapsed_step]")
    total, count = result.tracked["final_info/elapsed_step"]
    assert total == LIMIT * count


@pytest.mark.parametrize(
    "overrides",
    [
        "env.id=MountainCar-v0 env.max_episode_steps=4 workers.envs=31",
        "env.id=MountainCar-v0 env.max_episode_steps=4 workers.stagger=false",
        "env.vector=true env.max_episode_steps=4",
        f"{LOCKSTEP} env.kwargs.length=4 agent={{name: sac, hidden: [8]}}",
    ],
)
def test_few_envs_and_those_that_reset_themselves_are_left_alone(overrides):
    lengths, _, _ = played(overrides)
    assert {length for row in lengths for length in row} == {LIMIT}


def test_evaluations_are_whole():
    setup = dqn_setup("env.id=MountainCar-v0 env.max_episode_steps=4 workers.envs=32 eval={envs: 32, episodes: 32}")
    evaluator = Evaluator(setup.eval_env, setup.agent, setup.config.eval, setup.seed("evaluator"))
    evaluator.begin(first_snapshot(setup))
    assert evaluator.advance().mean_length == LIMIT
