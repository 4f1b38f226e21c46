"""Stands in for the functions of Colab that ask the browser, which a replay does not have."""

import contextlib
import importlib
from typing import Any

_RESULTS: dict[str, dict[str, Any]] = {
    "drive": {"mount": None, "flush_and_unmount": None},  # the drive that the kernel has mounted is there already
    "userdata": {"get": "not-available-in-a-replay"},
    "auth": {"authenticate_user": None},
    "files": {"upload": {}, "download": None},  # what was uploaded is on the disk
    "output": {"enable_custom_widget_manager": None, "disable_custom_widget_manager": None},
}
"""For each module of `google.colab`, what its functions return in a replay."""


def do_without_the_browser() -> None:
    for module_name, results in _RESULTS.items():
        with contextlib.suppress(ImportError):
            module = importlib.import_module(f"google.colab.{module_name}")
            for name, result in results.items():
                setattr(module, name, _returning(result))


def _returning(result: object) -> Any:
    return lambda *args, **kwargs: result
