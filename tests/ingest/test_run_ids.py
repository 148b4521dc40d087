"""A spool's steps and policy stay with their run, and an actor's weights never go back."""

import enum
import shutil
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from distreplay import SpoolFull
from distreplay.client.acting import LocalPolicy
from distreplay.client.allowance import Allowance
from distreplay.client.spool import Spool
from tests.support.outside_runs import TOKEN, free_port, walk
from tests.support.runs import wait_for
from tests.support.station import OLD_SPOOL, action_of, flipped, station

pytestmark = pytest.mark.usefixtures("hurried")

A, B = "a" * 16, "b" * 16
PORT = free_port()


def leave_steps(tmp_path, run_id=A, updates=900):
    """Leave 14 steps in the spool, and a policy whose action is 1."""
    with station(tmp_path / "run", port=PORT, run_id=run_id, updates=updates, action=1) as run:
        run.taking = False
        client = run.connect(tmp_path / "spool")
        walk(client, 0, 14)
        client.close(0)
    return run


def test_a_new_run_gets_neither_the_steps_nor_the_policy_of_an_earlier_one(tmp_path, caplog):
    leave_steps(tmp_path)
    with station(tmp_path / "run", port=PORT, run_id=B, action=-1) as new, new.connect(tmp_path / "spool") as client:
        assert (client.run_id, client.waiting, client.policy_updates, action_of(client)) == (B, 0, 0, -1)
        walk(client, 100, 7)
    assert new.numbers == list(range(100, 107)) and new.returns == [721]
    assert f"{tmp_path}/spool/other-runs/{A} holds 2 episodes" in caplog.text
    with station(tmp_path / "run", port=PORT, run_id=A, updates=5) as old, old.connect(tmp_path / "spool") as client:
        assert action_of(client) == 1
    assert old.numbers == list(range(14)) and old.returns == [21, 70]
    assert not (tmp_path / "spool/other-runs" / A).exists()


@pytest.mark.parametrize("torn", ["", "run.json", "policy.onnx"])
def test_a_spool_knows_its_run_without_the_description_or_the_policy(tmp_path, torn):
    leave_steps(tmp_path)
    if torn:
        path = tmp_path / "spool" / torn
        path.write_bytes(damaged := flipped(path.read_bytes(), 60))
    with station(tmp_path / "run", port=PORT, began_without_id=True) as other:
        other.connect(tmp_path / "spool").close()
    with station(tmp_path / "run", port=PORT, run_id=A, action=-1) as run, run.connect(tmp_path / "spool") as client:
        assert action_of(client) == (-1 if torn == "policy.onnx" else 1)
    assert (other.numbers, run.numbers) == ([], list(range(14)))
    assert not torn or (tmp_path / "spool/damaged" / torn).read_bytes() == damaged


def test_a_client_that_starts_while_its_run_is_away_joins_the_next_run_between_episodes(tmp_path):
    client = leave_steps(tmp_path).connect(tmp_path / "spool")
    assert (client.run_id, client.policy_updates) == (A, None)
    walk(client, 14, 3)
    with station(tmp_path / "run", port=PORT, run_id=B, action=-1) as new:
        wait_for(lambda: client._link._next, 20)
        assert "Another run" in client.problem and action_of(client) == 1
        client.step([1], [18, 1], 17, True, False)
        with pytest.raises(ValueError, match=r"Another run is now at .* The steps are kept in"):
            client.flush()
        assert set(walk(client, 100, 7).values()) == {-1}
        assert client.flush(20) and (client.run_id, client.problem) == (B, None)
    with station(tmp_path / "run", port=PORT, run_id=A, updates=900, action=1) as old:
        wait_for(lambda: client._link._next, 20)
        assert set(walk(client, 200, 7).values()) == {1}
        client.close(20)
    assert new.numbers == list(range(100, 107))
    assert sorted(old.numbers) == [*range(18), *range(200, 207)]


