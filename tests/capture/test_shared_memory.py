"""Once the line tracer has had its time, NumPy's memory is watched more cheaply, and a later fault is still found."""

import sys

import numpy as np
import pytest
from support.programs import namespace, only_finding, recorded

LOOP = """
    net, array = nn.Linear(3, 1), np.ones((2, 4), np.float32)
    for step in range(steps):
        loss = net(torch.from_numpy(array)[1, 1:]).sum()
        # the change comes after the save
        if step >= 40:
            {change}
        {between}
        loss.backward()
"""


@pytest.fixture(autouse=True)
def _little_tracing(monkeypatch):
    monkeypatch.setattr("workbench.capture.live.silent._TRACED_BYTES", 2_000_000)


def scope(steps):
    return namespace(np=np, sys=sys, steps=steps)


@pytest.mark.parametrize("between", ["pass", "torch.ones(1).numpy()", "net.bias.data.mul_(1)"])
def test_a_change_after_many_sound_iterations_is_found(between):
    source = LOOP.format(change="array[1, 2] += 1", between=between)
    finding = only_finding(source, scope(steps=41))
    assert (finding.kind, finding.saved.line, finding.saved.iteration) == ("silent", 3, 40)


def test_the_line_is_found_when_the_change_comes_again():
    report = recorded(LOOP.format(change="array[1, 2] += 1", between="pass"), scope(steps=42))
    assert [write.line for finding in report.findings for write in finding.writes] == [6]


@pytest.mark.parametrize("change", ["array[0] += 1", "array[1, 0] += 1", "array += 1; array -= 1"])
def test_a_change_that_backward_does_not_read_is_no_finding(change):
    assert not recorded(LOOP.format(change=change, between="pass"), scope(steps=45)).findings


@pytest.mark.skipif(sys.gettrace() is not None, reason="somebody else is tracing")
def test_lines_are_no_longer_traced_at_a_sound_site_whose_graphs_die():
    source = """
        net, traced = nn.Linear(3, 1), []
        for step in range(40):
            out = net(torch.from_numpy(np.ones(3, np.float32)))
            traced.append(sys.gettrace() is not None)
    """
    values = scope(steps=40)
    recorded(source, values)
    assert values["traced"][0]
    assert not any(values["traced"][-10:])
