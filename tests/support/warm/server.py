"""Imports what is slow to import, and then forks for each client. Its standard input is the listening socket."""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
from pathlib import Path

# No widget library: those look for the kernel as they are imported.
SLOW_TO_IMPORT = [
    "workbench.capture.recorder",
    "workbench.api.report",
    "workbench.explorer.page",
    "ipykernel.kernelapp",
    "IPython.core.completer",
]


def settings_of_python(environment):
    return {name: value for name, value in environment.items() if name.startswith(("PYTHON", "OMP_", "LC_", "LANG"))}


def serve():
    """Return a request, in the process that is to run it."""
    listener = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        link, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return attend(link)
        link.close()


def attend(link):
    """Fork again, so that this process can tell the client how the other has ended."""
    _, streams, _, _ = socket.recv_fds(link, 1, 3)
    with link.makefile() as lines:
        request = json.loads(lines.readline())
    if settings_of_python(request["environment"]) != settings_of_python(os.environ):
        os._exit(0)
    child = os.fork()
    if child == 0:
        link.close()
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        return request

    def end_with_the_client():
        link.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)

    threading.Thread(target=end_with_the_client).start()
    with contextlib.suppress(OSError):
        link.sendall(b"%d\n" % child)
        link.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def run(arguments, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, folder)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(str(Path(arguments[0]).absolute()), run_name="__main__")


for name in SLOW_TO_IMPORT:
    importlib.import_module(name)
gc.freeze()  # or each fork would go through all of this, in every collection and again as it ends
run(**serve())
