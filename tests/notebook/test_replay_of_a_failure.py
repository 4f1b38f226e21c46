"""`%gradcheck last --replay`."""

import pytest
from support.shell import fresh_shell

pytestmark = pytest.mark.usefixtures("warm_sandbox")

MODEL = """import torch
class Block(torch.nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).tanh()
        hidden += 1
        return hidden"""


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    with fresh_shell() as shell:

        def run_cells(*cells):
            for cell in cells:
                capsys.readouterr()
                shell.run_cell(cell, store_history=True)
            return "".join(capsys.readouterr()), shell.user_ns

        yield run_cells


def test_a_notebook_that_was_edited_and_run_out_of_order(run, tmp_path):
    building = "net = Block(2, 2)\nopen('log.txt', 'a').write('built')"
    cells = [building, MODEL.replace("+= 1", "+= 2"), "print('aside')", MODEL, building]
    cells += ["loss = net(torch.ones(2)).sum()", "loss.backward()", "net = 'replaced since'"]
    said, names = run(*cells, "%gradcheck last --replay --report report --watch net.weight --values")
    (finding,) = names["report"].findings
    assert (finding.writes[0].cell, finding.writes[0].code, finding.backward.cell) == (4, "hidden += 1", 7)
    assert [(edit.cell, edit.line) for edit in finding.repairs[0].edits] == [(4, 5)]
    assert len(names["report"]._explanation.run.trace.samples)
    assert "In[6]  sets loss" in said
    assert (names["net"], (tmp_path / "log.txt").read_text()) == ("replaced since", "built")


def test_a_cell_that_fails_only_on_what_its_first_run_left(run):
    start = "import torch\nw = torch.ones(2, requires_grad=True)\nstate = torch.ones(2)"
    step = "(state * w).sum().backward()"
    said, _ = run(start, "state = state * w", step, step, "%gradcheck last --replay")
    assert "In[3]:1" in said
    assert "something is left from an earlier run" in said


def test_a_failure_that_does_not_come_again_still_gets_its_card(run):
    _, names = run("import torch")
    names["only_here"] = True
    cell = "y = torch.ones(2, requires_grad=True).exp()\nif 'only_here' in dir():\n    y += 1\ny.sum().backward()"
    said, _ = run(cell, "%gradcheck last --replay")
    assert "The replay did not fail" in said
    assert "y was changed while" in said
    said, _ = run("%gradcheck last --replay --timeout 0.01")
    assert "--timeout gives it longer" in said
