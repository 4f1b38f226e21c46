"""'Insert repaired cell' gives the repaired cell alone, and names the others to run, as the notebook has them now."""

import re

import pytest
from support.buttons import Bar
from support.cases import STARTING, read_case
from support.shell import Outcome, fresh_shell, run_cells

IMPORTS = "import torch\nfrom torch import nn\nWIDTH = 3"
NET = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 1)
    def forward(self, x):
        y = self.layer(x).exp()
        y += 1
        return y"""
BUILD = "torch.manual_seed(0)\nnet = Net()"
OPTIMIZER = "optimizer = torch.optim.SGD(net.parameters(), lr=0.1)"
CHECKED = "%%gradcheck --report report\nnet(torch.ones(WIDTH)).sum().backward()\noptimizer.step()"


def insert_in(shell, cells):
    """Run the cells, and press the button. Return the inserted cells, and what is said below it."""
    for cell in cells:
        shell.run_cell(cell, store_history=True)
    with Bar(shell.user_ns["report"]) as bar:
        bar.press("Insert repaired cell")
        return bar.inserted, bar.text


def inserted_for(cells):
    with fresh_shell() as shell:
        return insert_in(shell, cells)


def steps_in(text):
    return re.findall(r"^  \d+\. (.*)$", text, re.MULTILINE)


def test_only_the_edited_class_is_inserted_and_what_was_built_from_it_is_named():
    inserted, said = inserted_for([IMPORTS, NET, BUILD, OPTIMIZER, "notes = ['unrelated'] * WIDTH", CHECKED])
    assert inserted == [NET.replace("y += 1", "y = y + 1")]
    assert steps_in(said) == [
        "the repaired In[2]",
        "In[3], which makes net",
        "In[4], which makes optimizer",
        "In[6], the cell that was checked",
    ]
    assert "builds net anew" in said


def test_no_old_form_of_a_cell_and_no_cell_that_saves_or_loads_data_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save = "net.eval()\ntorch.save(net.state_dict(), 'best.pt')"
    first_try = [IMPORTS, NET.replace("exp", "tanh"), BUILD, OPTIMIZER, save]
    data = "loader = list(torch.ones(4, WIDTH))\nloader.reverse()"
    checked = CHECKED.replace("torch.ones(WIDTH)", "loader.pop()")
    run_since = OPTIMIZER.replace("0.1", "0.01")
    inserted, said = inserted_for([*first_try, data, NET, BUILD, OPTIMIZER, save, checked, run_since])
    assert inserted == [NET.replace("y += 1", "y = y + 1")]
    assert [re.search(r"\d+", step)[0] for step in steps_in(said)] == ["7", "8", "12", "11"]


def test_an_optimizer_is_named_after_its_model_whichever_ran_last():
    _, said = inserted_for([IMPORTS, NET, BUILD, OPTIMIZER, BUILD + " ", CHECKED])
    assert steps_in(said)[1:3] == ["In[5], which makes net", "In[4], which makes optimizer"]


def test_an_earlier_definition_of_the_class_is_not_brought_back():
    with fresh_shell() as shell:
        inserted, said = insert_in(shell, [IMPORTS, NET, BUILD, OPTIMIZER, NET.replace("exp", "tanh"), CHECKED])
        assert "net was built from an earlier definition of Net, that of In[2]" in str(shell.user_ns["report"])
    assert inserted == []
    assert "In[5] has defined Net again" in said


def test_a_class_that_was_run_again_unchanged_gets_no_remark():
    report = run_cells([IMPORTS, NET, BUILD, OPTIMIZER, f"# again\n{NET}", CHECKED]).reports[0]
    assert "earlier definition" not in str(report)


def test_a_model_that_the_failed_run_left_alone_is_not_built_again():
    setup = "import torch\nw = torch.ones(2, requires_grad=True)"
    inserted, said = inserted_for([setup, "%%gradcheck --report report\ny = w.exp()\ny += 1\ny.sum().backward()"])
    assert (len(inserted), said) == (1, "The repaired form of In[2] is in a new cell below.")


@pytest.mark.parametrize("name", STARTING)
def test_the_named_cells_train_as_they_would_in_a_new_kernel(name):
    setup, checked = read_case(name).cells
    cells = [
        f"import torch; torch.manual_seed(0)\n{setup}",
        checked.replace("%%gradcheck", "%%gradcheck --report report"),
    ]
    with fresh_shell() as shell:
        inserted, said = insert_in(shell, cells)
        repaired = iter(inserted)
        to_run = [next(repaired) if "repaired" in step else cells[int(step[3]) - 1] for step in steps_in(said)]
        assert all(shell.run_cell(cell, store_history=True).success for cell in to_run)
        assert shell.user_ns["report"].findings == ()
        trained = Outcome(None, [], shell.user_ns).tensors()
    expected = run_cells(to_run).tensors()
    assert expected
    assert all(trained[name].equal(tensor) for name, tensor in expected.items())


def test_a_cell_that_made_the_model_and_was_then_interrupted_is_the_one_to_name():
    _, said = inserted_for([IMPORTS, NET, BUILD, f"{BUILD}\nraise KeyboardInterrupt", OPTIMIZER, CHECKED])
    assert steps_in(said)[1] == "In[4], which makes net"
