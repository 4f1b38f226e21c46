"""From a failure that nobody watched to a cell that runs, on today's packages and on Colab's."""

import contextlib

import pytest
from playwright.sync_api import expect
from support import colab, lab

expect.set_options(timeout=90_000)

MODEL = """import torch
cell = torch.nn.RNNCell(2, 3)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
state = torch.zeros(3)"""
LOOP = """for step in range(3):
    optimizer.zero_grad()
    state = cell(torch.ones(2), state)
    state.sum().backward(retain_graph=True)
    optimizer.step()
print("steps done:", step + 1)"""
CELLS = [MODEL, LOOP, "%load_ext workbench\n%gradcheck last", "%gradcheck last --replay --allow-unconfined"]


def explain_and_repair(notebook):
    notebook.run(0, 1, 2, 3)
    expect(notebook.output(1)).to_contain_text("modified by an inplace operation")
    expect(notebook.output(2).locator(".awb-headline")).to_contain_text("from before cell.weight_hh was changed")
    expect(notebook.output(3).locator(".awb-headline")).to_contain_text("state carries one iteration's graph")
    expect(notebook.output(3).locator(".awb-card")).to_contain_text("In[2]:5")
    notebook.explorer.locator("css=:scope[data-revision]").wait_for()
    assert lab.painted(notebook.explorer)["failed"] == 1

    notebook.page.get_by_role("button", name="Insert repaired cell").click()
    expect(notebook.page.locator(".awb-trial")).to_contain_text("below")
    repaired = next(index for index, text in enumerate(notebook.sources()) if "state = state.detach()" in text)
    notebook.run(0, repaired)
    expect(notebook.output(repaired)).to_have_text("steps done: 3")


@pytest.mark.exhaustive
def test_an_unwatched_failure_ends_in_a_cell_that_runs(open_notebook):
    notebook = open_notebook(CELLS, is_loaded=False)
    explain_and_repair(notebook)
    assert not notebook.errors


@pytest.mark.exhaustive
def test_the_same_and_a_checked_cell_with_colabs_versions(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", colab.install(tmp_path))
    names = list(colab.VERSIONS)
    versions = f"from importlib.metadata import version\nprint(*map(version, {names}))"
    checked = " %%gradcheck\nif True:\n    y = torch.ones(2, requires_grad=True).exp()\n    y += 1\ny.sum().backward()"
    with (
        lab.jupyterlab(tmp_path) as address,
        contextlib.closing(lab.Notebook(browser, address, tmp_path, [*CELLS, versions, checked])) as notebook,
    ):
        explain_and_repair(notebook)
        last = len(notebook.sources()) - 1
        notebook.run(last - 1, last)
        expect(notebook.output(last - 1)).to_have_text(" ".join(colab.VERSIONS.values()))
        expect(notebook.output(last).locator(".awb-card")).to_contain_text("+ y = y + 1")
        expect(notebook.output(last).locator(".awb-explorer")).to_be_visible()
