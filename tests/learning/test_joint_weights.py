"""Learners with a shard each weigh their rows so that their mean gradient is that of one learner on one buffer."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from distreplay import Episode, Prioritized, ReplayBuffer
from distreplay.agents.algorithms.sac_settings import SACSettings
from distreplay.agents.plan import AgentPlan
from distreplay.core.spaces import Space
from distreplay.learning.settings import LearnerSettings
from distreplay.replay.routing.prefetch import Starved
from tests.support.agents import changed
from tests.support.learner_groups import together
from tests.support.learners import learner_on

HERE = "127.0.0.1"
OBS, ACTION = Box(0, 1000, (1,)), Box(-1, 1, (1,))
ALPHA, BETA, SIZE = 0.7, 0.6, 8
FIRST, SECOND, DATASET = np.arange(0, 40), np.arange(100, 108), np.arange(200, 212)  # the numbers of the steps
HELPED = np.array([3, 4, 5, 6, 7, 102, 103])


def priority(numbers):
    return 0.1 + numbers % 7 + numbers // 100


def add(replay, numbers, helped=(), **options):
    """An episode whose observations are its steps' numbers."""
    steps = len(numbers)
    obs = np.append(numbers, 999).astype(np.float32)[:, None]
    marks = {"info": {"is_intervention": np.isin(numbers, helped)}} if len(helped) else {}
    episode = Episode(obs=obs, action=np.zeros((steps, 1)), reward=np.zeros(steps), terminated=True, **marks)
    replay.add(episode, priority(numbers) if replay.spec.priorities else None, **options)


def two_learners(replay):
    """Returns them, and a list for each that gets the step numbers and weights of its batches."""
    plan = AgentPlan(SACSettings(hidden=(8,)), Space.of(OBS), Space.of(ACTION, "action"))
    settings = LearnerSettings(count=2, device="cpu", batch_size=SIZE)
    handles = list(replay.router.handles)
    learners, seen = [], [[], []]
    for rank in range(2):
        replay.router.handles = [None if shard == 1 - rank else handle for shard, handle in enumerate(handles)]
        learner = learner_on(replay, plan, settings, rank=rank, own_shard=rank)

        def noting(batch, update=learner._step.update, batches=seen[rank]):
            batches.append((batch.obs["obs"][:, 0].numpy().astype(int), batch.weight.numpy().copy()))
            return update(batch)

        learner._step.update = noting
        learner._source.set_priorities = lambda *_: None  # so that they stay as `priority` says
        learners.append(learner)
    rendezvous = learners[0].start_rendezvous(HERE)
    together(lambda learner: learner.join(rendezvous, HERE), learners)
    return learners, seen


def test_uniform_rows_weigh_their_shards_size_over_the_mean_size():
    replay = ReplayBuffer(OBS, ACTION, 200, shards=2, seed=0)
    add(replay, FIRST)
    add(replay, SECOND)
    learners, seen = two_learners(replay)
    together(lambda learner: learner.learn(3, BETA, np.inf), learners)
    for batches, own, weight in zip(seen, (FIRST, SECOND), (40 / 24, 8 / 24), strict=True):
        assert len(batches) == 3 and all(np.isin(numbers, own).all() for numbers, _ in batches)
        np.testing.assert_allclose([weights for _, weights in batches], weight, rtol=1e-6)
    assert not changed(*(learner.agent.state() for learner in learners))


@pytest.mark.parametrize(
    ("normalize", "dataset", "helped"),
    [
        ("batch", (), ()),
        ("buffer", (), ()),
        ("batch", DATASET, ()),
        ("buffer", DATASET, HELPED),
        ("batch", (), HELPED[:5]),
    ],
)
def test_a_row_counts_as_much_on_average_as_in_one_buffer(normalize, dataset, helped):
    """That is its chance times its weight. In one buffer the chance is P = p / Σp, and the weight is (N·P)^-β."""
    demo_share = 0.25 if len(dataset) or len(helped) else 0
    prioritized = Prioritized(alpha=ALPHA, eps=0, normalize=normalize)
    replay = ReplayBuffer(OBS, ACTION, 200, shards=2, seed=0, priority=prioritized, demo_share=demo_share)
    add(replay, FIRST, helped)
    add(replay, SECOND, helped)
    if len(dataset):
        add(replay, dataset, demo=True)
    learners, seen = two_learners(replay)
    together(lambda learner: learner.learn(5, BETA, np.inf), learners)

    def chances(numbers, pool):
        return priority(numbers) ** ALPHA / (priority(pool) ** ALPHA).sum()

    pools = [np.setdiff1d(np.concatenate([FIRST, SECOND]), helped), np.concatenate([dataset, helped]).astype(int)]
    assert len(seen[0]) == 5
    for batches in zip(*seen, strict=True):
        rows = []  # of the joint batch: (N·P)^-β, and the chance in one buffer over that among the two learners
        for own, (numbers, _) in zip((FIRST, SECOND), batches, strict=True):
            own_pools = [np.intersect1d(pool, np.concatenate([own, dataset])) for pool in pools]
            own_share = demo_share if len(own_pools[1]) else 0
            for row, number in enumerate(numbers):
                is_demo = row >= SIZE * (1 - own_share)
                pool = pools[is_demo]
                there = chances(number, pool) * (demo_share if is_demo else 1 - demo_share)
                here = chances(number, own_pools[is_demo]) * (own_share if is_demo else 1 - own_share)
                rows.append(
                    ((len(pool) * chances(number, pool)) ** -BETA, there / (here if number in dataset else here / 2))
                )
        raw, factors = np.array(rows).T
        of_all = [((len(pool) * chances(pool, pool)) ** -BETA).max() for pool in pools if len(pool)]
        largest = max(of_all) if normalize == "buffer" else raw.max()
        np.testing.assert_allclose(
            np.concatenate([weights for _, weights in batches]), raw / largest * factors, rtol=1e-4
        )


def test_the_first_learner_reports_that_the_others_shard_is_empty():
    """The driver hears only from the first, and lets the workers pass the rate limit for that reason."""
    replay = ReplayBuffer(OBS, ACTION, 200, shards=2, seed=0)
    add(replay, FIRST)
    learners, _ = two_learners(replay)
    results = together(lambda learner: learner.learn(3, BETA, np.inf), learners)
    assert [(result.updates, result.starved) for result in results] == [(0, Starved.EMPTY)] * 2
