"""Episodes of any size arrive, and no client takes from the others."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from distreplay import SpoolFull, connect
from distreplay.checks.ingest_limits import COPIES, MAX_CONNECTIONS, IngestLimits
from distreplay.datasets import read_dataset
from distreplay.runtime.ingest.rate import LONG_WAIT_SECONDS, FairRate
from distreplay.runtime.ingest.refusal import Refusal
from distreplay.runtime.ingest.uploads import Uploads
from distreplay.runtime.needs import Needs
from tests.support.outside_runs import TOKEN, free_port, running, walk
from tests.support.station import post, proxy, setup_of, station

pytestmark = pytest.mark.usefixtures("hurried")

CAMERA = "env.spaces.obs={shape: [480, 640, 3], dtype: uint8} replay.capacity=300"
WHOLE = "agent.name=sac agent.self_imitation={}"


def film(client, steps):
    """Play one episode of camera frames that differ. Returns them."""
    noise = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    frames = noise + np.arange(steps + 1, dtype=np.uint8)[:, None, None, None]
    client.reset(frames[0])
    for step in range(steps):
        client.step([0], frames[step + 1], step, step == steps - 1, False)
    return frames


def test_a_whole_episode_from_a_real_camera_arrives(tmp_path):
    with station(tmp_path / "run", f"{CAMERA} {WHOLE}") as run, run.connect(tmp_path / "spool") as client:
        frames = film(client, 100)
        assert client.flush(120)
    (episode,) = run.episodes
    assert frames.nbytes > run.run.max_message_bytes and np.array_equal(episode["obs"], frames)
    assert run.returns == [4950]


@pytest.mark.slow
def test_a_real_run_stores_a_whole_episode_from_a_real_camera_through_a_proxy(tmp_path):
    port = free_port()
    with (
        running(tmp_path / "run", port, f"{CAMERA} {WHOLE} runtime.mode=serial replay.min_size=200"),
        proxy(port, lambda body: body if len(body) <= 1_000_000 else 413) as (front, _),
    ):
        connect(f"http://127.0.0.1:{port}", spool=tmp_path / "spool", timeout=240).close()
        with connect(f"http://127.0.0.1:{front}", spool=tmp_path / "spool") as client:
            frames = film(client, 100)
            assert client.flush(240)
    (episode,) = read_dataset(tmp_path / "run")
    assert np.array_equal(episode.obs, frames) and episode.terminated


@pytest.mark.parametrize("refusal", [413, None])
def test_a_proxy_that_takes_less_than_one_step_gets_smaller_requests(tmp_path, refusal):
    with (
        station(tmp_path / "run", CAMERA) as run,
        proxy(run.port, lambda body: body if len(body) < 500_000 else refusal) as (port, _),
        run.connect(tmp_path / "spool", f"http://127.0.0.1:{port}") as client,
    ):
        frames = film(client, 3)
        assert client.flush(60)
    assert np.array_equal(run.episodes[0]["obs"], frames) and not (tmp_path / "spool/refused").exists()


def test_a_message_goes_on_from_its_last_part_when_answers_are_lost(tmp_path):
    answers = []

    def lose_some(body):
        answers.append(body)
        if b"received" in body and len(answers) % 3 == 0:
            raise ConnectionError
        return body

    with (
        station(tmp_path / "run", "ingest.max_message_bytes=10_000 " + WHOLE) as run,
        proxy(run.port, on_answer=lose_some) as (port, _),
        run.connect(tmp_path / "spool", f"http://127.0.0.1:{port}", refresh_seconds=1000) as client,
    ):
        walk(client, 0, 4000, length=4000)
        assert client.flush(60)
    received = [json.loads(body)["received"] for body in answers if b"received" in body]
    assert run.numbers == list(range(4000)) and received == sorted(received) and len(set(received)) < len(received)


def test_a_whole_episode_that_no_shard_could_hold_arrives_as_several(tmp_path):
    with station(tmp_path / "run", f"{WHOLE} replay.capacity=101") as run, run.connect(tmp_path / "spool") as client:
        walk(client, 0, 250, length=250)
        assert client.flush(20)
        client.take_back()
    assert [len(one["reward"]) for one in run.episodes] == [100, 100, 50] and run.numbers == list(range(250))
    assert run.returns == [sum(range(250))] and run.episodes[-1]["length"] == 250
    assert [bool(one["terminated"]) for one in run.episodes] == [False, False, True]
    assert run.taken_back == [0, 100, 200]


def test_an_episode_longer_than_the_spool_goes_in_pieces_that_fit(tmp_path):
    with station(tmp_path / "run") as run:
        with pytest.raises(ValueError, match="spool_bytes=100 is too small for this run"):
            run.connect(tmp_path / "spool", spool_bytes=100)
        with run.connect(tmp_path / "spool", spool_bytes=5000) as client:
            client.reset([0, 0])
            for number in range(150):
                client.step([0], [number + 1, 0], number, number == 149, False)
                assert client.flush(20)
    assert run.numbers == list(range(150)) and run.returns == [sum(range(150))]


def test_a_whole_episode_that_fills_the_spool_says_what_to_raise_and_arrives_so_far(tmp_path):
    with station(tmp_path / "run", WHOLE) as run, run.connect(tmp_path / "spool", spool_bytes=5000) as client:
        with pytest.raises(SpoolFull, match=r"This episode fills it .* raise spool_bytes"):
            walk(client, 0, 150, length=150)
        recorded = client.waiting
    assert recorded > 50 and run.numbers == list(range(recorded))


@pytest.mark.parametrize(
    ("overrides", "obs", "words"),
    [
        ("replay.storage={obs: float16}", [1e6, 0], "must be a float16 value"),
        ("env.spaces.obs={shape: [2], low: 0, high: 1} replay.storage={obs: uint8}", [1.5, 0], "within 0..1"),
    ],
)
def test_what_the_replay_cannot_store_is_refused_at_its_step(tmp_path, overrides, obs, words):
    with station(tmp_path / "run", overrides) as run, run.connect(tmp_path / "spool") as client:
        client.reset([0, 0])
        client.step([0], [1, 0], 0, False, False)
        with pytest.raises(ValueError, match=words):
            client.step([0], obs, 1, False, False)
    assert run.numbers == [0]


def test_a_refused_episode_counts_toward_the_spool_and_can_be_sent_again(tmp_path):
    spool = tmp_path / "spool"
    with station(tmp_path / "run", WHOLE, run_id="a") as run:
        run.taking = False
        client = run.connect(spool)
        walk(client, 0, 150, length=150)
        client.close(0)
    with (
        station(tmp_path / "run", f"{WHOLE} replay.capacity=101", run_id="a") as run,
        run.connect(spool, spool_bytes=10_000) as client,
    ):
        with pytest.raises(ValueError, match=r"too long .* Its 150 steps are in .*refused"):
            client.flush(20)
        with pytest.raises(SpoolFull, match="are in refused/"):
            walk(client, 150, 100, length=100)
        assert sum(path.stat().st_size for path in spool.rglob("*.steps")) <= 10_000
    (kept,) = spool.glob("refused/*")
    kept.rename(spool / kept.name)
    with station(tmp_path / "run", WHOLE, run_id="a") as again:
        again.connect(spool).close()
    assert run.numbers[0] == 150 and again.numbers == list(range(150))


@pytest.mark.parametrize(("count", "names"), [(32, 1), (32, 32), (MAX_CONNECTIONS + 50, 1000)])
def test_slow_messages_hold_up_nobody(tmp_path, count, names):
    with station(tmp_path / "run", "ingest.max_requests_per_second=1000") as run, contextlib.ExitStack() as stack:
        for index in range(count):
            slow = stack.enter_context(socket.create_connection(("127.0.0.1", run.port)))
            head = f"POST /v1/actors/slow-{index % names}/steps?first=0 HTTP/1.1\r\nHost: a\r\n"
            slow.sendall(f"{head}Authorization: Bearer {TOKEN}\r\nContent-Length: 30000000\r\n\r\nx".encode())
        with run.connect(tmp_path / "spool") as client:
            walk(client, 0, 7)
            assert client.flush(20)  # they count as cut only after 30 s
    assert run.numbers == list(range(7))


@pytest.mark.parametrize(
    ("names", "awaits_answers", "address", "every"),
    [(1, False, "same", 100), (10**6, True, "same", 100), (10**6, False, "same", 2000), (10**6, False, "other", 2000)],
)
def test_a_flood_of_requests_leaves_another_client_its_share(names, awaits_answers, address, every):
    """Ten seconds of 2,000 requests a second, from 32 connections. On another address, the robot comes late."""
    rate = FairRate(200, now=0)
    open_until = [0.0] * 32
    admitted = 0
    for tick in range(20_000):
        now = tick / 2000
        if tick % every == 0 and (address == "same" or now > 5):
            assert rate.admit(address, "robot", now) is not None
        elif open_until[tick % 32] <= now and (wait := rate.admit("same", str(tick % names), now)) is not None:
            open_until[tick % 32] = now + wait * awaits_answers
            admitted += 1
    assert 1500 < admitted <= 200 * (10 + 1 + LONG_WAIT_SECONDS)


def test_large_messages_are_stored_no_more_at_a_time_than_check_counts(tmp_path):
    overrides = "env.spaces.obs={shape: [1500]} ingest.max_message_bytes=16_000_000"
    steps = 1000  # of bytes in the message, which the run stores as floats
    tensors = {"obs": np.zeros((steps + 1, 1500), np.uint8), "action": np.zeros((steps, 1)), "reward": np.ones(steps)}
    body = safetensors.numpy.save({f"0/{name}": x for name, x in (tensors | {"terminated": np.array(True)}).items()})
    with station(tmp_path / "run", overrides) as run, ThreadPoolExecutor(8) as pool:
        unanswered = []
        submit = run.submit
        most = 0

        def slowly(actor, arrivals):
            nonlocal most
            answer = type(stored := submit(actor, arrivals))()
            unanswered.append(answer)
            most = max(most, sum(not one.done() for one in unanswered))
            threading.Timer(0.1, answer.set_result, [stored.result()]).start()
            return answer

        run.submit = slowly
        answers = list(pool.map(lambda name: post(run.port, f"/v1/actors/{name}/steps?first=0", body), range(8)))
    setup = setup_of(f"ingest.port=0 {overrides}")
    assert answers == [(200, {"stored": steps})] * 8
    assert most * steps * 4 * 1500 <= IngestLimits(setup).largest == 16_000_000
    assert Needs(setup).process_bytes > IngestLimits(setup).memory_bytes > COPIES * 16_000_000


def test_a_small_message_that_would_become_huge_rows_is_refused(tmp_path):
    tensors = {"0/reward": np.zeros(100_000, np.uint8)}
    with station(tmp_path / "run", CAMERA) as run:
        status, answer = post(run.port, "/v1/actors/a/steps?first=0", safetensors.numpy.save(tensors))
    assert status == 422 and "steps take 92," in answer["error"]


def test_when_the_disks_share_is_used_up_the_largest_message_goes_but_not_the_oldest(tmp_path):
    uploads = Uploads(tmp_path, disk_bytes=1000)
    opened = {name: uploads.open(name, "message", 900) for name in ("oldest", "large", "small")}
    for name, size in (("oldest", 500), ("large", 450), ("small", 100), ("oldest", 400)):
        opened[name].writer = name
        uploads.write(opened[name], name, bytes(size))
    with pytest.raises(Refusal, match="lack of room"):
        uploads.write(opened["large"], "large", b"x")
    assert [len(opened[name].read()) for name in ("oldest", "small")] == [900, 100]
    uploads.close()
