import shutil
import subprocess
import tomllib

import nbformat
import pytest
from packaging.requirements import Requirement
from support import colab
from support.commands import python
from support.tutorials import ROOT, read_tutorial, run_tutorial


def test_installing_upgrades_nothing_on_colab():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {need.name: need.specifier for need in map(Requirement, project["dependencies"])}
    assert "jupyterlab" not in allowed
    assert all(colab.VERSIONS[name] in allowed[name] for name in allowed.keys() & colab.VERSIONS.keys())


def wheel(folder):
    python(ROOT, "-m", "build", "--outdir", folder, check=True)  # by way of the source distribution
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not shutil.which("git") or subprocess.run(["git", "rev-parse"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.exhaustive
def test_an_installed_copy_runs_the_tour_outside_the_checkout(source, tmp_path, monkeypatch):
    python(tmp_path, "-m", "pip", "install", "--no-deps", "--target", "site", source(tmp_path), check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    tour = read_tutorial("1-tour")
    tour.cells.append(nbformat.v4.new_code_cell("import workbench; print(workbench.__file__)"))
    text = run_tutorial(tour, tmp_path)
    assert str(tmp_path / "site") in text
    assert "hidden was changed" in text
    assert "error of its own" not in text
