import contextlib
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


@pytest.fixture(scope="package")
def _spare_pages():
    return []


@pytest.fixture
def open_notebook(browser, server, _spare_pages):
    """Opens cells as a notebook. A test that reloads the page or changes its settings asks for its `own_page`."""
    with contextlib.ExitStack() as stack:

        def open_(cells, own_page=False, is_loaded=True, **options):
            page = _spare_pages.pop() if _spare_pages and not own_page else None
            cells = [cells[0] + "\n%load_ext workbench" * is_loaded, *cells[1:]]
            notebook = lab.Notebook(browser, *server, cells, page=page, **options)
            if own_page:
                stack.callback(notebook.close)
            else:
                stack.callback(_spare_pages.append, notebook.page)
                stack.callback(notebook.leave)
            return notebook

        yield open_
