"""A real kernel, timed from the client's side so that everything a cell does is counted."""

import contextlib
import os
import platform
import queue
import signal
import time
from pathlib import Path

from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, client, process_id):
        self._client = client
        self._process_id = process_id

    def run(self, code):
        """Seconds until the kernel is idle again."""
        began = time.perf_counter()
        _check(self._client.execute_interactive(code, output_hook=lambda message: None)["content"])
        return time.perf_counter() - began

    def run_in_turns(self, code, seconds_of_a_turn):
        """Run a cell for a moment at each `next`, and yield the seconds so far. Between those the kernel is stopped."""
        request = self._client.execute(code, reply=False)
        seconds = 0
        has_ended = False
        while not has_ended:
            began = time.perf_counter()
            os.kill(self._process_id, signal.SIGCONT)
            has_ended = self._is_idle_within(seconds_of_a_turn, request)
            if not has_ended:
                os.kill(self._process_id, signal.SIGSTOP)
            seconds += time.perf_counter() - began
            yield seconds
        _check(self._client.get_shell_msg()["content"])

    def _is_idle_within(self, seconds, request):
        deadline = time.perf_counter() + seconds
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.perf_counter()) > 0:
                message = self._client.get_iopub_msg(timeout=left)
                is_idle = message["content"].get("execution_state") == "idle"
                if is_idle and message["parent_header"].get("msg_id") == request:
                    return True
        return False

    def value(self, expression):
        reply = self._client.execute_interactive("", silent=True, user_expressions={"value": expression})
        return reply["content"]["user_expressions"]["value"]["data"]["text/plain"]


def _check(reply):
    if reply["status"] != "ok":
        raise RuntimeError(f"{reply['ename']}: {reply['evalue']}")


@contextlib.contextmanager
def kernel(load=True):
    manager, client = start_new_kernel(cwd=Path(__file__).parent, extra_arguments=["--HistoryManager.enabled=False"])
    try:
        started = Kernel(client, manager.provisioner.pid)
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
