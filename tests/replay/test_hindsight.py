import numpy as np
import pytest
from gymnasium import spaces

from distreplay import GoalMix, Hindsight
from tests.support.buffers import GOALS, LINE, assert_follows, at_goal, buffer, goal_episode


def filled(hindsight, *episodes, **options):
    replay = buffer(obs=GOALS, hindsight=hindsight, **options)
    replay.add_all(episodes)
    return replay


@pytest.mark.parametrize(
    ("strategy", "weights"),
    [
        ("future", [0, 0, 1, 1, 1]),
        ("episode", [0, 1, 1, 1, 1]),
        ("final", [0, 0, 0, 0, 1, 0]),
        ("random", [0, 1, 1, 1, 1, 0, 1, 1]),
    ],
)
def test_each_strategy_is_uniform_over_its_goals(strategy, weights):
    episodes = goal_episode([0, 1, 2, 3, 4], 9), goal_episode([5, 6, 7], 9)
    batch = filled(Hindsight(at_goal, strategy), *episodes).sample(20_000)
    assert_follows(batch.relabelled, [0.2, 0.8])
    goals = batch.obs["desired_goal"][batch.relabelled & (batch.obs["achieved_goal"][:, 0] == 1)]
    if strategy == "final":
        assert set(goals.ravel()) == {4}
    else:
        assert_follows(goals, weights)


def test_reaching_the_new_goal_ends_the_window():
    hindsight = Hindsight(at_goal, fraction=1, compute_terminated=at_goal)
    batch = filled(hindsight, goal_episode([0, 1, 2], 9), n_step=3).sample(100)
    rows = (batch.step == 0) & (batch.obs["desired_goal"][:, 0] == 1)
    assert rows.any() and (batch.discount[rows] == 0).all() and (batch.reward[rows] == 1).all()
    assert (batch.next_obs["achieved_goal"][rows] == 1).all() and (batch.next_obs["desired_goal"][rows] == 1).all()


@pytest.mark.parametrize("batched", [True, False])
def test_stored_info_reaches_the_reward_function(batched):
    def reward(achieved, desired, info):
        return at_goal(achieved, desired, info) - 1 - (info["cost"] if batched else float(info["cost"]))

    made = goal_episode([0, 1, 1], 9, info={"cost": [0.25, 0.5]})
    batch = filled(Hindsight(reward, fraction=1), made, info={"cost": float}).sample(50)
    assert set(zip(batch.step.tolist(), batch.reward.tolist(), strict=True)) == {(0, -0.25), (1, -0.5)}


def test_relabelled_and_untouched_rows_both_carry_the_n_step_sum():
    hindsight = Hindsight(lambda a, d, i: np.full(len(a), 2.0), fraction=0.5)
    batch = filled(hindsight, goal_episode(range(9), 99, reward=np.ones(8)), n_step=3, gamma=1).sample(200)
    full = batch.step < 6
    assert set(zip(batch.relabelled[full], batch.reward[full], strict=True)) == {(False, 3), (True, 6)}


def test_a_fall_stays_terminal_but_reaching_the_old_goal_does_not():
    hindsight = Hindsight(at_goal, "episode", 1, at_goal)
    for old_goal, terminal in ((9, True), (2, False)):
        batch = filled(hindsight, goal_episode([0, 1, 2], old_goal, terminated=True)).sample(100)
        rows = (batch.step == 1) & (batch.obs["desired_goal"][:, 0] == 1)
        assert set(batch.terminated[rows]) == {terminal} and set(batch.truncated[rows]) == {not terminal}


@pytest.mark.parametrize("size", [1, 2, 3, 64])
def test_a_function_for_one_row_is_not_mistaken_for_a_batched_one(size):
    """With 3 rows of 3 numbers, a sum along the wrong axis has the right shape."""
    three = spaces.Box(-9, 9, (3,))
    hindsight = Hindsight(lambda a, d, i: -np.abs(a - d).sum(axis=0), "final", 1)
    replay = buffer(obs=spaces.Dict(achieved_goal=three, desired_goal=three), hindsight=hindsight)
    made = goal_episode([0, 1, 2, 3], 9)
    made.obs = {key: value * [1, 2, 0] for key, value in made.obs.items()}
    replay.add(made)
    batch = replay.sample(size)
    assert (batch.reward == -3 * (2 - batch.step)).all()


def test_a_function_that_writes_to_its_arguments_harms_nothing():
    def reward(achieved, desired, info):
        desired -= achieved
        return -np.abs(desired[:, 0])

    batch = filled(Hindsight(reward, "final", 1, at_goal), goal_episode([0, 1, 2], 9)).sample(40)
    assert (batch.obs["desired_goal"] == 2).all() and (batch.terminated == (batch.step == 1)).all()


def test_further_and_internal_keys_with_the_second_form_of_reward():
    image = spaces.Box(0, 1, (2, 2))
    hindsight = Hindsight(
        compute_rewards=lambda actions, obs: actions + 10 * (obs["at"] == obs["aim"])[:, 0],
        strategy="final",
        fraction=1,
        achieved_key="at",
        desired_key="aim",
        further_keys={"aim_image": "image"},
        internal_keys=["at", "aim"],
    )
    obs = spaces.Dict(at=LINE, aim=LINE, image=image, aim_image=image)
    replay = buffer(obs=obs, hindsight=hindsight, storage={"image": "uint8"})
    made = goal_episode([0, 1, 2], 9)
    at, aim = made.obs.values()
    made.obs = {"at": at, "aim": aim, "image": at[:, None] / 5 * np.ones((2, 2)), "aim_image": np.ones((3, 2, 2))}
    made.action = [1, 0]
    replay.add(made)
    batch = replay.sample(40)
    assert set(batch.obs) == set(batch.next_obs) == {"image", "aim_image"}
    assert np.allclose([batch.obs["aim_image"], batch.next_obs["aim_image"]], 0.4)
    assert set(zip(batch.step, batch.reward, strict=True)) == {(0, 1), (1, 10)}


