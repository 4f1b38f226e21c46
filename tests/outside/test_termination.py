"""SIGTERM and SIGHUP end a program as they would have, once its report is out."""

import contextlib
import signal
import subprocess
import sys

import pytest

import workbench

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")

SILENT_FAULT = """import ctypes, os, signal, sys, time, torch
w = torch.ones(3, requires_grad=True)
h = w.exp()
h.data += 1
h.sum().backward()
"""


@pytest.fixture(autouse=True)
def hangups_are_not_ignored():
    """Under `nohup` the tests ignore SIGHUP, and the programs that they start would inherit that."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


@contextlib.contextmanager
def ready_job(folder, rest):
    (folder / "train.py").write_text(SILENT_FAULT + rest)
    command = [sys.executable, "-m", "workbench", "run", "--save", "run.trace", "train.py"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            yield job
        finally:
            job.kill()


def kinds_in_trace(folder):
    return [finding.kind for finding in workbench.load(folder / "run.trace").findings]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_the_report_and_runs_no_more_of_the_program(tmp_path, name):
    loop = """try:
    print("ready", flush=True)
    while True:
        w.exp().sum().backward()
finally:
    print("unwound", flush=True)
"""
    with ready_job(tmp_path, loop) as job:
        job.send_signal(signal.Signals[name])
        printed, told = job.communicate(timeout=60)
    assert (job.returncode, printed) == (-signal.Signals[name], "")
    assert "train.py:4  h.data += 1" in told
    assert "error of its own" not in told
    assert kinds_in_trace(tmp_path) == ["silent"]


def test_a_hangup_that_takes_the_terminal_away_still_leaves_the_trace(tmp_path):
    with ready_job(tmp_path, "print('ready', flush=True)\nwhile True: time.sleep(0.1)") as job:
        job.stdout.close()
        job.stderr.close()
        job.send_signal(signal.SIGHUP)
        assert job.wait(timeout=60) == -signal.SIGHUP
    assert kinds_in_trace(tmp_path) == ["silent"]


def test_a_program_with_its_own_handler_keeps_it_and_sees_none_of_ours(tmp_path):
    handling = """previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
assert previous == signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
print("ready", flush=True)
while True: time.sleep(0.1)
"""
    with ready_job(tmp_path, handling) as job:
        job.terminate()
        assert job.wait(timeout=60) == 5
    assert kinds_in_trace(tmp_path) == ["silent"]


@pytest.mark.exhaustive
def test_a_program_that_is_stuck_in_native_code_still_ends(tmp_path):
    stuck = "ctypes.CDLL(None).system(b'echo ready; read line < pipe')"
    with ready_job(tmp_path, f"os.mkfifo('pipe')\n{stuck}") as job, (tmp_path / "pipe").open("w"):
        job.terminate()
        assert job.wait(timeout=60) == -signal.SIGTERM
