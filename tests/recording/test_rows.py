"""The adder of rows against its twin: one `ListRecorder` for each env, whose episodes are packed one by one."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces

from distreplay import Derived, ReplayBuffer
from distreplay.core.steps import Steps
from distreplay.recording.rows import RowAdder, split_rows
from distreplay.replay.options import Masks
from tests.support.list_recorder import ListRecorder

ENVS, STACK = 5, 3
OBS = spaces.Dict({"frames": spaces.Box(0, 1, (STACK, 3)), "state": spaces.Box(-9, 9, (2,), np.float64)})
OPTIONS = [
    {},
    {"n_step": 4, "frame_stack": {"frames": STACK}, "storage": {"frames": "uint8", "state": "float16"}},
    {"window": 3, "derived": Derived(past_actions=5), "storage": {"state": "drop"}},
    {"whole_episodes": True},
]


def by_segment(rows):
    return sorted(part.tobytes() for part in np.split(rows, np.flatnonzero(rows["behind"] == 0)[1:]))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("piece_steps", "end_rate"), [(1, 0.3), (7, 0.05), (200, 0.01)])
def test_it_packs_the_same_bytes_as_its_twin(options, piece_steps, end_rate):
    rng, ids = np.random.default_rng(piece_steps), itertools.count(70)
    replay = ReplayBuffer(OBS, spaces.Discrete(4), 5000, info={"cost": np.int16}, **options)
    recorder = RowAdder(replay.plan, ENVS, piece_steps, rng, first_id=70)
    twins = [ListRecorder(replay.plan, ids.__next__, piece_steps) for _ in range(ENVS)]
    obs = {"frames": np.zeros((ENVS, STACK, 3), np.float32), "state": np.zeros((ENVS, 2))}
    episodes, taken, closed = [], [], np.arange(ENVS)
    for _ in range(250):
        obs["frames"][closed], obs["state"][closed] = rng.random((len(closed), 1, 3)), rng.random((len(closed), 2))
        recorder.begin(closed, obs)
        for i in closed:
            twins[i].begin({key: rows[i] for key, rows in obs.items()})
        envs = rng.permutation(ENVS)[: rng.integers(1, ENVS + 1)]
        obs["frames"][envs] = np.concatenate((obs["frames"][envs, 1:], rng.random((len(envs), 1, 3))), 1)
        action, cost, reward = *rng.integers(4, size=(2, len(envs))), rng.random(len(envs))
        ended = rng.random(len(envs)) < end_rate
        terminated, next_obs = ended & (rng.random(len(envs)) < 0.5), {key: rows[envs] for key, rows in obs.items()}
        recorder.add(Steps(envs, action, next_obs, reward, terminated, ended, {"cost": cost}), notes=reward)
        for row, i in enumerate(envs):
            step = action[row], {key: rows[i] for key, rows in obs.items()}, reward[row], terminated[row], ended[row]
            episodes.append(twins[i].step(*step, {"cost": cost[row]}))
        closed = envs[ended]
        if rng.random() < 0.05:
            taken.append(recorder.take())
    recorder.cut(np.arange(ENVS))
    blocks = [(block.rows, block.notes) for block in [*taken, recorder.take()] if block]
    rows, notes = map(np.concatenate, zip(*blocks, strict=True))
    episodes += [twin.end() for twin in twins]
    assert by_segment(rows) == sorted(replay.encode(episode).tobytes() for episode in episodes if episode)
    assert (notes.astype(np.float32) == rows["reward"])[rows["ahead"] > 0].all() and recorder.take() is None

    parts = split_rows(rows, 20)
    assert np.array_equal(np.concatenate(parts), rows)
    assert all(not part["behind"][0] and len(part) <= max(20, part["ahead"][0] + 1) for part in parts)


def one_env(steps, **options):
    replay = ReplayBuffer(spaces.Discrete(2), spaces.Discrete(2), **options)
    recorder, env, no = (
        RowAdder(replay.plan, 1, 10_000, np.random.default_rng(0)),
        np.arange(1),
        np.zeros(1, bool),
    )
    recorder.begin(env, {"obs": env})
    for _ in range(steps):
        recorder.add(Steps(env, env, {"obs": env}, np.ones(1), no, no, {}))
    recorder.cut(env)
    return recorder.take().rows


def test_an_episode_that_must_stay_whole_may_just_fill_a_shard():
    assert len(one_env(39, capacity=40, whole_episodes=True)) == 40
    with pytest.raises(ValueError, match=r"at least 40 steps.*holds 40"):
        one_env(40, capacity=40, whole_episodes=True)


def test_each_step_gets_a_bootstrap_mask_with_a_member():
    masks = one_env(1000, capacity=10_000, masks=Masks(3, 0.5))["extra/mask"][:-1]
    assert masks.any(1).all() and masks.mean() == pytest.approx(0.5 / (1 - 0.5**3), abs=0.03)
