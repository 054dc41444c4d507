"""Hands the start of a Ray worker over to the fork server in `support.fork_server`.

Python imports this file at start-up wherever its folder is on PYTHONPATH. It leaves all other programs alone.
"""

import os
import sys


def launch(address):
    """This process lasts as long as the forked worker, so that the raylet has a child to watch and to kill."""
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        request = {"pid": os.getpid(), "argv": sys.orig_argv[1:], "path": sys.path, "cwd": os.getcwd()}
        server.sendall(json.dumps(request | {"env": dict(os.environ)}).encode() + b"\n")
        server.recv(1)
    os._exit(0)


if sys.orig_argv[1:] and sys.orig_argv[1].endswith("/ray/_private/workers/default_worker.py"):
    launch(os.environ["RAYTRAINER_TEST_FORK_SERVER"])
