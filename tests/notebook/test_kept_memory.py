"""What a report keeps alive does not grow with the cells that ran before it."""

import gc
import weakref

import pytest
from support.shell import run_cells

from workbench.explanation import Explanation
from workbench.explorer.widget import Explorer
from workbench.source.code import Code

SETUP = "import torch\nw = torch.ones(2, requires_grad=True)"
FAULT = "%%gradcheck\ny = w.exp()\ny += {}\ny.sum().backward()"


def parsed_sources():
    gc.collect()
    return sum(type(each) is Code for each in gc.get_objects())


def test_a_report_keeps_no_tree_of_a_cell_that_it_is_not_about(tmp_path):
    before = parsed_sources()
    (report,) = run_cells([SETUP, *(f"other = {number}" for number in range(20)), FAULT.format(1)]).reports
    report.save(tmp_path / "run.trace")
    assert report.findings[0].repairs
    assert parsed_sources() - before <= 2


def test_reports_share_the_texts_of_earlier_cells():
    reports = run_cells([SETUP, FAULT.format(1), FAULT.format(2)], keep_going=True).reports
    first, second = (report._explanation.origin.cells for report in reports)
    assert first[0] is second[0]


@pytest.mark.parametrize("was_shown", [False, True])
def test_a_closed_explorer_lets_its_explanation_go_without_a_collection(was_shown):
    (report,) = run_cells([SETUP, FAULT.format(1)]).reports
    explanation = Explanation(report._explanation.run.trace, report._explanation.origin)
    explorer = Explorer(explanation, "key")
    if was_shown:
        explorer._view._handle_custom_msg({"ask": "scene"}, [])
    left = weakref.ref(explanation)
    gc.disable()
    try:
        explorer.close()
        del explorer, explanation
        assert left() is None
    finally:
        gc.enable()
