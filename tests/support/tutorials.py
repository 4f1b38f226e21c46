from pathlib import Path

import nbformat
from nbclient import NotebookClient

from support.sandboxes import has_namespaces

ROOT = Path(__file__).parent.parent.parent


def read_tutorial(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def text_of(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return "\n".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)


def run_tutorial(notebook, folder):
    if not has_namespaces():  # a reader would be asked
        for cell in notebook.cells:
            cell.source = cell.source.replace("--replay", "--replay --allow-unconfined")
            cell.source = cell.source.replace("try_repair()", "try_repair(allow_unconfined=True)")
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    for cell in notebook.cells:
        raised = any(output.output_type == "error" for output in cell.get("outputs", ()))
        assert raised == ("raises-exception" in cell.metadata.get("tags", ()))
    return text_of(notebook)
