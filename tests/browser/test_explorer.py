import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from support.cases import STARTING, read_case
from support.lab import click_marker, painted
from support.shell import run_cells
from support.sweeps import sweep

import workbench

expect.set_options(timeout=90_000)

NASTY = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'> $a$ 梯度"
NASTY_CELL = f"""%%gradcheck
box = {{}}
for _ in range(2):
    box[{NASTY!r}] = box.get({NASTY!r}, w).exp()
    box[{NASTY!r}].sum().backward()"""
NASTY_CELLS = ["import torch\nw = torch.ones(2, requires_grad=True)", NASTY_CELL]


def move_slider(notebook, key, iteration):
    notebook.page.locator(".widget-slider .noUi-handle").press(key)
    expect(notebook.explorer).to_have_attribute("data-iteration", str(iteration))


CONFLICTS = {
    "lstm_hidden_on_module": (1, "saved at version 1, then 2"),
    "rollout_encoder_buffer": (1, "saved at version 1, then 8"),
    "rainfall_runoff_unit_hydrograph": (2, "then 36"),
}


@pytest.mark.parametrize("name", sweep(STARTING, quick=["lstm_hidden_on_module"]))
def test_a_starting_case_is_painted_stepped_and_opened(open_notebook, name):
    conflicts, saved = CONFLICTS[name]
    notebook = open_notebook(read_case(name).cells).run_all()
    explorer = notebook.explorer
    assert (painted(explorer)["reached"], painted(explorer)["failed"]) == (conflicts, 1)
    expect(notebook.page.locator("[data-awb-picture]")).to_be_hidden()
    click_marker(explorer, "reached")
    expect(explorer.locator(".awb-details")).to_contain_text("conflict: backward reached it")
    explorer.locator(".awb-box.awb-leaf").first.click()
    expect(explorer.locator(".awb-details")).to_contain_text("□ leaf")
    explorer.get_by_role("button", name="Operations", exact=True).click()
    expect(explorer.locator(".awb-details")).to_contain_text(saved)
    explorer.get_by_role("button", name="Lines", exact=True).click()
    if "rainfall" in name:  # it fails in its first iteration, so there are only phases to step through
        explorer.get_by_role("button", name="forward", exact=True).click()
        expect(explorer).to_have_attribute("data-moment", "0")
    else:
        move_slider(notebook, "Home", 0)
    assert not {"reached", "failed"} & set(painted(explorer))
    assert not notebook.errors


def test_a_node_turns_red_at_the_step_that_changes_its_tensor(open_notebook):
    notebook = open_notebook(read_case("rollout_encoder_buffer").cells).run_all()
    explorer, page = notebook.explorer, notebook.page
    page.get_by_role("button", name="Jump to the change").click()
    expect(page.locator(".widget-slider .widget-readout")).to_have_text("7")
    expect(explorer).to_have_attribute("data-iteration", "7")
    assert painted(explorer)["changed"] == 8
    moment = int(explorer.get_attribute("data-moment"))
    explorer.press("ArrowLeft")
    expect(explorer).to_have_attribute("data-moment", str(moment - 1))
    assert "changed" not in painted(explorer)
    page.get_by_title("Next iteration").click()
    expect(explorer.locator(".awb-panel").first).to_contain_text("version 3")
    assert painted(explorer, "drift")["version"] == 9
    play = page.locator(".widget-play button").first
    play.click()
    expect(explorer).to_have_attribute("data-iteration", "14")
    expect(play.locator(".fa-play")).to_be_attached()  # it plays on for one beat, from wherever the slider is by then
    explorer.get_by_role("searchbox").fill("weight_hh")
    expect(explorer.locator(".awb-match")).to_contain_text(["self.lstm(joined)"])
    explorer.get_by_role("button", name="forward", exact=True).press("Home")
    expect(explorer).to_have_attribute("data-iteration", "0")
    page.get_by_role("button", name="Jump to the first conflict").click()
    expect(explorer).to_have_attribute("data-iteration", "14")
    assert painted(explorer)["reached"] == 1


def test_trying_and_inserting_a_repair_leave_the_kernel_and_the_cells_alone(open_notebook):
    state = "print(len(memory), hash(tuple(p.sum().item() for p in encoder.parameters())), torch.get_rng_state().sum())"
    notebook = open_notebook([*read_case("rollout_encoder_buffer").cells, state]).run_all()
    page, sources = notebook.page, notebook.sources()
    expect(notebook.output(2)).to_contain_text("15 ")
    before = notebook.output(2).inner_text()
    page.get_by_role("button", name="Try it").dblclick(delay=100)
    expect(page.locator(".awb-trial")).to_contain_text("In[1]  sets ")
    notebook.run(2)  # the kernel has answered both clicks by the time it has run this
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()  # and not "Stop": nothing has started
    page.get_by_role("button", name=re.compile("Replay (these cells|unconfined)")).dblclick()
    expect(page.locator(".awb-trial")).to_contain_text("The fault is gone")
    notebook.run(2)
    expect(notebook.output(2)).to_have_text(before)
    page.get_by_role("button", name="Insert repaired cell").dblclick()
    expect(page.locator(".awb-trial")).to_contain_text("1. In[1], which makes")  # the failed run has trained the model
    assert notebook.sources()[:2] + notebook.sources()[3:] == sources
    notebook.run(0, 2)
    expect(notebook.output(2)).to_contain_text("No autograd fault")


