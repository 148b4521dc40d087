"""The run's real server and message reader with no learner behind them, and a proxy to put in front.

A test sets the policy, whose action tells which one acted, and reads the steps from the messages that were stored.
"""

import contextlib
import functools
import http.client
import http.server
import json
import secrets
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

import distreplay
from distreplay.checkpoint.folder import RunFolder
from distreplay.checks.preflight import prepare
from distreplay.client.allowance import Allowance
from distreplay.config.schema import load_config
from distreplay.core.errors import ActorLost
from distreplay.runtime.ingest import opening
from distreplay.runtime.ingest.messages import MessageReader
from distreplay.runtime.ingest.served_policy import Offer
from distreplay.runtime.ingest.site import find_site
from tests.support.outside_runs import TOKEN
from tests.support.runs import settings

OLD_SPOOL = Path(__file__).parents[1] / "checkpoint/stored/0.3.0/robots/walk/spool"
PLAIN = "env.spaces={obs: {shape: [2]}, action: {low: [-2], high: [2]}}"


@functools.cache
def setup_of(overrides, preset="pendulum_sac"):
    env = "" if "env.id=" in overrides else f"env.id='' {PLAIN}"
    return prepare(load_config(preset, settings("unused", f"workers.count=0 runtime.mode=serial {env} {overrides}")))


def constant_model(action, updates):
    value = helper.make_tensor("value", TensorProto.FLOAT, [1, 1], [action])
    output = helper.make_tensor_value_info("action", TensorProto.FLOAT, [1, 1])
    graph = helper.make_graph([helper.make_node("Constant", [], ["action"], value=value)], "policy", [], [output])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    onnx.helper.set_model_props(model, {"distreplay": json.dumps({"updates": updates})})
    return model.SerializeToString()


class Station:
    """To the server it is the served policy, the reader and the intake."""

    memory_size = 0

    def __init__(self, updates, action):
        self.allowance = Allowance()
        self.taking = True
        self.episodes = []  # the tensors of each that was stored
        self.arrivals = []  # and what the reader made of each
        self.taken_back = []  # the actor's number of each one's first step
        self._counts = {}
        self.publish(updates, action)

    def publish(self, updates, action):
        self._policy = updates, 1000 + updates, constant_model(action, updates)

    def offer(self, actor=None, waiting=0):
        return Offer(*self._policy, self.allowance)

    def reading_for(self, plan, run, label):
        self.run = run
        self._reader = MessageReader(plan, run, label)
        return self

    def read(self, actor, first, body):
        arrivals = self._reader.read(actor, first, body)
        tensors = safetensors.numpy.load(bytes(body))
        return [
            (arrival, {name.partition("/")[2]: x for name, x in tensors.items() if name.startswith(f"{index}/")})
            for index, arrival in enumerate(arrivals)
        ]

    def counted(self, actor):
        return 0

    def submit(self, actor, arrivals):
        if not self.taking:
            raise ActorLost("The run takes no steps now.")
        if arrivals[0][0].first >= self._counts.get(actor, 0):
            self.episodes += [tensors for _, tensors in arrivals]
            self.arrivals += [arrival for arrival, _ in arrivals]
            self._counts[actor] = arrivals[-1][0].stop
        return done(self._counts[actor])

    def take_back(self, actor, first):
        self.taken_back.append(first)
        return done(0)

    @property
    def numbers(self):
        """Those of the stored steps, which `walk` gives as their rewards."""
        own = [one["reward"][one.get("before", 0) : len(one["reward"]) - one.get("after", 0)] for one in self.episodes]
        return [int(number) for rewards in own for number in rewards]

    @property
    def returns(self):
        return [float(one["return"]) for one in self.episodes if "return" in one]

    def connect(self, spool, url=None, token=TOKEN, **options):
        return distreplay.connect(url or self.url, token, spool, **{"refresh_seconds": 0.05, "timeout": 20, **options})


def done(value):
    future = Future()
    future.set_result(value)
    return future


@contextlib.contextmanager
def station(
    folder, overrides="", port=0, run_id=None, began_without_id=False, updates=0, action=0.5, preset="pendulum_sac"
):
    found = Station(updates, action)
    run_folder = RunFolder(folder)
    run_folder.id = run_id or secrets.token_hex(8)
    run_folder.began_without_id = began_without_id
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTREPLAY_TOKEN", TOKEN)
        patch.setattr(opening, "ServedPolicy", lambda plan, check: found)
        patch.setattr(opening, "MessageReader", found.reading_for)
        setup = setup_of(f"ingest.port={port} {overrides}", preset)
        server = opening.make_server(setup, find_site(setup.config.ingest, run_folder), run_folder)
    with contextlib.closing(server):
        server.serve(found)
        found.url = server.url
        found.port = int(server.url.rpartition(":")[2])
        yield found


@contextlib.contextmanager
def proxy(port, on_request=lambda body: body, on_answer=lambda body: body, tls=None, upstream=None):
    """Yield the port of a proxy, and a list of the headers of its requests.

    `on_request` returns the body to pass on, a status to answer with, or None to close the connection.
    """
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            body = on_request(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            if isinstance(body, int):
                self.send_error(body)
            elif body is not None:
                self.forward(body)

        def forward(self, body):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            if upstream:
                connection = http.client.HTTPSConnection("127.0.0.1", port, context=upstream)
            with contextlib.closing(connection):
                connection.request(self.command, self.path, body or None, dict(self.headers))
                response = connection.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(on_answer(response.read()))

        def log_message(self, *args):
            pass

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *args: None
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, seen
        finally:
            server.shutdown()


def post(port, path, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, body, {"Authorization": f"Bearer {TOKEN}"})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x20]) + data[at + 1 :]


def action_of(client):
    return float(client.act(np.zeros(2))[0])
