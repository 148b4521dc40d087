"""`python forkserver_client.py SOCKET SCRIPT ARGUMENT...` has the nursery run the script; with no nursery, it runs it."""

import contextlib
import json
import os
import socket
import sys

if __name__ == "__main__":
    words = sys.argv[2:]
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as nursery:
        nursery.connect(sys.argv[1])
        socket.send_fds(nursery, [b"."], [0, 1, 2])
        nursery.sendall(json.dumps([os.getcwd(), dict(os.environ), words]).encode() + b"\n")
        if nursery.recv(1):
            with contextlib.suppress(OSError):
                nursery.recv(1)
            sys.exit()
    os.execv(sys.executable, [sys.executable, *words])
