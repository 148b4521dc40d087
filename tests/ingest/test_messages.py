"""The reader of an outside actor's messages, and their way into shards of this process."""

import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

from distreplay import ReplayBuffer, SequenceSpec
from distreplay.datasets import read_dataset, write_dataset
from distreplay.replay.outside_ids import outside_id
from distreplay.runtime.ingest.delivery import Delivery
from tests.support.message_fuzz import UNIT, Fuzzer, make_buffer, pack, reader_of

KEYS = ["a/b", "/odom/speed", "a.b", ".", "..", "", " x y ", "größe 🦾", "reward", "memory", "a%2Fb", "50%", "%FF"]
KEYS += ["distreplay_extra", "_index_0", "obs"]


def steps(first, count, **more):
    """Each step's reward is its number."""
    plain = {"obs/arm": np.zeros((count + 1, 2)), "action": np.zeros((count, 2)), "terminated": False}
    return plain | {"reward": np.arange(first, first + count, dtype=float)} | more


def delivery(replay):
    found = Delivery(replay.plan)
    for shard, handle in enumerate(replay.router.handles):
        found.set_shard(shard, handle)
    return found


def send(replay, first, *episodes):
    arrivals = reader_of(replay).read("arm", first, pack(*episodes))
    assert delivery(replay).store("arm", arrivals) == arrivals[-1].stop
    return arrivals


def rewards(replay):
    return sorted(episode.reward.astype(int).tolist() for episode in replay.episodes())


def test_the_running_return_goes_on_from_message_to_message_also_if_one_is_sent_twice():
    replay = make_buffer({"arm": UNIT}, shards=2, gamma=0.5, running_return=True)
    reader = reader_of(replay)
    for first in (0, 3, 3, 6):
        delivery(replay).store("arm", reader.read("arm", first, pack(steps(first, 3, start=first, continues=True))))
    batch = replay.sample(200)
    right = [sum(0.5 ** (step - earlier) * earlier for earlier in range(step + 1)) for step in batch.step]
    assert len(replay) == 9 and np.allclose(batch.extra["running_return"], right)


def test_an_episode_to_be_recorded_again_is_set_aside_with_its_pieces_in_every_shard(tmp_path):
    replay = make_buffer({"arm": UNIT}, shards=3)
    send(replay, 0, steps(0, 2, intervened=[False, True]))
    for first in range(2, 20, 3):
        send(replay, first, steps(first, 3, start=first - 2, continues=True, intervened=np.ones(3)))
    assert all(shard["size"] for shard in replay.stats()["shards"])
    last = steps(20, 2, start=18, rerecord=True, **{"return": 1.0})
    taken_back, _ = send(replay, 20, last, steps(22, 1))
    send(replay, 20, last, steps(22, 1))
    assert taken_back.outcome is None

    replay.save(tmp_path)
    for buffer in (replay, ReplayBuffer.load(tmp_path, shards=2)):
        assert rewards(buffer) == [[0, 1], [22]] and set(buffer.sample(100).reward) == {0, 1, 22}
        assert (buffer.stats()["set_aside"], buffer.stats()["added"]) == (20, 23)
    assert [delivery(replay).set_aside([outside_id("arm", first)]) for first in (0, 0, 1)] == [2, 2, 0]
    assert rewards(replay) == [[22]]
    assert replay.put_back([outside_id("arm", 2)]) == 20 and rewards(replay) == [list(range(2, 22)), [22]]


@pytest.mark.parametrize(
    ("name", "options", "lost", "words"),
    [
        ("obs/arm", {}, [4, 5], "obs['arm'][0] is 3.4e+38 at step 5"),
        ("obs/arm", {"whole_episodes": True, "n_step": 3}, [4, 5], "obs['arm'][0] is 3.4e+38 at step 5"),
        ("action", {"n_step": 3}, [5], "action[0] is 3.4e+38 at step 5"),
        ("reward", {}, [5], "reward is 3.4e+38 at step 5"),
        ("info/cost", {"info": {"cost": float}}, [5], "info['cost'] is 3.4e+38 at step 5"),
        (
            "memory",
            {"extra": {"memory": ((3,), "f4")}, "sequences": SequenceSpec(2, 2, state="memory")},
            [5, 6, 7],
            "memory is 3.4e+38 at step 5",
        ),
    ],
)
def test_an_absurd_reading_costs_only_the_steps_that_it_touches(name, options, lost, words, tmp_path):
    replay = make_buffer({"arm": UNIT}, **options)
    tensors = steps(0, 10, memory=np.zeros((10, 3)), **{"info/cost": np.full(10, 1.7e18), "return": 45.0})
    tensors["obs/arm"][2] = 1.2  # a little out of bounds
    tensors[name].flat[5 * tensors[name][0].size] = 3.4e38
    (arrival,) = send(replay, 0, tensors)
    assert words in arrival.spoiled.cause and arrival.outcome is None
    assert rewards(replay) == [list(range(lost[0])), list(range(lost[-1] + 1, 10))]
    batch = replay.get(replay.keys())
    assert max(np.abs(x).max() for x in (batch.obs["arm"], batch.next_obs["arm"], batch.action, batch.reward)) < 100
    assert not batch.terminated.any() and replay.stats()["set_aside"] == len(lost) == arrival.spoiled.steps
    replay.save(tmp_path)
    assert len(ReplayBuffer.load(tmp_path)) == 10 - len(lost)


