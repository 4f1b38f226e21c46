"""A repair reaches a file as a patch or directly, and every other byte of the file stays."""

import linecache
import shlex
import subprocess

import pytest
from support.commands import workbench

from workbench import WorkbenchError
from workbench.repair import patch
from workbench.trace.records import Source

MODEL = "def forward(w):\n    y = w.exp()  # café\n    y += 1\n    return y\n"
FORMS = {
    "plain": lambda text: text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("\n", "\r\n", 1).encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "all at once": lambda text: text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n\f\n{text}".encode("latin-1"),
}
EDITS = [("y += 1", "y = y + 1"), ("def forward(w)", "def forward(w, é=0)"), ("return y", "y = y.clone()\n\treturn y")]


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


def changes_for(path, old, new):
    linecache.checkcache(str(path))
    source = Source(str(path), "".join(linecache.updatecache(str(path))))
    return patch.changes_to_files({source: source.text.replace(old, new)})


@pytest.mark.parametrize("edit", EDITS, ids=["middle", "first", "last"])
@pytest.mark.parametrize("form", FORMS)
def test_git_and_the_button_change_nothing_but_the_edit(tmp_path, form, edit):
    text = MODEL.replace("    ", "\t")
    path = tmp_path / 'my "nëts"' / "model.py"
    path.parent.mkdir()
    for is_patch in (True, False):
        path.write_bytes(FORMS[form](text))
        path.chmod(0o750)
        changes = changes_for(path, *edit)
        if is_patch:
            (tmp_path / "fix.patch").write_bytes(patch.as_patch("Title.", changes, tmp_path))
            git(tmp_path, "apply", "fix.patch")
        else:
            patch.apply_changes(changes)
            assert path.stat().st_mode & 0o777 == 0o750
        assert path.read_bytes() == FORMS[form](text.replace(*edit))


@pytest.mark.parametrize("current", [".", "src", "other"])
def test_a_patch_applies_from_any_folder_of_a_repository(tmp_path, current):
    git(tmp_path, "init")
    for name in ("src", "other"):
        (tmp_path / name).mkdir()
    path = tmp_path / "src" / "model.py"
    path.write_text(MODEL, encoding="utf-8")
    changes = changes_for(path, *EDITS[0])
    folder = patch.folder_to_apply_in(changes, tmp_path / current)
    (tmp_path / "fix.patch").write_bytes(patch.as_patch("Title.", changes, folder))
    git(folder, "apply", tmp_path / "fix.patch")
    assert "y = y + 1" in path.read_text(encoding="utf-8")


def test_no_file_is_edited_if_one_has_changed(tmp_path):
    paths = [tmp_path / "a.py", tmp_path / "b.py"]
    for path in paths:
        path.write_text(MODEL, encoding="utf-8")
    changes = [change for path in paths for change in changes_for(path, *EDITS[0])]
    paths[1].write_text(f"{MODEL}# mine\n", encoding="utf-8")
    with pytest.raises(WorkbenchError, match=r"b\.py has changed"):
        patch.apply_changes(changes)
    with pytest.raises(WorkbenchError, match=r"b\.py has changed"):
        patch.changes_to_files({Source(str(paths[1]), MODEL): "pass\n"})
    assert [path.read_text(encoding="utf-8") for path in paths] == [MODEL, f"{MODEL}# mine\n"]


def test_the_command_tries_a_repair_and_writes_its_patch(tmp_path):
    package = tmp_path / "nets"
    package.mkdir()
    model = FORMS["all at once"](MODEL)
    (package / "model.py").write_bytes(model)
    (package / "train.py").write_text(
        "import os, sys, torch\nfrom .model import forward\nos.chdir('nets')\n"
        "w = torch.ones(int(sys.argv[1]), requires_grad=True)\nforward(w).sum().backward()\n"
    )
    result = workbench(tmp_path, "run", "--try", "--allow-unconfined", "--patch", "fix.patch", "-m", "nets.train", "2")
    assert (result.returncode, result.stdout) == (1, "")
    assert "The fault is gone" in result.stderr
    assert "has passed its trial" in result.stderr
    assert (package / "model.py").read_bytes() == model
    subprocess.run(shlex.split(result.stderr.partition("Make it with: ")[2]), cwd=tmp_path, check=True)

    again = workbench(tmp_path, "run", "--try", "--allow-unconfined", "--patch", "fix.patch", "-m", "nets.train", "2")
    assert again.returncode == 0
    assert "There is no repair to try" in again.stderr
    assert b"diff" not in (tmp_path / "fix.patch").read_bytes()


@pytest.mark.parametrize(
    ("options", "variables", "said"),
    [
        (["--patch", "train.py"], {}, "Will not replace"),
        (["--try", "--timeout", "0"], {}, "positive number"),
        (["--try"], {"RANK": "1"}, "single process"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused_before_the_run(tmp_path, monkeypatch, options, variables, said):
    (tmp_path / "train.py").write_text("print('ran')")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = workbench(tmp_path, "run", *options, "train.py")
    assert (result.returncode, result.stdout) == (2, "")
    assert said in result.stderr
    assert (tmp_path / "train.py").read_text() == "print('ran')"
