import os

import pytest
from support import lab


@pytest.fixture(scope="package")
def browser():
    if not lab.find_chromium():
        assert not os.environ.get("CI"), "CI must run the browser tests"
        pytest.skip("no Chromium on PATH or in $CHROMIUM")
    with lab.chromium() as started:
        yield started


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with lab.jupyterlab(folder) as address:
        yield address, folder


@pytest.fixture
def open_notebook(browser, server):
    opened = []

    def open_(cells, **options):
        opened.append(lab.Notebook(browser, *server, [cells[0] + "\n%load_ext workbench", *cells[1:]], **options))
        return opened[-1]

    yield open_
    for notebook in opened:
        notebook.close()