def test_a_client_with_a_new_token_waits_for_its_run_and_does_not_act_on_the_spools_policy(tmp_path):
    gone = leave_steps(tmp_path)
    with pytest.raises(ConnectionError, match="cannot be reached"):
        gone.connect(tmp_path / "spool", token="the token of a run that is starting", timeout=0.1)
    client = gone.connect(tmp_path / "spool")
    assert (client.run_id, client.waiting, action_of(client)) == (A, 14, 1)
    client.close(0)
    assert TOKEN not in (tmp_path / "spool/run.json").read_text()


def test_a_run_that_takes_the_address_between_two_requests_gets_no_step(tmp_path):
    with station(tmp_path / "run", port=PORT, run_id=A) as old:
        client = old.connect(tmp_path / "spool", refresh_seconds=1000)
    with station(tmp_path / "run", port=PORT, run_id=B) as new:
        walk(client, 0, 7)
        with pytest.raises(ValueError, match="Another run"):
            client.flush(20)
        client.close()
    assert new.numbers == [] and client.waiting == 7


def test_a_live_client_does_not_join_a_run_with_other_spaces(tmp_path):
    client = leave_steps(tmp_path).connect(tmp_path / "spool")
    with station(tmp_path / "run", "env.spaces.action.high=[3]", port=PORT) as new:
        wait_for(lambda: "other spaces" in (client.problem or ""), 20)
        assert set(walk(client, 14, 7).values()) == {1}
        client.close()
    assert new.numbers == [] and client.waiting == 21


def test_the_steps_of_other_runs_count_toward_the_spools_size(tmp_path):
    leave_steps(tmp_path)
    held = sum(path.stat().st_size for path in tmp_path.glob("spool/*.steps"))
    with station(tmp_path / "run") as new, new.connect(tmp_path / "spool", spool_bytes=held) as client:
        with pytest.raises(SpoolFull, match=f"{held:,} are in .*other-runs"):
            client.reset([0, 0])
        shutil.rmtree(tmp_path / "spool/other-runs")
        walk(client, 0, 3)
    assert new.numbers == list(range(3))


@pytest.mark.parametrize("starts_offline", [False, True])
def test_a_spool_without_an_id_goes_only_to_a_run_that_began_without_one(tmp_path, starts_offline):
    spool = shutil.copytree(OLD_SPOOL, tmp_path / "spool")
    with station(tmp_path / "run", port=PORT) as gone:
        pass
    if starts_offline:
        gone.connect(spool).close(0)
    with station(tmp_path / "run", action=-1) as new, new.connect(spool) as client:
        assert client.waiting == 0 and action_of(client) == -1
    with station(tmp_path / "run", began_without_id=True) as old:
        old.connect(spool).close()
    assert (new.numbers, old.numbers) == ([], list(range(14, 35)))
    assert old.returns == [sum(range(first, first + 7)) for first in (14, 21, 28)]


def test_a_spool_keeps_the_policies_of_only_a_few_runs_that_have_all_their_steps(tmp_path):
    run = leave_steps(tmp_path).run
    for name in "bcdefg":
        with closing(Spool(tmp_path / "spool", 10**6)) as spool:
            spool.use_for(replace(run, id=name))
    assert len(list(tmp_path.glob("spool/other-runs/*"))) == 4
    assert len(list(tmp_path.glob(f"spool/other-runs/{A}/*.steps"))) == 2


def test_the_stored_spool_of_today_opens_whole(tmp_path):
    spool = shutil.copytree(Path(__file__).parent / "stored_spool", tmp_path / "spool")
    with station(tmp_path / "run", run_id=A) as run, run.connect(spool) as client:
        assert action_of(client) == 1
    assert run.numbers == list(range(14)) and run.returns == [21] and run.taken_back == [7]


def test_weights_never_go_back(tmp_path):
    with station(tmp_path / "run", run_id=A, updates=2900, action=1) as run:
        with run.connect(tmp_path / "spool") as client:
            run.publish(0, -1)
            client._link.refresh()
            assert (client.policy_updates, action_of(client)) == (2900, 1)
        with run.connect(tmp_path / "spool") as client:
            assert (client.policy_updates, action_of(client)) == (2900, 1)
            run.publish(2901, 0.25)
            wait_for(lambda: client.policy_updates == 2901, 20)
            assert action_of(client) == 0.25


