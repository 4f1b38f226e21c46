"""Says whose code a frame runs, and reads its text."""

import linecache
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import NamedTuple

from workbench.capture.program.libraries import is_installed, is_internal
from workbench.capture.tracebacks import STAND_IN
from workbench.trace.records import Source

_MOST_TEXTS_OF_A_FILE = 8

CellFinder = Callable[[str], tuple[Source, int] | None]
"""Gives the notebook cell that a code object's file name stands for, and the lines that its numbering leaves out."""


class CodeOrigin(NamedTuple):
    source: Source
    line_offset: int
    user: bool
    internal: bool
    """Part of torch or of the workbench."""


def origin_of(frame: FrameType, find_cell: CellFinder | None) -> CodeOrigin:
    """Return the cell or file that a frame's code comes from, and whose it is."""
    code = frame.f_code
    name = code.co_filename
    if code.co_name in ("__torch_function__", STAND_IN):  # a mode or subclass, passing a call along
        return CodeOrigin(Source(name), 0, user=False, internal=True)
    if find_cell and (cell := find_cell(name)):
        return CodeOrigin(*cell, user=True, internal=False)
    internal = is_internal(name)
    if name.startswith("<"):
        user = name in linecache.cache or (frame.f_globals.get("__name__") == "__main__" and "__" not in code.co_name)
    else:
        user = not (internal or is_installed(name))
    return CodeOrigin(read_source(name) if user else Source(name), 0, user, internal)


_last_read: dict[str, tuple[list[str], Source]] = {}
_texts_seen: dict[str, deque[Source]] = defaultdict(partial(deque, maxlen=_MOST_TEXTS_OF_A_FILE))


def read_source(name: str) -> Source:
    """Return a file's text as it is now. All the functions of an unchanged file share one copy."""
    if name in linecache.cache:  # a traceback may have left an earlier text there
        _read_cached(name)
    linecache.checkcache(name)
    return _read_cached(name)


def texts_seen(name: str) -> Sequence[Source]:
    """Return the last texts that a file was seen to have, oldest first."""
    return _texts_seen[name]


def _read_cached(name: str) -> Source:
    lines = linecache.getlines(name)
    if name not in _last_read or _last_read[name][0] is not lines:
        _last_read[name] = (lines, Source(name, "".join(lines)))
        _texts_seen[name].append(_last_read[name][1])
    return _last_read[name][1]
