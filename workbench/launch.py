"""Runs a script or a module as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from workbench.errors import WorkbenchError


def own_rank() -> int | None:
    """This process's place among those that `torchrun` has started."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def prepare(target: str, arguments: list[str], is_module: bool) -> tuple[CodeType, dict[str, Any]]:
    """Set up `__main__`, `sys.argv` and `sys.path`. `runpy` would undo them at the end, and take the variables along."""
    main = ModuleType("__main__")
    if is_module:
        sys.path[0] = os.getcwd()  # noqa: PTH109
        spec = _find(target)
        spec = _find(f"{target}.__main__") if spec.submodule_search_locations is not None else spec
        loader: Any = spec.loader
        code, path = loader.get_code(spec.name), spec.origin or target
        main.__spec__, main.__package__ = spec, spec.parent
    else:
        if not Path(target).is_file():
            raise WorkbenchError(f"Cannot run {target}: there is no such file.")
        path = str(Path(target).absolute())
        sys.path[0] = str(Path(target).resolve().parent)
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        loader.set_data = lambda *args, **kwargs: None  # python keeps no bytecode of a script
        code = loader.get_code("__main__")
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.argv = [path if is_module else target, *arguments]
    sys.modules["__main__"] = main
    return code, vars(main)


def _find(name: str) -> importlib.machinery.ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError) as error:
        raise WorkbenchError(f"Cannot run the module {name}: {error}.") from None
    if spec is None:
        raise WorkbenchError(f"Cannot run the module {name}: there is no such module.")
    return spec


def run(code: CodeType, namespace: dict[str, Any]) -> BaseException | None:
    """Returns whatever ended the program, with a traceback that starts in it."""
    try:
        exec(code, namespace)
    except BaseException as error:
        return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    return None
