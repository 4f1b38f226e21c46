"""A saved trace has the statements that its report needs, and no others."""

import ast
import gzip
import tracemalloc

import pytest
from support.commands import workbench as command
from support.programs import recorded
from support.shell import run_cells

import workbench
from workbench.source.code import Code
from workbench.source.excerpts import Excerpts
from workbench.trace.records import Source

PROGRAM = '''
import contextlib
API_KEY = "secret 1"  # secret 2
WEIGHTS = torch.ones(3) * len("secret 3")
class Trainer:
    """secret 4"""
    token = "secret 5"
    def fit(self, key="secret 6", note=f"""secret
            7 {API_KEY}"""):
        # secret 8
        with contextlib.nullcontext("secret 9"):  # secret 10
            if key == "secret 11": print("secret 12")
            elif note:
                y = torch.ones(3, requires_grad=True).exp()
                alias = y
                FAULT
                try:
                    (y + alias).sum().backward()
                except KeyError:
                    print("secret 13")
            else:
                print("secret 14")
def build(token):
    return torch.nn.Linear(2, 2)
layer = build("secret 15")
for _ in ["secret 16"]:
    Trainer().fit()
'''


@pytest.mark.parametrize("fault", ["y += 1", "pass"])
@pytest.mark.parametrize("in_a_cell", [False, True])
def test_no_secret_is_saved_and_the_report_is_the_same(tmp_path, fault, in_a_cell):
    program = PROGRAM.replace("FAULT", fault)
    report = run_cells(["import torch", f"%%gradcheck\n{program}"]).reports[0] if in_a_cell else recorded(program)
    report.save(tmp_path / "run.trace")
    report.to_json(tmp_path / "run.json")
    report.to_html(tmp_path / "run.html")
    loaded = workbench.load(tmp_path / "run.trace")
    assert (str(loaded), loaded.findings, bool(loaded.findings)) == (str(report), report.findings, fault != "pass")
    saved = gzip.decompress((tmp_path / "run.trace").read_bytes().partition(b"\n")[2])
    assert b"(y + alias).sum().backward()" in saved
    assert b"secret" not in saved + (tmp_path / "run.json").read_bytes()
    assert "secret 1" not in (tmp_path / "run.html").read_text()


def test_every_excerpt_is_python_with_its_statement_in_place():
    code = Code(0, Source("program.py", PROGRAM))
    excerpts = Excerpts(code)
    for line in excerpts.first_lines():
        excerpt = excerpts.keeping([line])
        assert excerpt.split("\n")[line - 1] == code.lines[line - 1]
        assert line in [node.lineno for node in ast.walk(ast.parse(excerpt)) if isinstance(node, ast.stmt)]


@pytest.fixture
def two_traces(tmp_path):
    for name, line in (("before", "y += 1"), ("after", "y = y + 1")):
        recorded(f"y = torch.ones(3, requires_grad=True).exp()\n{line}\ny.sum().backward()").save(tmp_path / name)


@pytest.mark.usefixtures("two_traces")
def test_two_runs_are_shown_each_under_its_name(tmp_path):
    before, _, after = command(tmp_path, "show", "before", "after").stdout.partition("after:\n")
    assert before.startswith("before:\ny was changed")
    assert after.startswith("No autograd fault")
    assert "rank" not in before + after


@pytest.mark.usefixtures("two_traces")
def test_opening_a_small_trace_takes_little_memory(tmp_path):
    tracemalloc.start()
    try:
        workbench.load(tmp_path / "before")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 << 20
