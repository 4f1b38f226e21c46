"""The thresholds are lowered so that a short run is thinned many times. benchmarks/scale.py has the real sizes."""

import pytest
from support.commands import python
from support.programs import recorded
from support.scenes import at_ends

from workbench.capture import thinning
from workbench.explorer.scene import Scene

LOOP = """
    net, x, memory = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), torch.ones(2), []
    opt = torch.optim.SGD(net.parameters(), lr=1e-4)
    for step in range({steps}):
        out = net(x)
        if {keep}:
            memory.append(net(x))
        if step == {steps} - 1:
            out = out + memory[{index}]
        opt.zero_grad()
        out.backward()
        opt.step()
"""


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    monkeypatch.setattr(thinning, "THIN_AT", 200_000)


def test_a_graph_from_the_first_iteration_is_explained_at_the_last():
    report = recorded(LOOP.format(steps=6_000, keep="step == 0", index=0))
    (finding,) = report.findings
    assert (finding.names[0], finding.version - finding.saved_version) == ("net.1.weight", 5_999)
    sites = (finding.saved, finding.carried[0], finding.writes[0], finding.backward)
    assert [(site.line, site.iteration) for site in sites] == [(6, 0), (6, 0), (11, 0), (10, 5_999)]
    assert "5,999 times" in str(report)
    assert len(report._explanation.run.trace.writes) < 6_000


def test_the_timeline_of_a_thinned_run_keeps_its_shape():
    scene = Scene(recorded(LOOP.format(steps=6_000, keep="step == 0", index=0))._explanation).overview()
    known = {number: version for number, version in at_ends(scene, "version").items() if version is not None}
    assert len(known) > 100
    assert all(version == min(number + 2, 6_000) for number, version in known.items())


def test_past_the_limit_the_report_says_what_was_dropped(monkeypatch):
    monkeypatch.setattr(thinning, "LIMIT", 1 << 19)
    report = recorded(LOOP.format(steps=3_000, keep="True", index=-2))
    assert report.findings[0].saved.iteration == 2_998
    assert "reached its limit of 0.5 MiB" in str(report)


def test_a_long_chain_needs_no_recursion():
    report = recorded("""
        y = first = torch.ones((), requires_grad=True).exp()
        for _ in range(30_000):
            y = y + 1
        first += 1
        y.backward()
    """)
    assert report.findings[0].saved.line == 1
    assert Scene(report._explanation).with_levels()["findings"][0]["path"]


@pytest.mark.parametrize("ending", ["y.backward()", "pass"])
def test_a_deep_graph_is_freed_without_overflowing_the_stack(tmp_path, ending):
    program = f"""import torch, workbench
with workbench.record():
    y = torch.ones((), requires_grad=True)
    for _ in range(150_000):
        y = y + 1
    {ending}
    del y
"""
    (tmp_path / "deep.py").write_text(program)
    assert python(tmp_path, "deep.py", is_warm=True).returncode == 0


ON_A_SMALL_STACK = """
import math, threading, torch, workbench
from workbench.capture import schedule
from workbench.capture.hooks import mode
from workbench.capture.live import deep_graphs
from workbench.capture.sentinel import rounds

deep_graphs.SAFE_DEPTH, mode._CALLS_BETWEEN_TASKS = 500, 256
schedule._SECONDS_PER_CALL, schedule.SHARE, rounds._SECONDS_OF_A_DEAR_SEARCH = 1, 0, math.inf
w = torch.nn.Parameter(torch.ones(()))
opt = torch.optim.SGD([w], lr=0)

def chain(y, length, in_place=False):
    for _ in range(length):
        y = y.add_(w) if in_place else y * w
    return y

def train():
    total = w * 0
    for step in range({steps}):
        opt.zero_grad()
        {body}
        opt.step()

def check():
    with workbench.record() as recording:
        train()
    print(bool(recording.report._explanation.run.notes.rests))

threading.stack_size(832 << 10)
threading.Thread(target=check).start()
"""


@pytest.mark.parametrize(
    ("steps", "body"),
    [
        (16, "chain(w, 5_000).backward()"),
        (16, "unused = chain(w, 5_000); w.exp().backward(inputs=[w])"),
        (16, "chain(w * 1, 5_000, in_place=True); w.exp().backward()"),
        (9_500, "loss = w.exp(); total += loss; loss.backward()"),
    ],
    ids=["the loss's", "an unused one", "one of writes", "one that grows slowly"],
)
def test_a_deep_graph_is_safe_to_free_at_rest_too(tmp_path, steps, body):
    (tmp_path / "deep.py").write_text(ON_A_SMALL_STACK.format(steps=steps, body=body))
    ended = python(tmp_path, "deep.py", is_warm=True)
    assert (ended.returncode, ended.stdout) == (0, "True\n")


@pytest.mark.parametrize(("line", "thinned"), [("y = y + 1", False), ("y = w + 1", True)])
def test_graphs_without_a_backward_are_thinned_unless_they_are_one_that_still_grows(monkeypatch, line, thinned):
    monkeypatch.setattr(thinning, "THIN_AT", 1 << 20)
    report = recorded(f"y = w = torch.ones((), requires_grad=True)\nfor _ in range(20_000):\n    {line}")
    assert report._explanation.run.notes.thinned == thinned


def test_a_fault_that_repeats_is_recorded_three_times_and_then_counted():
    report = recorded("""
        for step in range(10):
            y = torch.ones(2, requires_grad=True).exp()
            y.data += 1
            y.sum().backward()
    """)
    assert "The same fault came up in 7 further backwards." in str(report)
