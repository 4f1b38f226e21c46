import json

import pytest
from support.commands import python, workbench

SCRIPT = """import sys, torch
print(sys.argv[1:], __name__, __file__.endswith("train.py"), torch.manual_seed(0) and torch.rand(1))
y = torch.ones(2, requires_grad=True).exp()
if "--faulty" in sys.argv:
    y += 1
y.sum().backward()
sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


@pytest.mark.parametrize(
    "program", [["train.py", "--json", "-m", "a b"], ["-m", "train", "--", "-h"], ["train.py", "--faulty"]]
)
def test_a_program_keeps_its_arguments_output_and_status(folder, program):
    plain, watched = python(folder, *program), workbench(folder, "run", *program)
    assert (watched.stdout, watched.returncode) == (plain.stdout, plain.returncode)
    assert watched.stderr.startswith(plain.stderr + "\nautograd-workbench: ")


def test_a_saved_trace_is_shown_without_torch_or_the_source(folder):
    said = workbench(folder, "run", "--save", "run.trace", "train.py", "--faulty").stderr
    assert "train.py:5  y += 1" in said
    (folder / "train.py").unlink()
    blocked = "import sys; sys.modules['torch'] = None; from workbench.command.main import main; sys.exit(main())"
    shown = python(folder, "-c", blocked, "show", "run.trace", "--html", "page.html", "--json", "found.json")
    assert shown.stdout.strip() == said.partition("autograd-workbench: ")[2].strip()
    assert json.loads((folder / "found.json").read_text())["findings"][0]["writes"][0]["line"] == 5
    assert "awb-explorer" in (folder / "page.html").read_text(encoding="utf-8")


def test_recording_and_its_text_need_no_notebook_library(folder):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['IPython', 'plotly', 'ipywidgets', 'anywidget']))"
    ran = python(
        folder, "-c", f"{blocked}; from workbench.command.main import main; main()", "run", "train.py", "--faulty"
    )
    assert "y was changed" in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Name the program"),
        (["run", "absent.py"], "no such file"),
        (["run", "-m", "absent"], "no such module"),
        (["run", "--save", "no/folder", "train.py"], "Cannot write"),
        (["show", "absent.trace"], "Cannot read absent.trace"),
        (["show", "train.py"], "not a trace file"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(folder, arguments, message):
    ran = workbench(folder, *arguments)
    assert (ran.returncode, ran.stdout) == (2, "")
    assert message in ran.stderr


def test_settings_made_before_importing_torch_still_count(folder):
    (folder / "threads.py").write_text(
        "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch\nprint(torch.get_num_threads())"
    )
    assert workbench(folder, "run", "threads.py").stdout == "1\n"