def test_a_mix_draws_each_source_at_its_share():
    hindsight = Hindsight(at_goal, "final", mix=GoalMix(0.2, 0.5, 0.3), sample_goals=lambda n: np.ones((n, 1)))
    assert_follows(filled(hindsight, goal_episode([7, 2], 0)).sample(9000).obs["desired_goal"], [0.2, 0.5, 0.3])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GoalMix(0.2, 0.5, 0.5), "add up to 1.*1.2"),
        (lambda: Hindsight(at_goal, mix=GoalMix(0.5, 0.5)), "no sample_goals"),
        (lambda: Hindsight(at_goal, "past"), "future"),
        (lambda: Hindsight(), "compute_reward"),
        (lambda: buffer(hindsight=Hindsight(at_goal)), "needs the observation key 'desired_goal'"),
        (lambda: filled(Hindsight(lambda a, d, i: np.nan), goal_episode([0, 1], 2)).sample(9), "returned nan"),
    ],
)
def test_bad_hindsight_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_goal_function_gets_none_for_a_dropped_part_of_a_tuple():
    def reward(action, obs):
        assert obs["pair"][0] is None
        return float(obs["pair"][1].item())

    space = spaces.Dict({**GOALS, "pair": spaces.Tuple((LINE, LINE))})
    replay = buffer(obs=space, storage={"pair/0": "drop"}, hindsight=Hindsight(compute_rewards=reward, fraction=1))
    made = goal_episode([0, 1], 5)
    made.obs["pair"] = np.zeros((2, 1), "f4"), np.float32([[2], [3]])
    replay.add(made)
    assert (replay.sample(4).reward == 3).all()


def one_row_reward(achieved, desired, info):
    return (-1 if np.linalg.norm(achieved - desired) > 0.05 else 0) - info["effort"]


@pytest.mark.parametrize("size", [1, 2, 300])
@pytest.mark.parametrize("first", [[0, 0, 0], [0, 1, 2]])
def test_a_function_that_mixes_rows_is_called_row_by_row(first, size):
    """Where nothing moves, every row is at its goal, and the first batches show no fault."""
    replay = filled(Hindsight(one_row_reward, fraction=1), capacity=6, info={"effort": float})
    for places in (first, [0, 1, 2, 3, 4]):
        replay.add(goal_episode(places, first[0], info={"effort": np.full(len(places) - 1, 0.25)}))
        for _ in range(40):
            batch = replay.sample(size)
            reached = batch.next_obs["achieved_goal"] == batch.next_obs["desired_goal"]
            assert (batch.reward == np.where(reached[:, 0], -0.25, -1.25)).all()


@pytest.mark.parametrize("fault", ["mixes", "raises"])
def test_a_function_that_fails_on_batches_only_later_stays_right(fault):
    def reward(achieved, desired, info):
        desired -= achieved
        if np.any(achieved > 50):
            return 7.0 * np.all(desired == 0) + info["zero"] if fault == "mixes" else 7.0 * bool(desired == 0)
        return 7.0 * (desired == 0).all(-1)

    replay = filled(Hindsight(reward, fraction=1), capacity=5, info={"zero": float})
    for start in (0, 100):
        replay.add(goal_episode(start + np.arange(5), 9, info={"zero": np.zeros(4)}))
        for _ in range(50):
            batch = replay.sample(64)
            assert (batch.reward == 7 * at_goal(*batch.next_obs.values(), None)).all()


@pytest.mark.parametrize("function", [at_goal, lambda a, d, i: a[:, 0] == d[:, 0]])
def test_a_batched_function_is_not_called_row_by_row(function):
    calls = []
    replay = filled(Hindsight(lambda *args: calls.append(1) or function(*args)), goal_episode(range(9), 99))
    for _ in range(40):
        calls.clear()
        batch = replay.sample(500)
    assert len(calls) <= 3
    assert (batch.reward == at_goal(*batch.next_obs.values(), None)).all()


def test_residual_keeps_a_penalty_that_the_function_does_not_know():
    made = goal_episode([0, 1, 2], 1, reward=[1 - 0.5, 0 - 5])
    batch = filled(Hindsight(at_goal, "final", 1, residual=True), made, n_step=2, gamma=0.5).sample(50)
    assert set(zip(batch.step, batch.reward, strict=True)) == {(0, -0.5 + 0.5 * -4), (1, -4)}


def test_residual_takes_the_old_goal_that_a_step_was_paid_for():
    """The env moves the goal in the step that reaches it."""
    made = goal_episode([0, 1, 2], 9, reward=[1 - 0.25, -0.25])
    made.obs["desired_goal"][0] = 1
    batch = filled(Hindsight(at_goal, "final", 1, residual=True), made).sample(50)
    assert set(zip(batch.step, batch.reward, strict=True)) == {(0, -0.25), (1, 0.75)}


def test_residual_with_recompute_is_refused():
    with pytest.raises(ValueError, match=r"residual keeps.*recompute drops"):
        Hindsight(at_goal, residual=True, recompute=True)
