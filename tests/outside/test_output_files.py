"""An output replaces no file of the user's, and one that fails spares the others."""

import json
import shutil
from pathlib import Path

import pytest
from support.commands import workbench as command
from support.shell import fresh_shell

import workbench

SAMPLE = Path(__file__).parent / "formats" / "1.trace"
FAULT = "import torch\ny = torch.ones(2, requires_grad=True).exp()\ny += 1\ny.sum().backward()\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(FAULT)
    (tmp_path / "config.json").write_text('{"epochs": 3}')
    (tmp_path / "link").symlink_to("train.py")
    for name in ("first.trace", "second.trace"):
        shutil.copy(SAMPLE, tmp_path / name)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "line",
    [
        "run --json train.py config.json",
        "run --html train.py config.json",
        "run --save train.py config.json",
        "run --json link train.py",
        "run --json config.json train.py",
        "show --html first.trace second.trace",
        "show --json first.trace first.trace",
    ],
)
def test_the_command_replaces_no_input(folder, line):
    before = contents(folder)
    ran = command(folder, *line.split())
    assert (ran.returncode, ran.stdout) == (2, "")
    assert f"Will not replace {folder / line.split()[2]}" in ran.stderr
    assert contents(folder) == before


@pytest.mark.parametrize("magic", ["%%gradcheck --save train.py\nran = 1", "%gradcheck on --json first.trace"])
def test_the_magic_replaces_no_input(folder, monkeypatch, magic):
    monkeypatch.chdir(folder)
    before = contents(folder)
    with fresh_shell() as shell:
        assert "Will not replace" in str(shell.run_cell(magic).error_in_exec)
        assert "ran" not in shell.user_ns
    assert contents(folder) == before


@pytest.mark.parametrize("method", ["save", "to_json", "to_html"])
def test_a_report_replaces_its_earlier_output_and_no_script(folder, method):
    write = getattr(workbench.load(SAMPLE), method)
    write(folder / "output")
    write(folder / "output")
    with pytest.raises(workbench.WorkbenchError, match="Will not replace"):
        write(folder / "train.py")
    assert (folder / "train.py").read_text() == FAULT


def test_an_output_that_fails_spares_the_others_and_the_status(folder):
    (folder / "gone").mkdir()
    (folder / "train.py").write_text(f"import os\nos.rmdir('gone')\nopen('run.html', 'w').write('mine')\n{FAULT}")
    ran = command(folder, "run", "--save", "gone/run.trace", "--html", "run.html", "--json", "run.json", "train.py")
    assert ran.returncode == 1
    assert f"Cannot write {folder / 'gone' / 'run.trace'}" in ran.stderr
    assert (folder / "run.html").read_text() == "mine"
    assert len(json.loads((folder / "run.json").read_text())["findings"]) == 1


def test_an_empty_file_is_replaced_unless_it_is_a_module(folder):
    for name in ("placeholder", "__init__.py"):
        (folder / name).touch()
        command(folder, "show", "--json", name, "first.trace")
    assert (folder / "placeholder").read_text().startswith("{")
    assert (folder / "__init__.py").read_text() == ""
