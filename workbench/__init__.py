"""Explains PyTorch's autograd errors: which tensor, which lines, and how to repair it.

In a notebook: `%load_ext workbench`, then `%%gradcheck` on a cell. Elsewhere: `with workbench.record() as recording:`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.api.findings import Finding
    from workbench.api.recording import record
    from workbench.api.report import Report, load
    from workbench.errors import WorkbenchError
    from workbench.notebook import load_ipython_extension, unload_ipython_extension

__all__ = [
    "Finding",
    "Report",
    "WorkbenchError",
    "load",
    "load_ipython_extension",
    "record",
    "unload_ipython_extension",
]

# Importing is put off until a name is used, so that pytest and IPython can load the package for next to nothing.
_HOMES = {
    "Finding": "api.findings",
    "Report": "api.report",
    "WorkbenchError": "errors",
    "load": "api.report",
    "load_ipython_extension": "notebook",
    "record": "api.recording",
    "unload_ipython_extension": "notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
