"""Real Ray nodes, each in a network namespace with its own files. Needs root."""

import contextlib
import json
import secrets
import time

from tests.support.network import Network

S3 = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return found


class Cluster:
    def __init__(self, network, name="a"):
        self._network, self._name = network, name
        self.head = self._start("head", "--head", "--num-cpus=0", "--memory=0", "--dashboard-host=0.0.0.0")
        self.address = f"http://{self.head.ip}:8265"
        self._ready(self.head)

    def add(self, *nodes):
        """Start nodes and wait for them. Each is a tuple of a name and arguments of `ray start`."""
        hosts = [
            self._start(name, f"--address={self.head.ip}:6379", "--memory=4000000000", *more) for name, *more in nodes
        ]
        for host in hosts:
            self._ready(host)
        return hosts

    def roster(self, run):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.head.folder / "distreplay-runs" / run / "actors.json").read_text())
        return {}

    def _start(self, name, *arguments):
        host = self._network.add(f"{self._name}-{name}")
        common = f"--node-ip-address={host.ip}", "--object-store-memory=200000000", "--disable-usage-stats"
        host.start("sh", "-c", '"$@" && touch ready', "sh", "ray", "start", *common, *arguments, log="ray.log")
        return host

    def _ready(self, host):
        wait_for((host.folder / "ready").exists, 180)


@contextlib.contextmanager
def laptop_and_network(folder):
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    variables |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    with contextlib.closing(Network(folder, variables | S3 | {"AWS_ENDPOINT_URL": "http://10.77.0.1:8333"})) as network:
        yield network.add("laptop"), network
