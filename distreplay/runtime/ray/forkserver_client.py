"""`python forkserver_client.py SOCKET SCRIPT ARGUMENT...` runs the script in the fork server, or else here."""

import contextlib
import json
import os
import socket
import sys

if __name__ == "__main__":
    words = sys.argv[2:]
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(sys.argv[1])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([os.getcwd(), dict(os.environ), words]).encode() + b"\n")
        if server.recv(1):
            with contextlib.suppress(OSError):
                server.recv(1)
            sys.exit()
    os.execv(sys.executable, [sys.executable, *words])
