"""A run's server, spoken to as the manual tells a client in another language to."""

import http.client
import http.server
import json
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces

import distreplay
from distreplay.acting.onnx_actor import open_session
from distreplay.client.http import Endpoint
from distreplay.runtime.ingest.listener import _warn_of_distrust
from tests.support.cli import run_cli
from tests.support.outside_runs import TOKEN, free_port, running, walk
from tests.support.runs import wait_for
from tests.support.station import OLD_SPOOL, station

LEAN = """
import sys
sys.modules.update(dict.fromkeys("torch ray numba gymnasium pydantic yaml psutil onnx aiohttp cryptography".split()))
import distreplay
with distreplay.connect(sys.argv[1], spool="spool") as client:
    client.reset([0, 0])
    client.step(client.act([0, 0]), [1, 1], 0, True, False)
    assert client.flush(60)
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("protocol"), free_port()
    with running(folder / "run", port, "runtime.mode=serial ingest.max_message_bytes=20_000"):
        distreplay.connect(f"http://127.0.0.1:{port}", spool=folder / "spool", timeout=240).close()
        yield port


def ask(port, path, body=None, token=TOKEN):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {token}"})
    with connection.getresponse() as response:
        return response.status, json.loads(response.read())


def message(*episodes):
    plain = {"obs": np.zeros((4, 2)), "action": np.zeros((3, 1)), "reward": np.ones(3), "terminated": np.array(True)}
    named = {f"{i}/{name}": x for i, more in enumerate(episodes) for name, x in (plain | more).items() if x is not None}
    return safetensors.numpy.save({name: np.array(x) for name, x in named.items()})


def test_a_repeat_is_dropped_and_a_bad_episode_ends_a_message(port):
    path = "/v1/actors/arm-1/steps?first={}".format
    assert ask(port, "/v1/run")[1]["obs"]["shape"] == [2]
    assert ask(port, path(0), message({}, {})) == (200, {"stored": 6})
    assert ask(port, path(0), message({}, {}, {})) == (200, {"stored": 6})
    assert ask(port, path(6), message({}, {"reward": np.full(3, np.inf)}, {})) == (200, {"stored": 9})
    assert ask(port, path(12), message({})) == (200, {"stored": 15})


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v0/run", None, 426, "Upgrade distreplay for the client"),
        ("/v2/run", None, 426, "Upgrade distreplay for the run"),
        ("/v1/else", None, 404, "not in the protocol"),
        ("/v1/actors/a%20b/steps?first=0", message({}), 400, "An actor's name"),
        ("/v1/actors/a/steps?first=-1", message({}), 400, "first is a count"),
        (None, message({})[:-5], 400, "cut short"),
        (None, b"\x80\x04K\x01.", 400, "no safetensors"),
        (None, message(), 400, "1 to 256 episodes"),
        (None, bytes(20_001), 413, "ingest.max_message_bytes is 20,000"),
        (None, message({"obs": np.zeros((4, 3))}), 422, "obs must have shape (4, 2), not (4, 3)"),
        (None, message({"obs": None, "obs/arm": np.zeros(4)}), 422, "no obs. The run's observation is box (2,)"),
        (None, message({"action": [[0], [np.nan], [0]]}), 422, "action is nan at step 1"),
        (None, message({"return": np.nan}), 422, "return is nan"),
        (None, message({"before": -1}), 422, "before is -1"),
        (None, message({"before": 2, "after": 1}), 422, "leave none of 3 steps"),
        (None, message({"intervened": [True]}), 422, "intervened must have shape (3,)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(port, path, body, status, words):
    found, answer = ask(port, path or "/v1/actors/a/steps?first=0", body)
    assert found == status and words in answer["error"], answer


def test_the_run_outlasts_strangers_and_a_message_that_is_cut_off(port):
    assert ask(port, "/v1/policy", token="another") == (401, {"error": "The token is wrong or missing."})
    head = f"POST /v1/actors/cut/steps?first=0 HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\n"
    for data in (b"\x16\x03 no HTTP\r\n\r\n", f"{head}Content-Length: 999\r\n\r\n".encode() + message({})):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(data)
    assert ask(port, "/v1/actors/cut/steps?first=0", message({}, {})) == (200, {"stored": 6})


def replay(port, name, change=(b"", b"")):
    """Send a request that the client of release 0.3 was recorded to make."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall((Path(__file__).parent / f"old_requests/{name}.bin").read_bytes().replace(*change))
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            return response.status, response.headers, response.read()


def test_the_client_of_the_last_release_is_served(port):
    old_description = json.loads((OLD_SPOOL / "run.json").read_text())
    described = json.loads(replay(port, "run")[2])
    assert old_description.keys() <= described.keys() and described["obs"] == old_description["obs"]
    status, headers, model = replay(port, "policy")
    assert status == 200 and int(headers["ETag"].strip('"')) >= 0 and float(headers["Distreplay-Epsilon"]) == 0
    assert open_session(model).run(None, {"obs": np.zeros((1, 2), np.float32)})[0].shape == (1, 1)
    status, headers, _ = replay(port, "policy_again", (b'"0"', b'"2900"'))
    assert status == 304 and float(headers["Distreplay-Epsilon"]) == 0
    assert [json.loads(replay(port, "steps")[2]) for _ in range(2)] == [{"stored": 70}] * 2


