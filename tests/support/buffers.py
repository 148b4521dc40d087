import numpy as np
from gymnasium import spaces
from scipy import stats

from distreplay import Episode, Prioritized, ReplayBuffer

LINE = spaces.Box(-np.inf, np.inf, (1,))
ACTION = spaces.Discrete(2)
PLAIN = Prioritized(alpha=1, eps=0)
GOALS = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)


def buffer(capacity=100, kind=ReplayBuffer, obs=LINE, **options):
    return kind(obs, ACTION, capacity, **{"seed": 0, **options})


def episode(steps, first=0, reward=None, terminated=False, **more):
    """Its observations count up from `first`."""
    obs = np.arange(first, first + steps + 1, dtype=np.float32)[:, None]
    reward = np.zeros(steps) if reward is None else reward
    return Episode(obs=obs, action=np.zeros(steps, int), reward=reward, terminated=terminated, **more)


def goal_episode(places, goal, reward=None, terminated=False, **more):
    made = episode(len(places) - 1, reward=reward, terminated=terminated, **more)
    made.obs = {"achieved_goal": np.float32(places)[:, None], "desired_goal": np.full((len(places), 1), goal, "f4")}
    return made


def at_goal(achieved, desired, info):
    return (achieved == desired).all(-1)


def content(replay):
    """Each step's values and priority, by its lasting identity."""
    keys = replay.keys()
    batch = replay.get(keys)
    priorities = replay.get_priorities(keys) if replay.spec.priorities else np.ones(len(keys))
    columns = batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount, priorities
    found = {(batch.episode[i], batch.step[i]): [c[i].tolist() for c in columns] for i in range(len(keys))}
    assert len(found) == len(keys)
    return found


def assert_follows(drawn, weights):
    """Chi-square test of drawn indices against weights."""
    counts = np.bincount(np.asarray(drawn, int).ravel(), minlength=len(weights))
    weights = np.asarray(weights, float)
    assert len(counts) == len(weights) and not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * counts.sum()
    assert expected.min() >= 5
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 1e-4


def fill_unevenly(replay, alpha):
    """Shards that differ 60-fold in size and 1000-fold in priority. Returns pᵢ^α by observation."""
    rng, weights = np.random.default_rng(1), []
    for steps, scale in ((60, 0.3), (1, 300), (7, 1), (25, 8)):
        priorities = scale * rng.uniform(0.5, 2, steps)
        replay.add(episode(steps, first=len(weights)), priorities)
        weights += list(priorities**alpha)
    return np.array(weights)
