"""What a report keeps alive does not grow with the cells that ran before it."""

import gc

from support.shell import run_cells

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