def test_an_episode_with_no_sound_step_is_refused_by_name():
    with pytest.raises(ValueError, match=r"obs\['arm'\]\[0\] is 3.4e\+38 at step 0"):
        send(make_buffer({"arm": UNIT}), 0, steps(0, 3, **{"obs/arm": np.full((4, 2), 3.4e38)}))


def test_an_absurd_return_is_no_score():
    (arrival,) = send(make_buffer({"arm": UNIT}), 0, steps(0, 3, start=5, **{"return": 3.4e38}))
    assert arrival.outcome is None and arrival.spoiled is None


def test_any_key_goes_from_a_message_through_a_save_into_a_dataset(tmp_path):
    minari = pytest.importorskip("minari")
    obs = dict.fromkeys(["arm", *KEYS], UNIT) | {"/in": spaces.Dict({"/side": UNIT, ".": spaces.Tuple([UNIT])})}
    replay = make_buffer(obs, info=dict.fromkeys(KEYS, float))
    rng = np.random.default_rng(0)
    tensors = {f"obs/{path}": rng.random((4, 2), "f4") for path in replay.spec.obs.leaves}
    tensors |= {f"info/{key}": rng.random(3) for key in KEYS}
    send(replay, 0, *[steps(0, 3, intervened=[0, 1, 0]) | tensors] * 2)
    replay.save(tmp_path / "saved")
    saved = read_dataset(tmp_path / "saved")
    write_dataset(tmp_path / "data", saved, saved.obs, saved.action)

    exported = read_dataset(tmp_path / "data")
    assert exported.obs.matches(replay.spec.obs) and len(list(exported)) == 2
    for episode in exported:
        assert episode.info.pop("is_intervention").tolist() == [False, True, False]
        found = {f"obs/{path}": x for path, x in exported.obs.flatten(episode.obs).items()}
        np.testing.assert_equal(found | {f"info/{key}": x for key, x in episode.info.items()}, tensors)
    plain = minari.MinariDataset(tmp_path / "data/data")[0].observations
    assert {"%2Fodom%2Fspeed", "a.b", "größe 🦾", "50%"} < plain.keys()


def test_a_message_of_frames_is_read_in_twice_its_size():
    replay = make_buffer({"arm": UNIT, "eye": spaces.Box(0, 255, (120, 160, 3), np.uint8)}, capacity=1000)
    reader = reader_of(replay)
    frames = np.random.default_rng(0).integers(0, 256, (401, 120, 160, 3), np.uint8)
    reader.read("arm", 0, pack(steps(0, 3, **{"obs/eye": frames[:4]})))  # which loads the kernels
    body = bytearray(pack(steps(0, 400, **{"obs/eye": frames})))
    tracemalloc.start()
    (arrival,) = reader.read("arm", 0, body)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    body.clear()  # this raises while any view of it is left
    assert peak < 2.3 * frames.nbytes and np.array_equal(replay.plan.layout.unpack(arrival.block)["obs/eye"], frames)


def test_a_small_message_cannot_ask_for_much_memory():
    wide = {"extra": {"memory": ((10_000,), "f4")}, "sequences": SequenceSpec(2, state="memory")}
    reader = reader_of(make_buffer({"arm": UNIT}, **wide))
    assert len(reader.read("arm", 0, pack(*[steps(0, 150)] * 256))) == 2
    about = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
    header = json.dumps({"0/reward": about, "1/reward": about}).encode()
    with pytest.raises(ValueError, match="no safetensors file"):  # both would be the same bytes
        reader.read("arm", 0, len(header).to_bytes(8, "little") + header + bytes(4))


def test_random_messages_are_refused_or_read_rightly():
    results = Counter(map(Fuzzer().case, range(400)))
    assert min(results[name] for name in ("read", "cut", "refused", "no message", "not unpacked")) >= 3