def test_an_imported_file_is_edited_only_after_its_diff_was_shown(open_notebook, tmp_path):
    model = tmp_path / "model.py"
    text = b"def forward(w):\r\n\ty = w.exp()  # <b>\r\n\ty += 1\r\n\treturn y"
    model.write_bytes(text)
    setup = (
        f"import sys, torch\nsys.path.append({str(tmp_path)!r})\nimport model\nw = torch.ones(2, requires_grad=True)"
    )
    notebook = open_notebook([setup, "%%gradcheck\nmodel.forward(w).sum().backward()", "0"]).run_all()
    page, panel = notebook.page, notebook.page.locator(".awb-trial")
    edit, apply = (page.get_by_role("button", name=name) for name in ("Edit the file", "Apply this edit"))
    edit.dblclick(delay=100)
    expect(panel).to_contain_text("# <b>")
    notebook.run(2)  # the kernel has answered both clicks by the time it has run this
    assert model.read_bytes() == text
    model.write_bytes(text + b"  # mine")
    apply.click()
    expect(panel).to_contain_text("has changed since it was recorded")
    model.write_bytes(text)
    edit.click()
    apply.dblclick()
    expect(panel).to_contain_text("The repair is now in model.py")
    assert model.read_bytes() == text.replace(b"y += 1", b"y = y + 1")


@pytest.mark.exhaustive
def test_names_stay_text_and_the_answer_outlives_the_kernel(open_notebook):
    notebook = open_notebook(NASTY_CELLS, own_page=True).run_all()
    page = notebook.page
    expect(page.locator(".awb-headline")).to_contain_text("<script>window.hacked = 1</script>")
    expect(notebook.explorer.locator(".annotation-text")).to_contain_text("<script>")
    click_marker(notebook.explorer, "reached")
    expect(notebook.explorer.locator(".awb-details")).to_contain_text("$a$ 梯度")
    assert page.evaluate("[window.hacked, document.querySelectorAll('mjx-container').length]") == [None, 0]
    notebook.command("docmanager:save")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    expect(page.locator(".awb-headline")).to_contain_text("carries one iteration")
    expect(page.locator(".jp-OutputArea img")).to_be_visible()
    assert page.locator(".jp-OutputArea img").evaluate("image => image.naturalWidth") > 0
    command = [sys.executable, "-m", "nbconvert", "--to=html", "--stdout", notebook.path]
    exported = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "carries one iteration" in exported
    assert "data:image/svg+xml" in exported


@pytest.mark.exhaustive
def test_a_healthy_model_in_a_dark_and_narrow_window(open_notebook):
    notebook = open_notebook(read_case("clean_truncated_bptt").cells, width=700, own_page=True).run_all()
    explorer = notebook.explorer
    assert painted(explorer)["freed"] > 0
    expect(explorer.locator(".awb-panels")).to_contain_text("state[0]")
    assert explorer.evaluate("root => root.scrollWidth <= root.clientWidth")
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(explorer.locator(".awb-graph .xtick text").first).to_have_css("fill", "rgb(168, 175, 184)")


@pytest.mark.parametrize(("cells", "last"), [(read_case("rollout_encoder_buffer").cells, 14), (NASTY_CELLS, 1)])
def test_the_offline_page_of_a_saved_trace_steps_without_a_network(browser, tmp_path, cells, last):
    run_cells(cells).reports[0].save(tmp_path / "run.trace")
    workbench.load(tmp_path / "run.trace").to_html(tmp_path / "page.html")
    page, requests = browser.new_page(offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    explorer = page.locator(".awb-explorer")
    expect(explorer).to_have_attribute("data-iteration", str(last))
    click_marker(explorer, "reached")
    expect(explorer.locator(".awb-details")).to_contain_text("conflict")
    explorer.press("Escape")
    page.get_by_role("slider").fill("0")
    expect(explorer).to_have_attribute("data-iteration", "0")
    assert "reached" not in painted(explorer)
    assert page.evaluate("window.hacked") is None
    assert all(url.startswith(("file:", "data:")) for url in requests)
    page.close()