def test_an_episode_names_its_policy_only_if_that_played_all_of_it(tmp_path):
    with station(tmp_path / "run", updates=3) as run:
        run.allowance = Allowance(random_steps=2)
        with run.connect(tmp_path / "spool", refresh_seconds=1000) as client:
            walk(client, 0, 14)
            walk(client, 14, 3)
            run.publish(4, 1)
            client._link.refresh()
            client.step(client.act([17, 1]), [18, 1], 17, True, False)
            walk(client, 18, 7)
    named = [(one.get("policy_id"), one.get("policy_updates")) for one in run.episodes]
    assert named == [(None, None), (1003, 3), (None, None), (1004, 4)]


def test_uniform_actions_run_out_while_the_link_is_down(tmp_path):
    with station(tmp_path / "run", action=0.5) as run:
        run.allowance = Allowance(random_steps=10)
        client = run.connect(tmp_path / "spool", seed=0)
    assert [action != 0.5 for action in walk(client, 0, 50).values()] == [True] * 10 + [False] * 40
    client.close(0)
    client = run.connect(tmp_path / "spool")
    assert set(walk(client, 50, 50).values()) == {0.5}
    client.close(0)


class TeleopEvents(enum.Enum):
    SUCCESS = "success"
    RERECORD_EPISODE = "rerecord_episode"
    IS_INTERVENTION = "is_intervention"


def test_the_keys_of_lerobot_count_by_their_values(tmp_path):
    with station(tmp_path / "run", "workers.piece_steps=100") as run, run.connect(tmp_path / "spool") as client:
        for rerecord in (False, True):
            client.reset([0, 0])
            for step in range(3):
                info = {TeleopEvents.IS_INTERVENTION: step == 1, "is_intervention": False, "teleop_action": [1.5]}
                info |= {TeleopEvents.SUCCESS: step == 2, TeleopEvents.RERECORD_EPISODE: rerecord and step == 1}
                client.step([0], [0, 0], 1, step == 2, False, info)
    kept, dropped = run.episodes
    assert kept["intervened"].tolist() == [False, True, False] and kept["action"][:, 0].tolist() == [0, 1.5, 0]
    assert kept["success"] and "rerecord" not in kept
    assert dropped["rerecord"] and "return" not in dropped and run.taken_back == []


def test_an_episode_is_taken_back_while_it_is_under_way_after_it_was_sent_and_across_a_restart(tmp_path):
    with station(tmp_path / "run", "workers.piece_steps=2") as run:
        client = run.connect(tmp_path / "spool")
        with pytest.raises(ValueError, match="none to take back"):
            client.take_back()
        walk(client, 0, 12)
        client.take_back()
        with pytest.raises(ValueError, match="No episode is open"):
            client.step([0], [0, 0], 0, False, False)
        walk(client, 12, 7)
        assert client.flush(20)
        client.reset(np.zeros(2))
        client.take_back()
        client.take_back()
        assert client.flush(20) and run.taken_back == [7, 12]
        run.taking = False
        walk(client, 19, 7)
        client.take_back()
        client.close(0)
        run.taking = True
        run.connect(tmp_path / "spool").close()
    assert run.taken_back == [7, 12, 19] and run.numbers == list(range(26)) and run.returns == [21, 105]


def test_closing_waits_for_a_policy_that_is_being_loaded(tmp_path, monkeypatch):
    """A process that ends while a thread is within onnxruntime is aborted, and a large model takes seconds."""
    began, events = threading.Event(), []

    def load(policy, stamped):
        began.set()
        wait_for(client._link._closed.is_set)
        time.sleep(0.05)
        events.append("loaded")

    with station(tmp_path / "run", port=PORT, run_id=A) as run:
        client = run.connect(tmp_path / "spool")
        monkeypatch.setattr(LocalPolicy, "load", load)
        loader = threading.Thread(target=client._link._load, args=(client._link.policy, None))
        loader.start()
        began.wait()
        client.close()
        events.append("closed")
        client._link._load(client._link.policy, None)
    assert events == ["loaded", "closed"]
