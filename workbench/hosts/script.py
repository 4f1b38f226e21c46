"""Runs a script or a module as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.files import explaining_failure


class MainModule(NamedTuple):
    """A program that is ready to run."""

    code: CodeType
    namespace: dict[str, Any]


def prepare(target: str, arguments: list[str], is_module: bool) -> MainModule:
    """Compile the program, and set up `__main__`, `sys.argv` and `sys.path` for it.

    `runpy` would undo them at the end, and take the program's variables along.
    """
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None)
    if is_module:
        code = _load_module(target, main)
        sys.argv = [str(main.__file__), *arguments]
    else:
        code = _load_script(target, main)
        sys.argv = [target, *arguments]
    sys.modules["__main__"] = main
    return MainModule(code, vars(main))


def _load_script(target: str, main: ModuleType) -> CodeType:
    script = Path(target)
    with explaining_failure("run", target):
        if not script.is_file():
            raise WorkbenchError(f"Cannot run {target}: there is no such file.")
        main.__file__ = str(script.absolute())
        sys.path[0] = str(script.resolve().parent)
        loader: Any = importlib.machinery.SourceFileLoader("__main__", main.__file__)
        loader.set_data = lambda *args, **kwargs: None  # python keeps no bytecode of a script
        main.__loader__ = loader
        return loader.get_code("__main__")


def _load_module(name: str, main: ModuleType) -> CodeType:
    sys.path[0] = str(Path.cwd())
    spec = _find(name)
    is_package = spec.submodule_search_locations is not None
    if is_package:
        spec = _find(f"{name}.__main__")
    loader: Any = spec.loader
    vars(main).update(__file__=spec.origin or name, __loader__=loader, __spec__=spec, __package__=spec.parent)
    return loader.get_code(spec.name)


def _find(name: str) -> importlib.machinery.ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError) as error:
        raise WorkbenchError(f"Cannot run the module {name}: {error}.") from None
    if spec is None:
        raise WorkbenchError(f"Cannot run the module {name}: there is no such module.")
    return spec


def run(code: CodeType, namespace: dict[str, Any]) -> BaseException | None:
    """Run the program. Return the exception that ended it, if any, with a traceback that starts in the program."""
    try:
        exec(code, namespace)
    except BaseException as error:
        assert error.__traceback__ is not None
        return error.with_traceback(error.__traceback__.tb_next)
    return None