def test_the_client_of_the_last_release_is_told_how_to_reach_a_run_with_tls(tmp_path, caplog):
    _warn_of_distrust.cache_clear()
    with station(tmp_path / "run", "ingest.tls=true") as run:
        status, _, body = replay(run.port, "run")
        with pytest.raises(ssl.SSLCertVerificationError):
            http.client.HTTPSConnection("127.0.0.1", run.port).connect()
        wait_for(lambda: "If it has distreplay 0.3, upgrade" in caplog.text, 20)
    assert status == 426 and "Write https://, and upgrade distreplay" in json.loads(body)["error"]


def test_a_message_in_parts_is_joined_and_its_episode_can_be_taken_back(port):
    body = message({})
    path = f"/v1/actors/parts/steps?first=0&message=m&size={len(body)}&offset={{}}".format
    assert ask(port, path(0), body[:100]) == (200, {"received": 100})
    assert ask(port, path(0), body[:100]) == ask(port, path(200), body[200:]) == (200, {"received": 100})
    assert ask(port, path(100), body[100:]) == (200, {"stored": 3})
    assert ask(port, "/v1/actors/parts/take-back?first=0", b"") == (200, {"set_aside": 3})


def test_a_client_needs_neither_ray_nor_torch(port, tmp_path):
    subprocess.run([sys.executable, "-c", LEAN, f"http://127.0.0.1:{port}"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"token": "another"}, "token is wrong"),
        ({"observation_space": spaces.Box(-1, 1, (3,))}, "The observation is box .3,.* but the run's is box .2,"),
        ({"action_space": spaces.Box(-1, 1, (1,))}, r"The action is .*\[-1, 1\], but the run's is .*\[-2, 2\]"),
    ],
)
def test_connect_refuses_a_wrong_token_and_other_spaces(port, options, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        distreplay.connect(f"http://127.0.0.1:{port}", spool=tmp_path, **options)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (([0], [np.nan, 0], 0), "obs is nan"),
        (([0], [0, 3.4e38], 0), r"obs\[1\] is 3.4e\+38"),
        (([1e9], [0, 0], 0), r"action is 1e\+09"),
        (([0], [0, 0], 1e30), r"reward is 1e\+30"),
    ],
)
def test_a_bad_step_is_refused_by_name_and_ends_its_episode(port, step, words, tmp_path):
    with distreplay.connect(f"http://127.0.0.1:{port}", spool=tmp_path) as client:
        walk(client, 0, 3)
        with pytest.raises(ValueError, match=words):
            client.step(*step, False, False)
        with pytest.raises(ValueError, match="No episode is open"):
            client.step([0], [0, 0], 0, False, False)
        with pytest.raises(ValueError, match="absurd"):
            client.act([3.4e38, 0])
        assert client.flush(60) and client.waiting == 0


def test_each_policy_explores_with_new_noise(port, tmp_path):
    with distreplay.connect(f"http://127.0.0.1:{port}", spool=tmp_path, refresh_seconds=1000) as client:
        actions = set()
        for _ in range(3):
            client._policy.load(client._policy.stamped)
            actions |= {float(client.act([0, 0])[0]) for _ in range(4)}
    assert len(actions) == 12


def test_requests_past_the_rate_are_put_off_and_another_clients_are_not(tmp_path):
    with station(tmp_path / "run", "ingest.max_requests_per_second=10") as run:
        wait_for(lambda: any(ask(run.port, "/v1/run")[0] == 429 for _ in range(1000)))
        assert ask(run.port, "/v1/actors/other/steps?first=0", message({})) == (200, {"stored": 3})
        wait_for(lambda: ask(run.port, "/v1/run")[0] == 200)


def test_a_client_connects_at_one_request_a_second(tmp_path):
    with (
        station(tmp_path / "run", "ingest.max_requests_per_second=1", updates=3) as run,
        run.connect(tmp_path / "spool") as client,
    ):
        assert client.policy_updates == 3


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("ingest.port=70000", "ingest.port must be at most 65,535"),
        ("ingest.port=1 replay.journal=false", "replay.journal is false"),
        ("ingest.port=1 ingest.tls=false ingest.certificate=a.pem", "ingest.tls is false"),
        ("ingest.port=1 ingest.key=a.pem", "ingest.certificate is not"),
        ("env.id='' env.spaces={obs:{n:2},action:{n:2}}", "Set workers.count to 0"),
        ("ingest.port=1 workers.count=0 env.spaces={obs:{n:2},action:{n:2}}", "env.id needs an env"),
        ("ingest.port=1 workers.count=0 env.id='' env.spaces={obs:{size:2},action:{n:2}}", "env.spaces.obs has size"),
        ("ingest.port=1 workers.count=0 env.id='' env.spaces={obs:{shape:[1e12]},action:{n:2}}", "obs is not a space"),
    ],
)
def test_a_config_that_cannot_work_is_refused(overrides, words):
    result = run_cli("check", "pendulum_sac", *(word.replace(":", ": ") for word in overrides.split()))
    assert result.returncode == 2 and words in result.stderr, result.stderr


def test_an_upload_may_outlast_the_timeout_while_it_moves(monkeypatch):
    monkeypatch.setattr("distreplay.client.http.SILENT_SECONDS", 2.0)

    class SlowLink(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            got = 0
            while got < int(self.headers["Content-Length"]):
                got += len(self.rfile.read(1_000_000))
                time.sleep(0.05)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(got).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), SlowLink) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        endpoint = Endpoint(f"http://127.0.0.1:{server.server_port}", TOKEN, None)
        assert endpoint.request("steps", bytes(80_000_000)).body == b"80000000"
