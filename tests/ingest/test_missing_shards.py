"""Each step is stored once, and nobody else waits, while shards are silent or lost and ingest itself is replaced."""

import contextlib
import os
import pickle
import signal

import numpy as np
import pytest

import distreplay
from distreplay import ReplayBuffer
from distreplay.core.errors import ActorLost
from distreplay.core.rpc import LocalHandle
from distreplay.datasets import read_dataset
from distreplay.replay.outside_ids import outside_id
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ingest.delivery import Delivery
from tests.support.message_fuzz import UNIT, make_buffer, pack, reader_of
from tests.support.outside_runs import TOKEN, free_port, running, stored, walk
from tests.support.runs import pids, summary, wait_for


class Pending:
    def __init__(self, call):
        self.call = call
        self.answer = []

    def run(self):
        with contextlib.suppress(ActorLost):
            self.answer.append(self.call())

    def wait(self, timeout=None):
        return bool(self.answer)

    def result(self):
        return self.answer[0]


class Frozen:
    """A real shard that answers `calls_left` more calls, and then none until it is woken. Its `log` is a copy."""

    remote = True

    def __init__(self, shard):
        self.shard = shard
        self.calls_left = np.inf
        self.queued = []
        self.log = pickle.dumps(shard)

    def call(self, method, *args, **kwargs):
        pending = Pending(lambda: getattr(self.shard, method.__name__)(*args, **kwargs))
        self.calls_left -= 1
        if self.calls_left < 0:
            self.queued.append(pending)
            return pending
        if method is Shard.receipt:
            self.log = pickle.dumps(self.shard)
        pending.run()
        return pending

    def wake(self):
        self.calls_left = np.inf
        while self.queued:
            self.queued.pop(0).run()


@pytest.fixture
def impatient(monkeypatch):
    for name in ("shard_link.CALL_SECONDS", "delivery.CALL_SECONDS", "delivery.POLL_SECONDS"):
        monkeypatch.setattr(f"distreplay.runtime.ingest.{name}", 0)


def piece(replay, actor, first, reward=None, **more):
    tensors = {"obs/arm": np.zeros((2, 2)), "action": np.zeros((1, 2)), "terminated": False}
    tensors["reward"] = [float(first if reward is None else reward)]
    return reader_of(replay).read(actor, first, pack(tensors | more))


def connected(replay, handles, life=0):
    delivery = Delivery(replay.plan, life)
    for shard, handle in enumerate(handles):
        delivery.set_shard(shard, handle)
    delivery.owes()
    return delivery


def rewards_in(shards):
    return sorted(int(reward) for shard in shards for reward in shard.store.rows["reward"][shard.store.is_drawable()])


@pytest.mark.parametrize("seed", range(4))
def test_each_step_is_stored_once_whatever_is_lost(seed, impatient):
    rng = np.random.default_rng(seed)
    replay = make_buffer({"arm": UNIT}, 3000, shards=3, demo_share=0)
    handles = [Frozen(handle.target) for handle in replay.router.handles]
    lost = set()
    life = 0
    delivery = connected(replay, handles)
    sent = dict.fromkeys(range(3), 0)

    def send(actor):
        end = delivery.store(f"arm-{actor}", piece(replay, f"arm-{actor}", sent[actor], 1000 * actor + sent[actor]))
        assert end == sent[actor] + 1
        return end

    def tell(shard):
        if shard in lost:
            delivery.lose_shard(shard, handles[shard].shard.snapshot()["outside"])
        else:
            delivery.set_shard(shard, handles[shard])

    put_off = 0
    for _ in range(300):
        shard = int(rng.integers(3))
        match rng.integers(14):
            case 0 if not handles[shard].queued:
                handles[shard].calls_left = rng.integers(4)
            case 1:
                handles[shard].wake()
            case 2:
                handles[shard] = Frozen(pickle.loads(handles[shard].log))
                lost.add(shard)
                tell(shard)
            case 3 | 4 if shard in lost:
                lost.remove(shard)
                tell(shard)
            case 5:
                life += 1
                delivery = Delivery(replay.plan, life)
                for index, handle in enumerate(handles):
                    earlier, handle.queued = handle.queued, []
                    tell(index)
                    handle.queued += earlier  # which the new calls overtake
            case _:
                try:
                    end = send(shard)
                    sent[shard] = end if rng.random() < 0.7 else sent[shard]  # or the answer is lost
                except ActorLost:
                    put_off += 1
    for shard, handle in enumerate(handles):
        handle.wake()
        if shard in lost:
            delivery.set_shard(shard, handle)
    expected = [1000 * actor + step for actor in sent for step in range(send(actor))]
    assert rewards_in(handle.shard for handle in handles) == expected and put_off and len(expected) > 20


