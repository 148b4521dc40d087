"""Steps that go through a spool and a message are those that a buffer's own writer stores."""

import enum

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces

from distreplay import ReplayBuffer, SpoolFull
from distreplay.client.info import by_name, executed, is_intervention
from distreplay.client.protocol import RunDescription
from distreplay.client.spool import Spool
from distreplay.runtime.ingest.messages import MessageReader
from tests.support import spools
from tests.support.spool_fuzz import drain

FRAME = 3


def buffer(n_step=1, stack=1, **options):
    obs, stacks = spaces.Box(-np.inf, np.inf, (stack, FRAME)), {"frame_stack": stack} if stack > 1 else {}
    return ReplayBuffer(obs, spaces.Discrete(1000), 10_000, n_step=n_step, **stacks, **options)


def described(replay, piece_steps):
    spec = replay.spec
    return RunDescription(spec.stored, spec.action, {}, (), 0, piece_steps, spec.history, spec.lookahead, "last", 10**6)


def opened(folder, run, max_bytes=10**6):
    spool = Spool(folder, max_bytes)
    spool.use_for(run)
    return spool


def play(rng, steps, stack):
    """Yield an episode's first observation, and then what each of its steps gives. An action is its step's number."""
    number = 0
    while number < steps:
        obs = np.tile(rng.random(FRAME, np.float32), (stack, 1))
        yield obs
        for left in reversed(range(min(rng.integers(1, 25), steps - number))):
            obs, terminated = np.vstack([obs[1:], rng.random(FRAME, np.float32)]), not left and rng.random() < 0.5
            cut = not left and not terminated and number < steps - 1
            yield number, obs, rng.random(), terminated, cut, {"is_intervention": number % 11 > 6}
            number += 1


def record(spool, event):
    if isinstance(event, tuple):
        number, obs, reward, *ends, info = event
        spools.step(spool, number, {"obs": obs}, reward, ends, info)
    else:
        spools.begin(spool, {"obs": event})


def arrivals(spool, replay):
    reader = MessageReader(replay.plan, spool.run)
    for stretch, tensors in drain(spool):
        body = safetensors.numpy.save({f"0/{name}": x for name, x in tensors.items()})
        yield from reader.read("actor", stretch.first, body)


def store(replay, found):
    replay.add_rows([replay.plan.layout.unpack(arrival.block) for arrival in found])


def transitions(replay):
    batch = replay.get(replay.keys())
    order = np.argsort(batch.action)
    return {name: getattr(batch, name)[order] for name in ("action", "obs", "next_obs", "reward", "discount", "step")}


@pytest.mark.parametrize("seed", range(24))
def test_pieces_give_the_writers_transitions_also_after_the_robot_dies(seed, tmp_path):
    rng = np.random.default_rng(seed)
    n_step, stack, piece_steps = rng.integers(1, [5, 4, 8]).tolist()
    twin, ours = buffer(n_step, stack), buffer(n_step, stack, demo_share=0.5)
    spool, writer, scores = opened(tmp_path, run := described(ours, piece_steps)), twin.writer(), []
    for event in play(rng, 100, stack):
        record(spool, event)
        writer.step(*event) if isinstance(event, tuple) else writer.reset(event)
        scores = [*scores[:-1], scores[-1] + event[2]] if isinstance(event, tuple) else [*scores, 0.0]
    writer.flush()
    if seed % 2:  # it dies and leaves a tail that is blank and torn
        with max(tmp_path.glob("*.steps")).open("ab") as file:
            file.write(bytes(3 * spool.dtype.itemsize + 4))
        spool.close()
        spool = opened(tmp_path, run)
    spool.end()
    assert spool.waiting == 100 + 4 * (seed % 2)  # the tail counts until it is read
    found = list(arrivals(spool, ours))
    store(ours, found)
    np.testing.assert_equal(transitions(ours), expected := transitions(twin))
    assert len(set(ours.get(ours.keys()).episode)) == len(scores)
    ended = [arrival.outcome.score for arrival in found if arrival.outcome]
    assert ended == pytest.approx(scores[: len(scores) - (not event[3] or seed % 2)])
    assert np.array_equal(np.concatenate([arrival.intervened for arrival in found]), expected["action"] % 11 > 6)


def test_pieces_that_were_cut_for_a_shorter_n_step_lose_no_step(tmp_path):
    spool, longer = opened(tmp_path, described(buffer(2), 4)), buffer(5)
    for event in play(np.random.default_rng(0), 60, 1):
        record(spool, event)
    spool.end()
    store(longer, arrivals(spool, longer))
    assert transitions(longer)["action"].tolist() == list(range(60))


def test_a_full_spool_says_so_and_keeps_all_before(tmp_path):
    spool, count = opened(tmp_path, described(replay := buffer(3), 5), 3000), 0
    with pytest.raises(SpoolFull, match="limit of 3,000 bytes"):
        for event in play(np.random.default_rng(0), 100, 1):
            record(spool, event)
            count += isinstance(event, tuple)
    spool.end()
    store(replay, arrivals(spool, replay))
    assert transitions(replay)["action"].tolist() == list(range(count)) and count > 10


def test_a_spool_is_for_one_client_and_for_one_kind_of_step(tmp_path):
    spool = opened(tmp_path, described(buffer(), 5))
    for event in play(np.random.default_rng(0), 3, 1):
        record(spool, event)
    with pytest.raises(ValueError, match="in use by another client"):
        Spool(tmp_path, 1)
    spool.close()
    other = opened(tmp_path, described(buffer(stack=2), 5))
    assert other.waiting == 0
    other.close()
    assert opened(tmp_path, described(buffer(), 5)).waiting == 3


@pytest.mark.parametrize(
    ("info", "action", "intervened"),
    [
        ({}, 1, False),
        ({"is_intervention": False, "teleop_action": 1, "discrete_penalty": 0.0, "rerecord_episode": False}, 1, False),
        ({"is_intervention": np.True_, "teleop_action": 2}, 2, True),
        ({"is_intervention": True, "action_intervention": 2}, 2, True),
        ({"intervene_action": 2, "grasp_penalty": -0.02}, 2, True),
        ({"is_intervention": True}, 1, True),
        ({"is_intervention": True, "teleop_action": None}, 1, True),
        ({"intervene_action": None}, 1, False),
        (by_name({enum.Enum("Events", ["IS_INTERVENTION"]).IS_INTERVENTION: True}), 1, True),
    ],
)
def test_the_keys_of_gym_hil_and_hil_serl_say_who_acted(info, action, intervened):
    assert (executed(1, info), is_intervention(info)) == (action, intervened)
