"""Finds the text of a running function in a file that may have been edited since Python loaded it.

Python keeps no source. A function has only line numbers, which point at other lines once its file has changed. And
IPython's `%autoreload` compiles an edited function by itself, so that its numbers never were the file's. So the text is
compiled again, and the two functions are compared step by step. If they do the same, the file's positions are taken.
"""

import dis
import functools
import importlib.machinery
import inspect
import sys
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import psutil

from workbench.capture import compat
from workbench.capture.program.bytecode import Positions
from workbench.capture.program.libraries import is_installed, is_internal
from workbench.capture.program.sources import read_source, texts_seen
from workbench.trace.records import Source
from workbench.trace.trace import Notes

_PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOT_TAKEN"}
"""Whether the compiler puts these in depends on the layout of the text, and on the imports around it."""
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class InFile(NamedTuple):
    source: Source
    """It has no text if the code that runs is not to be found any more."""
    positions: Positions | None = None
    """Those of the instructions in that text, if they are not the code's own."""


def find_in_file(frame: FrameType, source: Source) -> InFile:
    """Return the text that a frame runs: the file's present one if it has that code, or else one that was read before."""
    code = frame.f_code
    if not _may_be_outdated(code, frame.f_globals):
        return InFile(source)
    for text in reversed(texts_seen(source.name)):
        if twin := _twin_in(text, code):
            return InFile(text, _positions_from(twin, code))
    return InFile(Source(source.name))


def outdated_modules() -> list[str]:
    """Return the files of the user's imported modules that no longer have the functions which this process has loaded."""
    files = set()
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is ModuleType else {}
        file = namespace.get("__file__")
        if not isinstance(file, str) or is_installed(file) or is_internal(file):
            continue
        own_code = [code for code in _code_in(namespace) if code.co_filename == file]
        if any(_may_be_outdated(code, namespace) and not _twin_in(read_source(file), code) for code in own_code):
            files.add(file)
    return sorted(files)


def changed_files(notes: Notes) -> list[str]:
    """Return the user's files that no longer have the text which a trace holds for them."""
    sources = [notes.sources[index] for index in {frame.source for frame in notes.frames if frame.user}]
    files = [source for source in sources if source.cell is None and Path(source.name).is_file()]
    return sorted({source.name for source in files if source != read_source(source.name)})


def _code_in(namespace: Mapping[str, Any]) -> list[CodeType]:
    """Return the code of a module's functions, and of the methods of its classes."""
    values = list(namespace.values())
    methods = [member for value in values if issubclass(type(value), type) for member in vars(value).values()]
    return [inspect.unwrap(each).__code__ for each in (*values, *methods) if _is_plain_function(each)]


def _is_plain_function(value: object) -> bool:
    return type(value) is FunctionType and type(inspect.unwrap(value)) is FunctionType


def _twin_in(text: Source, code: CodeType) -> CodeType | None:
    """Return the function in a text that has this one's name and does the same, if it is clear which that is."""
    meaning = _meaning_of(code)
    namesakes = [other for other in _functions_in(text).get(code.co_name, []) if _has_the_name_of(other, code)]
    twins = [other for other in namesakes if _meaning_of(other) == meaning]
    if len({twin.co_qualname for twin in twins}) != 1:
        return None
    return min(twins, key=lambda twin: abs(twin.co_firstlineno - code.co_firstlineno))


def _may_be_outdated(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    """Code that pytest, a type checker or `torch.compile` has rewritten differs from its file anyway, and is not judged."""
    loader = namespace.get("__loader__")
    if loader is not None and type(loader) is not importlib.machinery.SourceFileLoader:
        return False
    try:
        status = Path(code.co_filename).stat()
    except (OSError, ValueError):
        return False
    # A copy can keep the first of these times, and Windows does not move the second.
    changed_at = max(status.st_mtime, status.st_ctime)
    is_new = changed_at >= psutil.Process().create_time()
    return is_new and not compat.is_rewritten_by_compiler(code)


@functools.lru_cache(maxsize=32)
def _functions_in(source: Source) -> dict[str, list[CodeType]]:
    """Return the code of a text's top level and of all within it, by name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            waiting = [compile(source.text, source.name, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return {}
    found = defaultdict(list)
    while waiting:
        code = waiting.pop()
        found[code.co_name].append(code)
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


def _has_the_name_of(function: CodeType, running: CodeType) -> bool:
    """`%autoreload` compiles a method in a class of its own, so which class that was in is not known."""
    owner, _, within_owner = running.co_qualname.partition(".")
    if owner == "__autoreload_class__":
        return function.co_qualname.endswith(f".{within_owner}")
    return function.co_qualname == running.co_qualname


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _PADDING]


def _meaning_of(code: CodeType) -> list[tuple[str, object]]:
    """Return what each instruction does, without what depends on where the function stands in its file."""
    steps = _steps(code)
    offsets = [step.offset for step in steps]
    meaning = []
    for step in steps:
        argument = step.argval
        if step.opcode in _JUMPS:
            argument = bisect_left(offsets, step.argval)
        elif isinstance(argument, CodeType):
            argument = argument.co_name
        meaning.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    return meaning


def _positions_from(twin: CodeType, code: CodeType) -> Positions:
    """Return a position for each two bytes of the code. Caches and padding get that of the instruction before them."""
    twin_positions = list(twin.co_positions())
    pairs = zip(_steps(code), _steps(twin), strict=True)
    by_offset = {step.offset: twin_positions[twin_step.offset // 2] for step, twin_step in pairs}
    positions = [twin_positions[0]]
    for offset in range(2, len(code.co_code), 2):
        positions.append(by_offset.get(offset, positions[-1]))
    return positions