def test_only_a_message_that_a_silent_shard_may_have_waits_for_it(impatient):
    replay = make_buffer({"arm": UNIT}, shards=2, demo_share=0)
    handles = [Frozen(handle.target) for handle in replay.router.handles]
    delivery = connected(replay, handles)
    handles[0].calls_left = 0
    handles[1].calls_left = 1  # it answers the ping, and not the push
    for _ in range(2):
        with pytest.raises(ActorLost):
            delivery.store("arm", piece(replay, "arm", 0))
        handles[0].wake()
    assert [delivery.store("new", piece(replay, "new", first, 10 + first)) for first in range(4)] == [1, 2, 3, 4]
    assert delivery.awaited_shards() == [1]
    handles[1].wake()
    assert delivery.store("arm", piece(replay, "arm", 0)) == 1 and not delivery.awaited_shards()
    assert [rewards_in([handle.shard]) for handle in handles] == [[10, 11, 12, 13], [0]]


def test_an_episode_is_taken_back_from_a_missing_shard_too(impatient, tmp_path):
    replay = make_buffer({"arm": UNIT}, shards=2, demo_share=0)
    shards = [handle.target for handle in replay.router.handles]
    delivery = connected(replay, replay.router.handles)
    delivery.lose_shard(0, {})
    delivery.store("arm", piece(replay, "arm", 0, continues=True))
    delivery.store("arm", piece(replay, "arm", 1, start=1))
    delivery.store("arm", piece(replay, "arm", 2))
    delivery.set_shard(0, LocalHandle(shards[0]))
    delivery.lose_shard(1, {"arm": 3})
    assert delivery.set_aside([outside_id("arm", 0)]) == 0 and rewards_in(shards) == [0, 1, 2]

    replay.save(tmp_path)  # as a run that is killed now leaves it
    assert [episode.reward.tolist() for episode in read_dataset(tmp_path)] == [[2]]
    assert [len(ReplayBuffer.load(tmp_path, shards=count)) for count in (2, 3)] == [1, 1]
    copies = pickle.loads(pickle.dumps(shards))
    delivery.set_shard(1, LocalHandle(shards[1]))
    replacement = connected(replay, map(LocalHandle, copies), life=1)
    for one in (delivery, replacement):
        assert one.owes()
        one.catch_up()
        assert not one.owes()
    assert rewards_in(shards) == rewards_in(copies) == [2]


@pytest.mark.slow
def test_a_robot_goes_on_through_a_killed_ingest_and_a_frozen_shard(ray_session, tmp_path):
    run, port = tmp_path / "run", free_port()
    options = "replay.shards=2 workers.piece_steps=2 ingest.tls=true workers.hang_seconds=100"
    with running(run, port, options) as ended:
        client = distreplay.connect(f"https://127.0.0.1:{port}", TOKEN, tmp_path / "spool", timeout=240)
        taken = walk(client, 0, 70)
        wait_for(lambda: client.waiting < 70)
        taken |= walk(client, 70, 70)
        first = pids(run)
        assert first["ingest"] != os.getpid()
        os.kill(first["ingest"], signal.SIGKILL)
        assert client.flush(240)

        for number in range(140, 182, 7):  # each in a message of its own, so that they go to both shards
            taken |= walk(client, number, 7)
            assert client.flush(60)
        os.kill(first["shard 0"], signal.SIGSTOP)
        try:
            client.take_back()
            for number in range(182, 210, 7):
                taken |= walk(client, number, 7)
                assert client.flush(60)
            assert pids(run)["shard 0"] == first["shard 0"]
        finally:
            os.kill(first["shard 0"], signal.SIGCONT)

        number = 210
        while pids(run)["shard 1"] == first["shard 1"]:  # until it was frozen with a message, and so was given up
            taken |= walk(client, number, 7)
            number += 7
            if not client.flush(0.3):
                os.kill(first["shard 1"], signal.SIGSTOP)
                assert client.flush(90)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(first["shard 1"], signal.SIGCONT)
        client.close()
    assert ended.result()["restarts"] == 2
    assert stored(run) == sorted((number, action) for number, action in taken.items() if not 175 <= number < 182)
    assert [summary(run)[name] for name in ("env_steps", "lost_steps", "set_aside_steps")] == [len(taken), 0, 7]
