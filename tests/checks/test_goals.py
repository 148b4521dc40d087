"""Goal functions that disagree with their env are found at the start of a run, or during it."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from distreplay import Hindsight, ReplayBuffer
from distreplay.checks.goal_audit import GoalAudit
from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError, RunError
from distreplay.datasets import read_dataset
from tests.support.buffers import GOALS, buffer, goal_episode
from tests.support.envs.goals import Reach
from tests.support.runs import settings, summary, train

REACH = "env.id=tests.support.envs.goals:Reach replay.hindsight={}"
RESIDUAL, RECOMPUTE = "replay.hindsight.residual=true", "replay.hindsight.recompute=true"
ENDS = "env.kwargs.says_ends=true"


def wrapped(name, args):
    return f"env.wrappers=[{{name: 'tests.support.envs.goals:{name}', args: {{{args}}}}}]"


def check(overrides):
    return prepare(load_config("pendulum_sac", settings("unused", f"{REACH} {overrides}")).resolved())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (wrapped("Changed", "bonus: 10"), "Changed.*at its goal.*reward of 10, but.* gives 0.*recompute"),
        (f"{wrapped('Changed', 'bonus: 10, cost: 1')} {RESIDUAL}", "at its goal.*gives 0.*depends on the goal"),
        (wrapped("Changed", "cost: 1"), r"reward of -1\.\d+ .*gives -1\..*residual=true.*recompute=true"),
        (wrapped("Units", "factor: 1.25"), "near its goal.*gives 0 for the goals beneath.*but -1"),
        (wrapped("Units", "factor: 0.8"), "near its goal.*gives -1 for the goals beneath.*but 0"),
        (f"{wrapped('Units', 'factor: 2')} {RESIDUAL}", "goals beneath"),
        (f"{wrapped('Units', 'factor: 2')} {RECOMPUTE}", "goals beneath"),
        (f"{wrapped('UnitsUndone', 'factor: 2')} {ENDS}", "terminated=True, but its compute_terminated gives False"),
        (wrapped("Changed", "ends: true"), "terminated=True, but its compute_terminated gives False"),
        (f"env.action_repeat=2 {RESIDUAL}", "depends on the goal"),
        (f"env.kwargs.dense=true env.kwargs.scale=3 {RESIDUAL}", "3 times as much"),
        (f"{RESIDUAL} {RECOMPUTE}", "residual keeps.*recompute drops"),
    ],
)
def test_a_disagreement_that_random_steps_do_not_show_is_refused_at_the_start(overrides, message):
    with pytest.raises(InputError, match=message):
        check(overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        f"{wrapped('Changed', 'cost: 1')} {RESIDUAL}",
        f"{wrapped('Changed', 'cost: 1')} {RESIDUAL} env.kwargs.dense=true",
        f"{wrapped('Changed', 'bonus: 10')} {RECOMPUTE}",
        f"{wrapped('Changed', 'ends: true')} {ENDS}",
        wrapped("UnitsUndone", "factor: 2"),
        "env.reward=tests.support.envs.goals:from_success",
        f"env.action_repeat=2 {RECOMPUTE} {ENDS}",
        "env.kwargs.dense=true replay.storage={achieved_goal: float16, desired_goal: float16}",
    ],
)
def test_goal_functions_that_agree_pass_the_checks(overrides, caplog):
    assert check(overrides).replay.hindsight and "replay.hindsight:" not in caplog.text


def test_a_wrapper_that_ignores_the_moved_goal_is_warned_of_and_judged_by_real_steps(tmp_path, caplog):
    with pytest.raises(RunError, match=r"terminated=False at step 3.*gives True"):
        train(tmp_path, f"{REACH} {wrapped('Changed', 'ends: false')} {ENDS} workers.envs=1 env.kwargs.easy_from=30")
    assert "terminated=False, but its compute_terminated gives True" in caplog.text


def test_a_correct_wrapper_that_keeps_its_goal_trains(tmp_path):
    assert train(tmp_path, f"{REACH} env.wrappers=[tests.support.envs.goals:KeepsGoal] env.kwargs.easy_from=30") == 0


def test_a_reward_function_that_ignores_the_goal_is_warned_of(caplog):
    check("env.id=tests.support.envs.goals:Blind replay.info=[is_success]")
    assert "whether or not a step is at its goal" in caplog.text


def test_the_first_success_that_disagrees_stops_the_run_after_a_save(tmp_path):
    with pytest.raises(RunError, match=r"Reach.*reward of 10 at step 3 of an episode, but.* gives 0\."):
        train(tmp_path, f"{REACH} workers.envs=1 env.kwargs.easy_from=30 env.kwargs.bonus=10")
    assert 10 in [episode.reward[2] for episode in read_dataset(tmp_path) if len(episode) > 2]


def test_a_late_crash_stops_a_run_that_then_goes_on_with_residual(tmp_path):
    crashing = f"{REACH} workers.envs=1 env.kwargs.crash=5 env.kwargs.crash_at=130"
    with pytest.raises(RunError, match=r"reward of -6 .*gives -1\..*residual=true"):
        train(tmp_path, crashing)
    assert summary(tmp_path)["replay_size"] == summary(tmp_path)["env_steps"]
    assert train(tmp_path, f"{crashing} {RESIDUAL}", resume=True) == 0
    assert summary(tmp_path)["env_steps"] == 300


def audit_episodes(env, **options):
    replay = ReplayBuffer(
        env.observation_space,
        env.action_space,
        100,
        hindsight=Hindsight(env.compute_reward, compute_terminated=env.compute_terminated, **options),
    )
    audit, rng = GoalAudit(replay.plan, "Reach"), np.random.default_rng(0)
    writer = replay.writer(prepare=lambda episode: audit(replay.encode(episode)) or episode)
    for seed in range(40):
        writer.reset(env.reset(seed=seed)[0])
        result = [False] * 5
        while not any(result[2:4]):
            action = np.float32(rng.uniform(-1, 1, 2))
            writer.step(action, *(result := env.step(action)))


@pytest.mark.parametrize(
    ("faults", "residual", "message"),
    [
        ({"ends": False, "says_ends": True}, False, "terminated=False at step 3.*gives True"),
        ({"ends": True}, False, "terminated=True each of the 10 times.*gives False"),
        ({"bonus": 10, "crash": 5, "crash_at": 7}, True, "10 at its goal and -1 away.*gives 0 and -1"),
        ({"scale": 2}, True, "0 at its goal and -2 away.*gives 0 and -1"),
        ({"crash": 5, "crash_at": 103}, True, None),
        ({"says_ends": True}, True, None),
        ({"dense": True}, True, None),
    ],
)
def test_the_audit_of_ends_and_of_residuals(faults, residual, message):
    env = Reach(easy_from=20, **faults)
    if message is None:
        audit_episodes(env, residual=residual)
    else:
        with pytest.raises(RunError, match=message):
            audit_episodes(env, residual=residual)


@pytest.mark.parametrize(("storage", "spread"), [("float32", 1e-7), ("float16", 1e-3), ("uint8", 1e-2)])
def test_rounding_at_a_threshold_is_no_disagreement_but_a_wrong_reward_there_is(storage, spread):
    def near(achieved, desired, info):
        return np.linalg.norm(achieved - desired, axis=-1) < 0.1

    point, rng = spaces.Box(0, 1, (3,), np.float64), np.random.default_rng(0)
    replay = buffer(
        1000,
        obs=spaces.Dict(achieved_goal=point, desired_goal=point),
        hindsight=Hindsight(near, compute_terminated=lambda a, d, i: near(a, d, i) & i["armed"]),
        storage={"achieved_goal": storage, "desired_goal": storage},
        info={"armed": bool},
    )
    directions, goal = rng.normal(size=(501, 3)), np.tile([0.3, 0.6, 0.7], (501, 1))
    achieved = goal + directions / np.linalg.norm(directions, axis=1)[:, None] * rng.normal(0.1, spread, (501, 1))
    real = near(achieved, goal, None)[1:]
    made = goal_episode(range(501), 0, reward=1.0 * real, info={"armed": ~real})
    made.obs = {"achieved_goal": achieved, "desired_goal": goal}
    replay.add(made)
    stored = replay.get(replay.keys()).next_obs
    assert (near(*stored.values(), None) != real).sum() > 10
    GoalAudit(replay.plan, "Ring")(replay.encode(made))
    made.reward[400] = 2
    with pytest.raises(RunError, match="reward of 2 at step 401"):
        GoalAudit(replay.plan, "Ring")(replay.encode(made))


def test_a_goal_that_moves_when_it_is_reached_is_no_disagreement():
    replay = buffer(obs=GOALS, hindsight=Hindsight(Reach().compute_reward))
    made = goal_episode([0, 1, 2], 5, reward=[0, -1])
    made.obs["desired_goal"][0] = 1
    GoalAudit(replay.plan, "Reach")(replay.encode(made))


def test_relabelled_crashes_of_parking_keep_their_penalty():
    pytest.importorskip("highway_env")
    env = gymnasium.make("parking-v0")
    hindsight = Hindsight(env.unwrapped.compute_reward, "final", 1, residual=True)
    replay = ReplayBuffer(env.observation_space, env.action_space, 1000, hindsight=hindsight, seed=0)
    writer, throttle, result = replay.writer(), np.float32([1, 0]), [False] * 5
    writer.reset(env.reset(seed=0)[0])
    while not any(result[2:4]):
        writer.step(throttle, *(result := env.step(throttle)))
    batch = replay.sample(200)
    assert result[4]["crashed"] and batch.terminated.any()
    assert np.allclose(batch.reward[batch.terminated], -5, atol=1e-5)
