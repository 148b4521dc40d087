"""Teams whose agents end, stay listed, join and come back, against the game's own table of lives."""

from collections import defaultdict

import pytest

from distreplay.checks.preflight import prepare
from distreplay.collecting.evaluator import Evaluator
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.core.errors import RunError
from distreplay.datasets import read_dataset
from tests.support.cli import run_cli
from tests.support.envs.shifts import LENGTH, STYLES, Shifts, lives_of, pay
from tests.support.runs import settings
from tests.support.workers import first_snapshot, local_worker

MODULE = "tests.support.envs.shifts"


def setup_of(overrides):
    words = settings("unused", f"env.id={MODULE}:Shifts replay.n_step=1 workers.envs=2 {overrides}")
    return prepare(load_config("cartpole_dqn", words).resolved())


def right_episodes(style, pays_all, price=lambda reward: reward):
    """The rewards of each life, by its agent and start. What it gets until its next life belongs to its last step."""
    lives = lives_of(style)
    episodes = {}
    for agent, start, end in lives:
        rewards = [pay(agent, time + 1) for time in range(start, end)]
        back = min((joins for other, joins, _ in lives if other == agent and joins > start), default=LENGTH)
        rewards[-1] += sum(pay(agent, time + 1) for time in range(end, back)) * pays_all
        episodes[agent, start] = [*map(price, rewards)], end < LENGTH
    return episodes


def plain_return(style, pays_all):
    env = Shifts(style, pays_all)
    env.reset()
    total = 0
    for time in range(LENGTH):
        total += sum(env.step(defaultdict(lambda: env.time % 3, dict.fromkeys(env.playing(), time % 3)))[1].values())
    return total


def assert_plays(setup, episodes, total):
    """Six whole games, in leases that end inside steps and games."""
    snapshot = first_snapshot(setup)
    worker, replay = local_worker(setup)
    steps = 6 * sum(len(rewards) for rewards, _ in episodes.values())
    results = [worker.collect(Lease(count, 0, 60), snapshot) for count in [1] * 20 + [7, steps - 27]]
    assert not any(result.error for result in results)
    assert sum(result.pushed for result in (*results, worker.finish())) == steps
    assert [score for result in results for score in result.outcomes["score"]] == [total] * 6

    batch = replay.get(replay.keys())
    rows = defaultdict(list)
    for row in sorted(range(len(batch)), key=batch.step.__getitem__):
        rows[batch.episode[row]].append(row)
    assert len(rows) == 6 * len(episodes)
    for own in rows.values():
        assert (batch.reward[own].tolist(), batch.terminated[own[-1]]) == episodes[tuple(batch.obs["obs"][own[0]])]
    goes_on = ~batch.terminated
    assert (batch.next_obs["obs"][goes_on] == batch.obs["obs"][goes_on] + [0, 1]).all()

    evaluator = Evaluator(setup.env, setup.agent, setup.config.eval, setup.seed("evaluator"))
    evaluator.begin(snapshot)
    assert {(outcome.score, outcome.length) for outcome in evaluator.advance().outcomes} == {(total, LENGTH)}


@pytest.mark.parametrize("pays_all", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_each_life_is_an_episode_and_every_reward_counts(style, pays_all):
    setup = setup_of(f"env.kwargs.style={style} env.kwargs.pays_all={pays_all} workers.piece_steps=2")
    assert_plays(setup, right_episodes(style, pays_all), plain_return(style, pays_all))


def test_a_reward_function_judges_a_last_step_with_what_came_after_it():
    episodes = right_episodes("tidy", True, lambda reward: 2 * reward + 1)
    setup = setup_of(f"env.kwargs.pays_all=true env.reward={MODULE}:doubled")
    assert_plays(setup, episodes, sum(sum(rewards) for rewards, _ in episodes.values()))


def test_late_rewards_count_once_under_action_repeat():
    """A repeat is over when an agent joins, so the turns end at the times 3, 5, 7 and 9."""
    setup = setup_of("env.kwargs={pays_all: true, strict: false} env.action_mask=false env.action_repeat=4")
    worker, replay = local_worker(setup)
    result = worker.collect(Lease(16, 0, 60), first_snapshot(setup))
    assert result.outcomes[["score", "length"]].tolist() == [(plain_return("tidy", True), 4)] * 2
    batch = replay.get(replay.keys())
    for agent in range(4):
        first = min(start for other, start, _ in lives_of("tidy") if other == agent)
        paid = sum(pay(agent, time + 1) for time in range(first, LENGTH))
        assert batch.reward[batch.obs[:, 0] == agent].sum() == 2 * paid


def test_a_dataset_has_the_late_rewards(tmp_path):
    options = f"env.id={MODULE}:Shifts", "env.kwargs.pays_all=true", "env.kwargs.style=flags stay"
    result = run_cli("collect", "cartpole_dqn", *options, "--policy=random", "--episodes=1", "--out", tmp_path / "data")
    assert f"return {plain_return('flags stay', True)}" in result.stdout
    found = {tuple(one.obs[0]): (one.reward.tolist(), one.terminated) for one in read_dataset(tmp_path / "data")}
    assert found == right_episodes("flags stay", True)


def test_an_agent_that_is_not_among_the_possible_ones_is_named(monkeypatch):
    monkeypatch.setattr(Shifts, "possible_agents", (0, 2))
    with pytest.raises(RunError, match="has 1, which is not in possible_agents"):
        setup_of("")


def test_a_game_that_lists_no_possible_agents_is_refused(monkeypatch):
    monkeypatch.delattr(Shifts, "possible_agents")
    with pytest.raises(ValueError, match="must list its possible_agents"):
        setup_of("")
