"""With outside actors alone, a score goes to the weights that played its episodes."""

import numpy as np
import pytest

from distreplay.config.schema import load_config
from distreplay.core.scorer import Outcome
from distreplay.core.snapshot import Weights
from distreplay.runtime.driver.actor_scores import ActorScores
from tests.support.outside_runs import CONFIG

LENGTH = 10


class Learning:
    """A served policy whose learner makes one update a step. A policy's id is its count of updates."""

    def __init__(self):
        self.actors, self.step, self.served, self.holding, self._chosen = 1, 0, [], False, False

    def hold(self):
        self.holding, self._chosen = True, False

    def release(self):
        self.holding = False

    def kept(self):
        return {updates: Weights(updates, {}) for updates in self.served[-4:]}

    def fetch(self):
        if not (self.holding and self._chosen):
            self.served.append(self.step)
            self._chosen = True
        return self.served[-1]


class Robot:
    """It asks for a policy every third step, and an episode's return is the id of the policy that ended it."""

    def __init__(self, *overrides):
        options = ["ingest.port=0", "eval.every_steps=200", "eval.episodes=4", "run.env_steps=1000", *overrides]
        self.run = Learning()
        self.scores = ActorScores(load_config(CONFIG, options), self.run, 0)
        self.policy = self.run.fetch()
        self.rows, self.lags = [], []

    def play(self, episodes, linked=True, says=True, assisted=False, ends=True):
        for _ in range(episodes):
            first, used = self.run.step, set()
            for _ in range(LENGTH):
                if linked and self.run.step % 3 == 0:
                    self.policy = self.run.fetch()
                used.add(self.policy)
                self.lags.append(self.run.step - self.policy)
                self.run.step += 1
            outcome = Outcome(self.policy, LENGTH, True) if ends else None
            policy = self.policy if says and len(used) == 1 else None
            self.rows += self.scores.note(first, LENGTH, outcome, policy, assisted)


def test_each_evaluation_has_whole_episodes_of_one_policy_which_is_held_only_for_those():
    robot = Robot()
    robot.play(100)
    last = robot.scores.final(has_score=True)
    assert [row.step for row in robot.rows] == [200, 400, 600, 800]
    for score in [*(row.score for row in robot.rows), last]:
        assert [outcome.score for outcome in score.outcomes] == [score.weights.updates] * 4
    assert last.weights.updates > 900
    assert max(robot.lags) <= 5 * LENGTH and np.median(robot.lags) <= 2


def test_evaluations_that_take_longer_than_their_interval_follow_each_other_with_fresh_policies():
    robot = Robot("eval.every_steps=10")
    robot.play(50)
    updates = [row.score.weights.updates for row in robot.rows]
    assert len(updates) >= 9 and updates == sorted(set(updates))
    assert max(robot.lags) <= 5 * LENGTH


def test_episodes_of_a_cut_link_count_for_the_policy_that_the_robot_had():
    robot = Robot()
    robot.play(5)
    had = robot.policy
    robot.play(40, linked=False)
    assert [(row.step, row.score.weights.updates) for row in robot.rows] == [(200, had), (400, had)]


@pytest.mark.parametrize("how", [{"says": False}, {"assisted": True}, {"ends": False}])
def test_episodes_that_cannot_count_give_no_score_and_do_not_keep_the_policy_old(how):
    robot = Robot()
    robot.play(1)
    robot.play(90, **how)
    assert robot.rows == [] and robot.scores.final(has_score=False) is None
    assert max(robot.lags) <= 5 * LENGTH


def test_help_is_left_to_the_success_flag_where_that_is_the_score():
    robot = Robot("run.stop_metric=success")
    robot.play(20, assisted=True)
    assert len(robot.rows) == 1


def test_a_policy_that_reaches_the_goal_is_served_until_its_later_episodes_are_no_longer_wanted():
    robot = Robot("run.stop_at=1")
    robot.play(60)
    (row,) = robot.rows
    assert len(row.later.outcomes) == 60 - row.step // LENGTH > 30
    assert {outcome.score for outcome in row.later.outcomes} == {row.score.weights.updates}
    row.later.over = True
    robot.play(10)
    assert robot.rows[1].score.weights.updates >= 600


@pytest.mark.parametrize("cause", ["help", "silence", "absence", "the budget"])
def test_later_episodes_end_when_no_more_can_count(cause):
    robot = Robot("run.stop_at=1")
    robot.play(22)
    later = robot.rows[0].later
    played = len(later.outcomes)
    assert not later.over
    if cause == "absence":
        robot.run.actors = 0
        robot.scores.let_go_if_over()
    elif cause == "the budget":
        robot.scores.final(has_score=True)
    else:
        robot.play(4, assisted=cause == "help", says=cause == "help")
    assert later.over and len(later.outcomes) == played and not robot.run.holding


def test_fewer_episodes_serve_only_a_run_that_would_end_with_no_score():
    robot = Robot()
    robot.play(2, linked=False)
    assert robot.scores.final(has_score=True) is None
    assert len(robot.scores.final(has_score=False).outcomes) == 2
