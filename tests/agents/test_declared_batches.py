"""The batches that an agent declares: what reaches its update, and where its priorities go."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces

import distreplay
from distreplay import Episode, Prioritized, ReplayBuffer, Update
from distreplay.agents.batch_specs import BatchSettings
from distreplay.agents.plan import AgentPlan
from distreplay.agents.settings import OwnAgentSettings
from distreplay.core.errors import Diverged, InputError
from distreplay.core.spaces import Space
from distreplay.learning.buffer_options import buffer_options
from distreplay.learning.settings import LearnerSettings
from distreplay.replay.routing.prefetch import Starved
from distreplay.runtime import launch
from distreplay.runtime.learner_assembly import make_learner
from tests.support.runs import newest, summary, train

GAMMA = 0.5
LENGTH = 5  # of each episode. The odd ones terminate.
OBS = spaces.Box(0, 99, (2,))  # the episode and the step
ACTION = spaces.Dict(gear=spaces.Discrete(9), push=spaces.Box(-9, 9, (1,)))
FURTHER = "agent.batches={ahead: {window: 3, own_priority: true}, past: {return_to_go: true, own_priority: true}}"


class Watcher(distreplay.Agent):
    """Keeps its batches. A priority is the reward's size times 1 in `ahead`, 2 in `past` and 3 in the main batch."""

    def __init__(self, settings, obs, action, scale=1.0):
        super().__init__()
        self.zero = torch.nn.Parameter(torch.zeros(1))
        self.scale = scale
        self.seen = []

    def act(self, obs, explore):
        return self.zero.expand(len(obs["obs"]), 1)

    def update(self, steps, *, ahead, past):
        self.seen.append((steps, ahead, past))
        priorities = {"ahead": ahead.reward.abs() * self.scale, "past": 2 * past.reward.abs()}
        return Update(3 * steps.reward.abs(), {}, priorities)


class ByRow(Watcher):
    def update(self, steps, **further):
        update = super().update(steps, **further)
        return replace(update, priorities={name: x.reshape(len(x), -1)[:, 0] for name, x in update.priorities.items()})


def reward_of(episode, step):
    return 10 * episode + step + 1


def add_episode(replay, episode, length=LENGTH):
    steps = np.arange(length)
    obs = np.stack([np.full(length + 1, episode), np.arange(length + 1)], 1)
    action = {"gear": steps, "push": -steps[:, None]}
    replay.add(Episode(obs=obs, action=action, reward=reward_of(episode, steps), terminated=episode % 2 == 1))


def watching(episodes=4, **args):
    """A learner of a `Watcher`, and its buffer."""
    batches = {
        "ahead": BatchSettings(window=3, own_priority=True),
        "past": BatchSettings(return_to_go=True, own_priority=True),
    }
    settings = OwnAgentSettings(name=f"{__name__}:Watcher", batches=batches, args=args)
    options = buffer_options(settings.batch_specs, Prioritized())
    replay = ReplayBuffer(OBS, ACTION, 100, priority=Prioritized(), gamma=GAMMA, shards=2, seed=0, **options)
    for episode in range(episodes):
        add_episode(replay, episode)
    learner = make_learner(
        agent=AgentPlan(settings, Space.of(OBS), Space.of(ACTION, "action")),
        settings=LearnerSettings(device="cpu", batch_size=64),
        replay=replay.plan,
        shards=replay.router.handles,
        seed=np.random.SeedSequence(0),
    )
    return learner, replay


def test_windows_have_each_steps_action_reward_and_discount():
    learner, _ = watching()
    learner.learn(1, 0.4, np.inf)
    _, windows, _ = learner.agent.seen[0]
    episode, first = windows.obs["obs"][:, 0].T[..., None]
    step = first + torch.arange(3)
    terminates = (episode % 2 == 1) & (step == LENGTH - 1)
    assert terminates.any() and windows.mask.all()
    assert torch.equal(windows.obs["obs"][..., 1], first + torch.arange(4))
    assert torch.equal(windows.action, torch.stack([step, -step], 2).double())
    assert torch.equal(windows.reward, reward_of(episode, step))
    assert torch.equal(windows.discount, GAMMA * ~terminates)


