"""Stands in for `python`. It imports next to nothing, so that it starts at once."""

import json
import os
import signal
import socket
import sys


def run_on_server(address):
    """Return the exit status, or None if the server cannot run this."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        socket.send_fds(link, [b"."], [0, 1, 2])
        request = {"arguments": sys.argv[1:], "folder": os.getcwd(), "environment": dict(os.environ)}  # noqa: PTH109
        link.sendall(json.dumps(request).encode() + b"\n")
        answers = link.makefile()
        if not (first := answers.readline()):
            return None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: os.kill(int(first), number))
        return int(answers.readline())


status = run_on_server(os.environ["WARM_PYTHON"]) if "WARM_PYTHON" in os.environ else None
if status is None:
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
if status < 0:
    signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
