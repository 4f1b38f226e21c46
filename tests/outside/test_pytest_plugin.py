import pytest
from support.commands import python

TESTS = """import sys, unittest

def test_stale():
    import torch
    y = torch.ones(2, requires_grad=True).exp()
    y += 1
    y.sum().backward()

def test_silent():
    import torch
    z = torch.ones(2, requires_grad=True).exp()
    z.data += 1
    z.sum().backward()

class Case(unittest.TestCase):
    def test_in_a_case(self):
        test_stale()

def test_light():
    assert not {"torch", "numpy", "workbench.api.watcher"} & set(sys.modules)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_model.py").write_text(TESTS)

    def run_pytest(*arguments, is_warm=True):
        return python(tmp_path, "-m", "pytest", "-p", "no:hypothesispytest", *arguments, is_warm=is_warm).stdout

    return run_pytest


def test_a_failing_unittest_case_is_explained(run):
    assert "y was changed by" in run("--explain-autograd", "-k", "in_a_case")


def test_a_failing_test_is_explained(run):
    said = run("--explain-autograd", "-k", "stale or silent", is_warm=False)
    assert "1 failed, 1 passed" in said
    assert "y was changed by" in said
    assert "capture/" not in said


def test_a_silent_finding_can_fail_a_test(run):
    said = run("--fail-on-silent-autograd", "-k", "silent")
    assert "1 failed" in said
    assert "old values. PyTorch did not notice" in said


@pytest.mark.exhaustive
def test_a_test_that_could_not_be_checked_passes_with_a_warning(run, tmp_path):
    (tmp_path / "conftest.py").write_text("import workbench.explanation\nworkbench.explanation.explain = None")
    said = run("--fail-on-silent-autograd", "-W", "error::pytest.PytestWarning", "-k", "silent", is_warm=False)
    assert "1 passed" in said
    assert "ran into an error of its own" in said


def test_without_the_flag_nothing_heavy_is_imported(run):
    assert "1 passed" in run("-k", "light", is_warm=False)
