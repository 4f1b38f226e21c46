import json
import os
import sys

import pytest
from support.commands import python, workbench
from support.sweeps import sweep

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


PROGRAMS = [["train.py", "--json", "-m", "a b"], ["-m", "train", "--", "-h"], ["train.py", "--faulty"]]


@pytest.mark.parametrize("program", sweep(PROGRAMS, quick=PROGRAMS[-1:]))
def test_a_program_keeps_its_arguments_output_and_status(folder, program):
    plain, watched = python(folder, *program), workbench(folder, "run", *program, is_warm=False)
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
        (["show", "n" * 300], "Cannot read nnn"),
        (["run", "n" * 300], "Cannot run nnn"),
        (["run", "--json", "n" * 300, "train.py"], "Cannot write"),
        (["run", "--json", ".", "train.py"], "It is a folder"),
        (["run", "--json", "both", "--html", "./both", "train.py"], "Give each its own file"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(folder, arguments, message):
    ran = workbench(folder, *arguments)
    assert (ran.returncode, ran.stdout) == (2, "")
    assert message in ran.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_folder_whose_name_is_not_utf8_is_kept_in_the_trace_and_the_json(folder):
    odd = folder / os.fsdecode(b"caf\xe9")
    odd.mkdir()
    script = (folder / "train.py").rename(odd / "train.py")
    outputs = ["--save", "run.trace", "--json", "run.json"]
    ran = workbench(odd, "run", *outputs, script, "--faulty")
    assert "train.py:5  y += 1" in ran.stderr
    (finding,) = json.loads((odd / "run.json").read_text())["findings"]
    assert finding["writes"][0]["file"] == str(script)
    shown = workbench(odd, "show", "run.trace", "--json", "shown.json")
    assert "train.py:5  y += 1" in shown.stdout
    assert (odd / "shown.json").read_text() == (odd / "run.json").read_text()


def test_settings_made_before_importing_torch_still_count(folder):
    (folder / "threads.py").write_text(
        "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch\nprint(torch.get_num_threads())"
    )
    assert workbench(folder, "run", "threads.py", is_warm=False).stdout == "1\n"
