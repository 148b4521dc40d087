"""Hosts in network namespaces of their own, joined only through a router in this process. Needs root on Linux.

Each host has a private /mnt and home, and nothing outside can be reached from it. The router can delay packets and
cut a host off. It is in user space because many kernels lack netem.
"""

import contextlib
import os
import queue
import select
import socket
import subprocess
import sys
import threading
import time

TUNSETIFF, IFF_TUN_NO_PI, MTU = 0x400454CA, 0x1001, 60_000
# The first process of a host. It makes the device, and hands it over; when it ends, so does all else on the host.
_INIT = f"""
import fcntl, os, signal, socket, struct, subprocess, sys
channel = socket.socket(fileno=int(sys.argv[1]))
device = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(device, {TUNSETIFF}, struct.pack("16sH", b"tun0", {IFF_TUN_NO_PI}))
subprocess.run(["sh", "-ec", sys.argv[2]], check=True)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
socket.send_fds(channel, [b"up"], [device])
channel.recv(1)
"""


def why_unavailable():
    if sys.platform != "linux" or os.geteuid() or not os.path.exists("/dev/net/tun"):
        return "network namespaces need root on Linux, and /dev/net/tun"
    tried = subprocess.run(["sh", "-c", "unshare -nmpf ip link set lo up"], capture_output=True, text=True)
    return tried.stderr.strip() if tried.returncode else None


class Host:
    """A machine with its own network, processes and files. Its home and working folder, /mnt, is `folder` outside."""

    def __init__(self, ip, folder, variables):
        self.ip, self.folder = ip, folder
        folder.mkdir(parents=True)
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray's head asks the cloud metadata addresses
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ip} {socket.gethostname()}\n")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_", "XDG_"))}
        kept = {name: value for name, value in kept.items() if not name.lower().endswith("_proxy")}
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self.variables = {**kept, "PATH": path, "HOME": "/mnt", "TMPDIR": "/mnt", **variables}
        script = (
            f"ip link set lo up; ip address add {ip}/24 dev tun0; ip link set tun0 mtu {MTU} up; "
            "mount --bind hosts /etc/hosts; mount --bind . /mnt"
        )
        self._channel, theirs = socket.socketpair()
        line = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child", sys.executable]
        line += ["-S", "-c", _INIT, str(theirs.fileno()), script]
        self._outer = subprocess.Popen(line, cwd=folder, pass_fds=[theirs.fileno()])
        theirs.close()
        self.device = socket.recv_fds(self._channel, 2, 1)[1][0]
        with open(f"/proc/{self._outer.pid}/task/{self._outer.pid}/children") as file:
            self._init = file.read().split()[0]

    def start(self, *words, log=None, **variables):
        line = ["nsenter", "--target", self._init, "--net", "--mount", "--pid", "env", "--chdir=/mnt", *map(str, words)]
        with open(self.folder / log, "a") if log else contextlib.nullcontext(subprocess.PIPE) as out:
            return subprocess.Popen(
                line, env=self.variables | variables, stdout=out, stderr=subprocess.STDOUT, text=True
            )

    def run(self, *words, timeout=600, **variables):
        """Run a command on this host, and return its exit status and output."""
        process = self.start(*words, **variables)
        output = process.communicate(timeout=timeout)[0]
        return process.returncode, output

    def limit_rate(self, rate):
        """Shape what this host sends to a rate such as `1gbit`."""
        status, output = self.run(*f"tc qdisc add dev tun0 root tbf rate {rate} burst 256kb latency 20ms".split())
        assert not status, output

    def kill(self):
        self._channel.close()
        self._outer.wait()


class Network:
    def __init__(self, folder, variables):
        self._folder, self._variables = folder, variables
        self.delay, self.cut = 0.0, set()  # seconds each way, and the addresses whose packets are dropped
        self._hosts, self._delayed, self._open = {}, queue.SimpleQueue(), True
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._route, self._deliver)]
        for thread in self._threads:
            thread.start()

    def add(self, name):
        host = Host(f"10.77.0.{len(self._hosts) + 1}", self._folder / name, self._variables)
        self._hosts = {**self._hosts, host.ip: host}
        return host

    def close(self):
        self._open = False
        self._delayed.put(None)
        for thread in self._threads:
            thread.join()
        for host in self._hosts.values():
            host.kill()
            os.close(host.device)

    def _route(self):
        while self._open:
            hosts = {host.device: host for host in self._hosts.values()}
            for device in select.select(hosts, [], [], 0.1)[0]:
                with contextlib.suppress(OSError):
                    packet = os.read(device, MTU)
                    target = self._hosts.get(socket.inet_ntoa(packet[16:20]))
                    if not target or packet[0] >> 4 != 4 or self.cut & {hosts[device].ip, target.ip}:
                        continue
                    if self.delay:
                        self._delayed.put((time.monotonic() + self.delay, target.device, packet))
                    else:
                        os.write(target.device, packet)

    def _deliver(self):
        while item := self._delayed.get():
            time.sleep(max(item[0] - time.monotonic(), 0))
            with contextlib.suppress(OSError):
                os.write(*item[1:])
