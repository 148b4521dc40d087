"""How long a step waits for a bucket that is 25 ms away: python -m benchmarks.speed.bucket

It needs SeaweedFS's `weed` on the PATH, and reaches it through a proxy on loopback that delays both directions.
"""

import asyncio
import contextlib
import os
import re
import socket
import statistics
import subprocess
import tempfile
import threading
import time

import numpy as np
from gymnasium import spaces
from pyarrow import fs

from benchmarks.common import machine
from distreplay import Episode, ShardedReplay
from distreplay.checkpoint.bucket import Bucket
from tests.support.cluster import S3, wait_for

ROUND_TRIP = 0.025
FLUSHES = 110  # enough for three merges
CHECKPOINT_BYTES = 300_000_000
REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /")


class Proxy:
    """Passes bytes on after half the round trip, at any rate, and counts the requests."""

    def __init__(self, port):
        self.requests = 0
        self._port = port
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=asyncio.run, args=[self._serve(listener)], daemon=True).start()

    async def _serve(self, listener):
        server = await asyncio.start_server(self._connect, sock=listener, limit=2**22)
        await server.serve_forever()

    async def _connect(self, from_client, to_client):
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._pass(from_client, to_server), self._pass(from_server, to_client))

    async def _pass(self, reader, writer):
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(2**22):
                self.requests += bool(REQUEST.match(data))
                loop.call_later(ROUND_TRIP / 2, writer.write, data)
        loop.call_later(ROUND_TRIP, writer.close)


@contextlib.contextmanager
def seaweed(folder):
    """Yield the port of an S3 server that has the bucket `runs`."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(8)]
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    line = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
    line += ["-master.telemetry=false", "-master.volumeSizeLimitMB=128", "-volume.max=50"]
    line += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    store = fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{ports[0]}", allow_bucket_creation=True)

    def answers():
        with contextlib.suppress(OSError):
            store.create_dir("runs")
            return True

    with subprocess.Popen(line, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(answers)
            yield ports[0]
        finally:
            server.kill()


def seconds_of(call):
    start = time.monotonic()
    call()
    return time.monotonic() - start


def acknowledge(replay):
    replay.add(Episode(obs=np.zeros((6, 1), "f4"), action=np.zeros(5, int), reward=np.zeros(5), terminated=True))
    return seconds_of(replay.flush)


def row(what, seconds):
    print(f"| {what} | {1000 * statistics.median(seconds):,.0f} | {1000 * max(seconds):,.0f} |", flush=True)


def measure(proxy):
    bucket = Bucket("s3://runs/plain")
    bucket.write("first", bytes(10_000))  # the server makes its first volume
    before = proxy.requests
    seconds = [seconds_of(lambda: bucket.write("small", bytes(10_000))) for _ in range(20)]
    row(f"a write of 10 kB, in {(proxy.requests - before) / 20:g} requests", seconds)

    with ShardedReplay(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), shards=1, journal="s3://runs/steps") as replay:
        acknowledge(replay)
        row(f"an acknowledgement, over {FLUSHES} flushes", [acknowledge(replay) for _ in range(FLUSHES)])
        upload = threading.Thread(target=bucket.write, args=["large", bytes(CHECKPOINT_BYTES)])
        upload.start()
        seconds = []
        while upload.is_alive():
            seconds.append(acknowledge(replay))
        row(f"the same while {CHECKPOINT_BYTES // 10**6} MB are uploaded", seconds)


if __name__ == "__main__":
    print(f"{machine()}\n\n| | median, ms | longest, ms |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(S3, XDG_CACHE_HOME=scratch)
        with seaweed(scratch) as port:
            proxy = Proxy(port)
            os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = proxy.url
            measure(proxy)