def test_transitions_have_the_return_to_go_that_was_asked_for():
    learner, _ = watching()
    learner.learn(1, 0.4, np.inf)
    _, _, past = learner.agent.seen[0]
    for row, (episode, step) in enumerate(past.obs["obs"].int().tolist()):
        to_go = sum(GAMMA ** (later - step) * reward_of(episode, later) for later in range(step, LENGTH))
        assert past.extra["return_to_go"][row] == pytest.approx(to_go)
        assert past.extra["final_discount"][row] == (0 if episode % 2 else GAMMA ** (LENGTH - step))
        assert past.final_obs["obs"][row].tolist() == [episode, LENGTH]


def test_each_batch_sets_its_own_priority_and_is_drawn_by_it():
    learner, replay = watching()
    learner.learn(20, 1.0, np.inf)
    keys = replay.keys()
    reward = replay.get(keys).reward
    for name, times in (("ahead", 1), ("past", 2), ("main", 3)):
        np.testing.assert_allclose(replay.get_priorities(keys, by=name), times * reward, rtol=1e-4)
    _, _, past = learner.agent.seen[-1]
    weight = past.reward ** -Prioritized().alpha
    torch.testing.assert_close(past.weight, weight / weight.max())


def test_no_update_is_made_until_every_batch_can_be_drawn():
    learner, replay = watching(episodes=0)
    add_episode(replay, 0, length=2)
    result = learner.learn(5, 0.4, np.inf)
    assert (result.updates, result.starved, replay.stats()["drawn"]) == (0, Starved.NO_WINDOW, 0)
    add_episode(replay, 1)
    assert learner.learn(5, 0.4, np.inf).updates == 5


def test_a_priority_that_is_not_finite_names_its_batch():
    learner, _ = watching(scale=np.inf)
    with pytest.raises(Diverged, match="A priority of ahead"):
        learner.learn(1, 0.4, np.inf)


def test_a_run_draws_the_batches_of_its_config_and_a_resume_keeps_them(tmp_path):
    assert train(tmp_path, f"agent.name={__name__}:Watcher {FURTHER}") == 0
    assert launch.resume(tmp_path, ["run.env_steps=420"]) == 0
    rows = 8 * summary(tmp_path)["updates"]
    counts = newest(tmp_path).replay.stores[0]["counts"]
    assert rows > 0 and counts["drawn"] == 3 * rows and counts["updates"] == 3 * rows + rows
    assert distreplay.load_policy(tmp_path).plan.settings.batches["ahead"].window == 3
    with pytest.raises(InputError, match=r"cannot change agent\.batches"):
        launch.resume(tmp_path, ["agent.batches.ahead.window=4"])


@pytest.mark.parametrize(
    ("agent", "overrides", "message"),
    [
        ("Watcher", "", "failed in update.*'ahead' and 'past'"),
        ("Watcher", f"{FURTHER} agent.batches.more={{}}", "failed in update.*'more'"),
        ("Watcher", f"{FURTHER} agent.batches.past.own_priority=false", r"with own_priority: \['ahead'\]"),
        ("ByRow", FURTHER, r"priorities of ahead must be a tensor of shape \(7, 3\)"),
        ("Watcher", f"{FURTHER} agent.batches.ahead.window=201", "agent.batches is 201.*at most 200 steps"),
        ("Watcher", f"{FURTHER} agent.batches.past.window=2", "Ask for two batches"),
        ("Watcher", "agent.batches.main={}", "the name 'main'"),
        ("Watcher", "agent.batches={a-b: {}}", "the name 'a-b'"),
        ("Watcher", "agent.batches.ahead.windw=2", "Did you mean agent.batches.ahead.window"),
    ],
)
def test_batches_that_do_not_fit_the_agent_or_the_env_are_refused(agent, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", f"agent.name={__name__}:{agent} {overrides}".strip())
