"""An interrupt at any moment stops a watched loop as it stops a plain one, leaves nothing behind, and is no fault."""

import contextlib
import gc
import random
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from support.programs import recorded
from support.shell import fresh_shell

import workbench
from workbench.capture import compat
from workbench.capture.recorder import Recorder

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no interval timer")


def train(steps):
    layers = [torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU(inplace=True), torch.nn.Linear(4, 1)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.from_numpy(np.random.rand(8, 4).astype("f"))).square().mean().backward()
        optimizer.step()


def state_of_the_process():
    patched = (torch.autograd._engine_run_backward, vars(torch.Tensor)["backward"], threading.Thread.start)
    hooks = (sys.gettrace(), sys.unraisablehook, signal.getsignal(signal.SIGINT), list(sys.meta_path))
    switches = (torch._C._is_torch_function_enabled(), torch._C._dispatch_tls_local_exclude_set().raw_repr())
    torch.ones(1)  # a mode that was left behind takes itself off at its next call
    return patched, hooks, switches, compat.modes(), Recorder.running, threading.active_count()


@pytest.fixture
def interrupt_in():
    """Sends this process a real SIGINT after some seconds of its own running time."""
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.SIGPROF: signal.signal(signal.SIGPROF, lambda *arguments: signal.raise_signal(signal.SIGINT)),
    }
    yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_PROF, 0)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    torch.set_grad_enabled(True)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_a_random_moment_stops_the_loop_and_is_no_finding(interrupt_in):
    with workbench.record():
        train(2)
    before = state_of_the_process()
    moments = random.Random(0)
    for _ in range(100):
        with pytest.raises(KeyboardInterrupt), workbench.record() as recording:
            interrupt_in(moments.uniform(0.0005, 0.03))
            train(2_000)
        torch.set_grad_enabled(True)  # an interrupt can leave a plain optimizer's step without this too
        assert (recording.report.findings, recording.report._answer.errors) == ((), [])
        assert state_of_the_process() == before


def test_freeing_what_was_recorded_runs_no_python_function():
    """Python drops an interrupt that lands in a finalizer, and acts on one whenever a function begins."""
    with workbench.record() as recording:
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).exp().sum().backward(retain_graph=True)
        deep = model(torch.ones(2))
        for _ in range(3_000):
            deep = deep.tanh()
    gc.collect()
    begun = set()

    def note(frame, event, argument):
        if "_dynamo" not in frame.f_code.co_filename:  # once it has compiled, it has a callback on every module
            begun.add((event, frame.f_code.co_name))

    callbacks, gc.callbacks[:] = gc.callbacks[:], []  # Hypothesis has one
    sys.setprofile(note)
    try:
        del model, deep, recording
        gc.collect()
    finally:
        sys.setprofile(None)
        gc.callbacks[:] = callbacks
    assert {name for _, name in begun} - {sys._getframe().f_code.co_name} == {"_holding"}  # which is only resumed
    assert ("c_call", "_holding") not in begun


def test_an_interrupt_that_is_dropped_in_a_finalizer_comes_again(interrupt_in):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), workbench.record():
        Interrupted()
        train(2_000)


class InterruptAtCall:
    """Interrupts as the nth function of the workbench begins, counting those of the notebook's glue and of the patches."""

    FILES = ("notebook", "outputs.py", "watcher.py", "recorder.py", "patches.py")

    def __init__(self, number):
        self.left = number

    def __call__(self, frame, event, argument):
        code = frame.f_code
        is_ours = "workbench" in frame.f_globals.get("__name__", "") and any(
            name in code.co_filename for name in self.FILES
        )
        is_entry = code.co_name in (
            "_before_cell",
            "_after_cell",
            "with_magic_as_call",
        )  # nothing can guard their start
        if event == "call" and is_ours and not is_entry:
            self.left -= 1
            if self.left == 0:
                self.cell_had_ended = "ended" in self.namespace
                signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("magic", ["%%gradcheck\n", ""], ids=["one cell", "every cell"])
def test_an_interrupt_as_a_check_starts_or_ends_stops_the_cell_and_leaves_nothing(interrupt_in, magic):
    with fresh_shell() as shell:
        shell.run_cell("%%gradcheck\nimport torch")
        before = state_of_the_process(), vars(shell).get("showtraceback")
        shell.run_cell("pass" if magic else "%gradcheck on")
        for number in range(1, 1_000):
            shell.user_ns.pop("ended", None)
            interrupter = InterruptAtCall(number)
            interrupter.namespace = shell.user_ns
            sys.setprofile(interrupter)
            try:
                with contextlib.suppress(KeyboardInterrupt):  # IPython lets it out while it reads the cell
                    shell.run_cell(f"{magic}ended = True")
            finally:
                sys.setprofile(None)
            if interrupter.left > 0:
                break
            assert ("ended" in shell.user_ns) == interrupter.cell_had_ended, number
            assert (state_of_the_process(), vars(shell).get("showtraceback")) == before, number
        assert number > 30
        assert "ended" in shell.user_ns


@pytest.mark.parametrize("handling", ["pass", "raise"])
def test_a_first_episode_that_is_cut_short_is_no_leak(handling):
    program = f"""
        cell = nn.GRUCell(4, 4)
        try:
            for episode in range(5):
                h, losses = torch.zeros(4), []
                for t in range(30):
                    if t == 20:
                        raise KeyboardInterrupt
                    h = cell(torch.ones(4), h)
                    losses.append(h.sum())
                {"torch.stack(losses).sum().backward()" if handling == "pass" else "learn_from(losses)"}
        except KeyboardInterrupt:
            {handling}
    """
    assert recorded(program, raising=KeyboardInterrupt).findings == ()


def test_watching_a_parameter_that_is_no_longer_a_leaf_adds_no_warning():
    program = """
        table = nn.Parameter(torch.zeros(4, 3), requires_grad=False)
        cell = nn.GRUCell(3, 3)
        optimizer = torch.optim.SGD(cell.parameters(), 0.1)
        for step in range(3):
            table.detach_()
            optimizer.zero_grad()
            table[:2] = new = cell(torch.ones(2, 3), table[[0, 1]])
            new.sum().backward()
            optimizer.step()
    """
    with warnings.catch_warnings(action="error"):
        assert recorded(program, values=True).findings == ()
