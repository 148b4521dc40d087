"""The run's socket, and a bounded set of connections from it."""

import asyncio
import contextlib
import errno
import functools
import ipaddress
import logging
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from distreplay.checks.ingest_limits import MAX_CONNECTIONS
from distreplay.client.trust import is_loopback
from distreplay.core.errors import InputError

SILENT_SECONDS = 30.0  # after which a connection counts as cut
CREDIT_BYTES = 2**16  # with which a connection starts, so that a new one is not the slowest
_TLS_HANDSHAKE = b"\x16"

log = logging.getLogger(__name__)


@dataclass
class _Connection:
    socket: socket.socket
    opened: float = field(default_factory=time.monotonic)
    moved: int = CREDIT_BYTES

    def speed(self, now: float) -> float:
        return self.moved / (now - self.opened + 1e-6)


class Listener:
    """It takes its port when it is made. A new connection is never turned away: the slowest one makes room."""

    def __init__(self, host: str, port: int, patience: float = 0) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = _bind(host, port, family, patience)
        self._socket.setblocking(False)
        address, port = self._socket.getsockname()[:2]
        self.is_loopback = is_loopback(address)
        if ipaddress.ip_address(address).is_unspecified:
            host = _own_address(family)
        self.authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"  # at which others reach it
        self._connections: dict[Any, _Connection] = {}  # by their peers' addresses and ports

    def close(self) -> None:
        self._socket.close()

    def count(self, peer: Any, size: int) -> None:
        """Note that a peer with the token has moved so many bytes."""
        if connection := self._connections.get(peer):
            connection.moved += size

    async def accept(self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None) -> None:
        """Hand each connection to a new `protocol`, until this is cancelled."""
        loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as starting:
            while True:
                try:
                    accepted, peer = await loop.sock_accept(self._socket)
                except OSError:  # the peer has given up, or the process has too many files open
                    await asyncio.sleep(0.05)
                    continue
                self._make_room()
                self._connections[peer] = _Connection(accepted)
                starting.create_task(_start(accepted, protocol, tls))
                await asyncio.sleep(0)  # in a flood, accepting never has to wait

    def _make_room(self) -> None:
        """At the limit, close the slowest connection of the address that has the most."""
        self._connections = {peer: one for peer, one in self._connections.items() if one.socket.fileno() >= 0}
        if len(self._connections) < MAX_CONNECTIONS:
            return
        now = time.monotonic()
        counts = Counter(peer[0] for peer in self._connections)
        peer = min(self._connections, key=lambda peer: (-counts[peer[0]], self._connections[peer].speed(now)))
        with contextlib.suppress(OSError):
            self._connections.pop(peer).socket.shutdown(socket.SHUT_RDWR)  # its reader sees the end, and closes it


def _bind(host: str, port: int, family: socket.AddressFamily, patience: float) -> socket.socket:
    """Wait up to `patience` seconds for a port that is in use."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return socket.create_server((host, port), family=family, backlog=2 * MAX_CONNECTIONS)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE or time.monotonic() >= deadline:
                raise InputError(
                    f"Cannot listen on ingest.host {host} and ingest.port {port}: {error}. Choose others."
                ) from None
        time.sleep(0.1)


async def _start(accepted: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None) -> None:
    """A peer that speaks plain HTTP to a run with TLS is let in without it, so that it can be told."""
    try:
        if tls and await asyncio.wait_for(_first_byte(accepted), SILENT_SECONDS) != _TLS_HANDSHAKE:
            tls = None
        await asyncio.get_running_loop().connect_accepted_socket(protocol, accepted, ssl=tls)
    except OSError as error:
        accepted.close()
        if getattr(error, "reason", None) == "TLSV1_ALERT_UNKNOWN_CA":
            _warn_of_distrust()
    except asyncio.CancelledError:
        accepted.close()
        raise


@functools.cache  # so that it is said once
def _warn_of_distrust() -> None:
    log.warning(
        "An actor did not accept the run's certificate. If it has distreplay 0.3, upgrade that: later ones verify the "
        "run by its token. If the run has an ingest.certificate, give the actor that file."
    )


async def _first_byte(accepted: socket.socket) -> bytes:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(accepted, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(accepted)
    return accepted.recv(1, socket.MSG_PEEK)


def _own_address(family: socket.AddressFamily) -> str:
    """The address of this machine's first interface that is up and leads beyond it, or else that of loopback."""
    states = psutil.net_if_stats()
    for interface, addresses in psutil.net_if_addrs().items():
        for entry in addresses:
            if entry.family == family and interface in states and states[interface].isup:
                address = ipaddress.ip_address(entry.address)
                if not address.is_loopback and not address.is_link_local:
                    return str(address)
    return "127.0.0.1" if family == socket.AF_INET else "::1"
