"""Carries a repair from the text of a source to the bytes of its file: as a patch, or into the file itself.

A trace holds a file's text as Python reads it, without its encoding, BOM and line ends. Every line that a repair leaves
alone keeps its bytes, and a new line gets the encoding and the line end of its neighbours.
"""

import codecs
import difflib
import importlib.util
import io
import os
import re
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.errors import WorkbenchError
from workbench.files import check_writable, explaining_failure, write_atomically
from workbench.trace.records import Source

SIGNATURE = b"A repair by autograd-workbench"
"""How a patch begins. `git apply` skips what comes before the first file."""

_LINE_ENDS = b"\r\n"
_SPECIAL_IN_NAME = re.compile(rb'[^!-~]|["\\]')


class FileChange(NamedTuple):
    path: Path
    old: bytes
    new: bytes

    def diff(self) -> list[str]:
        """Return the lines of a unified diff for people to read, without its heading."""
        old, new = (importlib.util.decode_source(data).removesuffix("\n").split("\n") for data in (self.old, self.new))
        return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def changes_to_files(edited: Mapping[Source, str]) -> list[FileChange]:
    """Return what these new texts do to files. Raise if a file no longer has the text that was recorded."""
    return [_change(source, text) for source, text in edited.items() if source.cell is None]


def apply_changes(changes: Sequence[FileChange]) -> None:
    """Write the files. If one of them has changed or cannot be written, raise before any is touched."""
    for change in changes:
        if _read(change.path) != change.old:
            raise _has_changed(change.path)
        if not os.access(change.path, os.W_OK):
            raise WorkbenchError(f"Cannot write {change.path}: it is read-only.")
        check_writable(change.path)
    for change in changes:
        write_atomically(change.path, change.new)


def folder_to_apply_in(changes: Sequence[FileChange], current: Path) -> Path:
    """Return the current folder if all the files are within it, since git skips those that are not."""
    if all(change.path.is_relative_to(current) for change in changes):
        return current
    return Path(os.path.commonpath([change.path.parent for change in changes]))


def as_patch(title: str, changes: Sequence[FileChange], folder: Path) -> bytes:
    """Return a patch that `git apply` takes in this folder. In a repository, git wants paths from its top."""
    top = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    heading = b"%s: %s\n\n" % (SIGNATURE, title.replace("\n", " ").encode(errors="backslashreplace"))
    return heading + b"".join(line for change in changes for line in _patch_lines(change, top))


def _change(source: Source, new_text: str) -> FileChange:
    path = Path(source.name).resolve()
    old = _read(path)
    try:
        old_text = importlib.util.decode_source(old)
    except (SyntaxError, ValueError):
        raise _has_changed(path) from None
    if _lines_of(old_text) != _lines_of(source.text):
        raise _has_changed(path)
    return FileChange(path, old, _with_new_lines(old, _lines_of(old_text), _lines_of(new_text)))


def _read(path: Path) -> bytes:
    with explaining_failure("read", path):
        return path.read_bytes()


def _has_changed(path: Path) -> WorkbenchError:
    return WorkbenchError(f"{path} has changed since it was recorded, so the repair may no longer fit it.")


def _lines_of(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n")


def _with_new_lines(data: bytes, old_lines: list[str], new_lines: list[str]) -> bytes:
    """Return a file's bytes, with those of its lines replaced that differ between the two texts."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    mark = codecs.BOM_UTF8 if encoding == "utf-8-sig" else b""
    lines = data.removeprefix(mark).splitlines(keepends=True)
    lacks_last_end = not _end_of(lines[-1])
    if lacks_last_end:
        lines[-1] += _end_of(lines[0]) or b"\n"

    result = []
    matcher = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False)
    for action, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if action == "equal":
            result += lines[old_start:old_end]
        else:
            line_end = _end_of(lines[min(old_start, len(lines) - 1)])
            result += [line.encode(encoding.removesuffix("-sig")) + line_end for line in new_lines[new_start:new_end]]
    if lacks_last_end:
        result[-1] = result[-1].rstrip(_LINE_ENDS)
    return mark + b"".join(result)


def _end_of(line: bytes) -> bytes:
    return line.removeprefix(line.rstrip(_LINE_ENDS))


def _patch_lines(change: FileChange, top: Path) -> Iterator[bytes]:
    name = os.fsencode(change.path.relative_to(top).as_posix())
    old_name = _quoted(b"a/" + name)
    new_name = _quoted(b"b/" + name)
    yield b"diff --git %s %s\n" % (old_name, new_name)
    old = io.BytesIO(change.old).readlines()  # to git, only "\n" ends a line
    new = io.BytesIO(change.new).readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, old_name, new_name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _quoted(name: bytes) -> bytes:
    """Return a name as git writes one that has spaces or other special characters."""
    escaped = _SPECIAL_IN_NAME.sub(lambda special: b"\\%03o" % ord(special[0]), name)
    return name if escaped == name else b'"%s"' % escaped
