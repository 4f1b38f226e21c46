"""A Python that has imported torch already, for tests that start a script, the command or a kernel.

Importing torch takes longer than most of these tests. So one `server` imports it, and forks for each request. `client` stands in
for `python`: it hands the server its arguments, folder, environment and streams, passes signals on, and ends as the fork did.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
ADDRESS = "WARM_PYTHON"
PYTHON = [sys.executable, "-S", str(_HERE / "client.py")]
"""In place of `[sys.executable]`. With no server, or other settings for Python than the server's, it starts a new Python."""


@contextlib.contextmanager
def serving(patch):
    """Run a server, and have every kernel that Jupyter starts come from it."""
    if sys.platform != "linux":
        yield
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.fspath(Path(folder, "socket")))
        listener.listen()
        kernel = Path(folder, "kernels", "python3", "kernel.json")
        kernel.parent.mkdir(parents=True)
        argv = [*PYTHON, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel.write_text(json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"}))
        patch.setenv(ADDRESS, listener.getsockname())
        patch.setenv("JUPYTER_PATH", folder)
        with subprocess.Popen([sys.executable, "-P", _HERE / "server.py"], stdin=listener) as server:
            try:
                yield
            finally:
                server.kill()
