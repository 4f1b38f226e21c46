"""Changes to the user's source: replacements of any range, and the edits of whole lines that they come to."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from workbench.source.abridging import far_from
from workbench.source.code import Code, Position, parse


class Replacement(NamedTuple):
    """New text for a range of a source."""

    code: Code
    start: Position
    end: Position
    text: str


class Edit(NamedTuple):
    """Remove `remove` lines of a source, starting at `line`, and put the lines of `insert` in their place."""

    source: int
    line: int
    remove: int
    insert: str

    @property
    def new_lines(self) -> list[str]:
        return self.insert.split("\n")[:-1]


def all_or_nothing(parts: list[list[Replacement]]) -> list[Replacement]:
    """Return the replacements of all the parts of an edit, or none if one part has none."""
    return [replacement for part in parts for replacement in part] if all(parts) else []


def as_edits(replacements: Iterable[Replacement]) -> list[Edit]:
    """Return the edits, or none at all if the replacements overlap or do not leave valid Python."""
    by_code: dict[Code, list[Replacement]] = defaultdict(list)
    for replacement in dict.fromkeys(replacements):
        by_code[replacement.code].append(replacement)
    edits = []
    for code, its_replacements in by_code.items():
        its_edits = _edits_of(code, its_replacements)
        if not its_edits:
            return []
        edits += its_edits
    return edits


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    return _edited(text.split("\n"), edits)


def _edited(lines: list[str], edits: Iterable[Edit]) -> str:
    result: list[str] = []
    done = 0
    for edit in sorted(edits, key=lambda edit: (edit.line, edit.remove)):
        start = edit.line - 1
        result += lines[done:start]
        result += edit.new_lines
        done = start + edit.remove
    return "\n".join(result + lines[done:])


class Claims:
    """The ranges of source that some replacements have taken."""

    def __init__(self) -> None:
        self._taken: dict[Code, list[Replacement]] = defaultdict(list)

    def take(self, replacements: Sequence[Replacement]) -> bool:
        """Take the ranges of all these replacements, or of none if one overlaps another's. Return which it was."""
        if not all(map(self._is_free, replacements)):
            return False
        for replacement in replacements:
            insort(self._taken[replacement.code], replacement, key=_extent)
        return True

    def _is_free(self, replacement: Replacement) -> bool:
        taken = self._taken[replacement.code]
        position = bisect_left(taken, _extent(replacement), key=_extent)
        if taken[position : position + 1] == [replacement]:
            return True
        before = taken[max(position - 1, 0) : position]
        after = taken[position : position + 1]
        return not _overlap([*before, replacement, *after])


def _extent(replacement: Replacement) -> tuple[Position, Position]:
    return replacement.start, replacement.end


def _overlap(in_order: list[Replacement]) -> bool:
    return any(one.end > following.start for one, following in pairwise(in_order))


def _edits_of(code: Code, replacements: list[Replacement]) -> list[Edit]:
    replacements = sorted(replacements, key=_extent)
    if _overlap(replacements):
        return []
    edits = [_edit_of(code, group) for group in _sharing_lines(replacements)]
    edits = [edit for edit in edits if edit.remove or edit.insert]
    return edits if edits and _leave_valid_python(code, edits) else []


def _leave_valid_python(code: Code, edits: list[Edit]) -> bool:
    """Parse only what is near the edits. If that fails the whole text decides, as a cut can part `a; b(` from its `)`."""
    changes = [range(edit.line, edit.line + edit.remove) for edit in edits]
    cuts = [Edit(code.index, lines.start, len(lines), "") for lines in far_from(code.tree, changes) if lines]
    abridged = _edited(code.lines, [*edits, *cuts])
    return bool(parse(abridged).body or parse(_edited(code.lines, edits)).body)


def _sharing_lines(replacements: list[Replacement]) -> list[list[Replacement]]:
    groups: list[list[Replacement]] = []
    for replacement in replacements:
        if groups and replacement.start.line <= groups[-1][-1].end.line:
            groups[-1].append(replacement)
        else:
            groups.append([replacement])
    return groups


def _edit_of(code: Code, group: list[Replacement]) -> Edit:
    first_line = group[0].start.line
    last_line = group[-1].end.line
    old = code.lines[first_line - 1 : last_line]
    if last_line > len(code.lines):
        old.append("")
    encoded = [f"{line}\n".encode() for line in old]
    line_starts = [0, *accumulate(map(len, encoded))]

    def offset(position: Position) -> int:
        return line_starts[position.line - first_line] + position.column

    data = b"".join(encoded)
    pieces = []
    done = 0
    for replacement in group:
        pieces += [data[done : offset(replacement.start)], replacement.text.encode()]
        done = offset(replacement.end)
    new = b"".join([*pieces, data[done:]]).decode().split("\n")[:-1]

    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    while old and new and old[0] == new[0]:
        del old[0], new[0]
        first_line += 1
    return Edit(code.index, first_line, len(old), "".join(f"{line}\n" for line in new))
