"""A real kernel, timed from the client's side so that everything a cell does is counted."""

import contextlib
import platform
import time
from pathlib import Path

from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, client):
        self._client = client

    def run(self, code):
        """Seconds until the kernel is idle again."""
        began = time.perf_counter()
        reply = self._client.execute_interactive(code, output_hook=lambda message: None)["content"]
        if reply["status"] != "ok":
            raise RuntimeError(f"{reply['ename']}: {reply['evalue']}")
        return time.perf_counter() - began

    def value(self, expression):
        reply = self._client.execute_interactive("", silent=True, user_expressions={"value": expression})
        return reply["content"]["user_expressions"]["value"]["data"]["text/plain"]


@contextlib.contextmanager
def kernel(load=True):
    manager, client = start_new_kernel(cwd=Path(__file__).parent, extra_arguments=["--HistoryManager.enabled=False"])
    try:
        started = Kernel(client)
        started.run("import gc, torch, workloads\ntorch.set_num_threads(1)" + "\n%load_ext workbench" * load)
        yield started
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def machine():
    import torch

    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    processor = next(
        (line.partition(": ")[2] for line in info.splitlines() if "model name" in line), platform.processor()
    )
    return f"{processor}, Python {platform.python_version()}, torch {torch.__version__}"
