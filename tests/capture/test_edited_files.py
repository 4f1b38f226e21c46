"""The lines on a card are those of the code that ran, whatever has happened to its file since."""

import os
import sys

import pytest
from support.buttons import Bar
from support.shell import fresh_shell

TEXT = """import torch
RATE = 1

def f(w):
    # The comments and blank lines are lost when %autoreload compiles this by itself.

    y = torch.sigmoid(
        w)
    y += 1
    return y

class Net(torch.nn.Module):
    def forward(self, w):
        for _ in range(2):
            w = f(w)
        return w
"""
CALL = "net(torch.ones(3, requires_grad=True)).sum().backward()"


class Project:
    def __init__(self, shell, file):
        self.shell, self.file = shell, file

    def run(self, *cells):
        for cell in cells:
            self.shell.run_cell(cell, store_history=True)

    def edit(self, text):
        later = self.file.stat().st_mtime + 2
        self.file.write_text(text)
        os.utime(self.file, (later, later))

    def check(self):
        self.run(f"%%gradcheck --report report\n{CALL}")
        report = self.shell.user_ns["report"]
        (finding,) = report.findings
        return [(site.line, site.code) for site in (finding.saved, *finding.writes)], finding.repairs, str(report)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_net.py").write_text(TEXT)
    with fresh_shell() as shell:
        project = Project(shell, tmp_path / "edited_net.py")
        project.run("import torch\nfrom edited_net import Net\nnet = Net()")
        yield project
    del sys.modules["edited_net"]


@pytest.mark.parametrize("was_checked_before", [False, True])
def test_a_function_that_autoreload_has_patched_has_the_lines_of_its_file(project, was_checked_before):
    project.run("%load_ext autoreload", "%autoreload 2", "pass")
    if was_checked_before:
        project.check()
    project.edit("# new\n" + TEXT.replace("sigmoid", "tanh"))
    lines, repairs, said = project.check()
    assert lines == [(8, "y = torch.tanh("), (10, "y += 1")]
    assert (repairs[0].edits[0].line, repairs[0].edits[0].insert) == (10, "    y = y + 1\n")
    assert "has changed" not in said


def test_code_that_has_only_moved_is_shown_where_it_now_is(project):
    project.edit(TEXT.replace("RATE = 1", "RATE = 1\nSIZE = 2"))
    lines, repairs, _ = project.check()
    assert (lines, repairs[0].edits[0].line) == ([(8, "y = torch.sigmoid("), (10, "y += 1")], 10)


def test_an_edit_that_was_not_loaded_shows_no_line_of_the_new_text_and_offers_no_edit(project):
    project.edit(TEXT.replace("    y += 1", "    y = y * 2\n    y = y + 1"))
    lines, repairs, said = project.check()
    assert ([code for _, code in lines], repairs) == (["", ""], ())
    assert "edited_net.py has changed since Python loaded it" in said


def test_the_old_text_is_shown_if_an_earlier_check_has_read_it(project):
    before, _, _ = project.check()
    project.edit(TEXT.replace("    y += 1", "    y = y + 1"))
    lines, repairs, said = project.check()
    assert (lines, repairs) == (before, ())
    assert "The lines shown are those that ran" in said


@pytest.mark.parametrize(
    ("magics", "advises_restart"),
    [
        ([], True),
        (["%load_ext autoreload"], True),
        (["%load_ext autoreload", "%autoreload 2"], False),
        (["%load_ext autoreload", "%autoreload 1"], True),
        (["%load_ext autoreload", "%autoreload 1", "%aimport edited_net"], False),
        (["%load_ext autoreload", "%autoreload 2", "%aimport -edited_net"], True),
    ],
)
def test_a_restart_is_advised_only_if_the_edit_will_not_be_loaded(project, magics, advises_restart):
    project.run(*magics)
    project.check()
    with Bar(project.shell.user_ns["report"]) as bar:
        bar.press("Edit the file…", "Apply this edit")
        assert ("restart" in bar.text) == advises_restart
    project.edit(project.file.read_text())
    assert project.shell.run_cell(CALL).success != advises_restart


def test_a_function_that_the_compiler_has_rewritten_is_not_taken_for_an_edited_one(project):
    project.edit(TEXT.replace("    y += 1", "    torch._dynamo.graph_break()\n    y = y.clone() if y.sum() > 0 else y"))
    project.run("import importlib, edited_net\nimportlib.reload(edited_net)")
    project.run("net = torch.compile(edited_net.Net(), backend='eager')", f"%%gradcheck --report report\n{CALL}")
    assert "has changed" not in str(project.shell.user_ns["report"])


def test_a_function_is_not_taken_for_one_of_another_class_with_the_same_body(project):
    other_class = TEXT[TEXT.index("class Net") :].replace("Net", "Other")
    project.edit(f"{TEXT.replace('range(2)', 'range(3)')}\n{other_class}")
    assert "edited_net.py has changed" in project.check()[2]


def test_an_edit_of_the_indentation_alone_is_noticed(project):
    conditional = TEXT.replace("    y += 1", "    if w.numel():\n        w.sum()\n        y += 1")
    project.edit(conditional)
    project.run("import importlib, edited_net\nimportlib.reload(edited_net)")
    project.edit(conditional.replace("        y += 1", "    y += 1"))
    assert "edited_net.py has changed" in project.check()[2]


@pytest.mark.parametrize(
    ("new_line", "outcome"), [("y *= 77", "y was changed by *="), ("y = y + 1", "not from a replay")]
)
@pytest.mark.exhaustive
def test_a_replay_says_that_it_ran_a_file_that_was_edited_after_the_failure(project, capsys, new_line, outcome):
    project.run(CALL)
    project.edit(TEXT.replace("y += 1", new_line))
    project.run("%gradcheck last --replay --allow-unconfined")
    said = "".join(capsys.readouterr())
    assert "edited_net.py has changed since this kernel loaded it" in said
    assert outcome in said
