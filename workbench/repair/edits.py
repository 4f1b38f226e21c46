"""A repair as data: splices in the user's source, and the edits of whole lines that they come to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from workbench.syntax.code import Code, parse
from workbench.trace.records import Source

Action = Literal[
    "out_of_place",
    "own_copy",  # out of place, on an argument that the caller will no longer see changed
    "clone",
    "keep_copies",
    "copy_array",
    "save_for_backward",
    "detach_state",
    "restart_state",
    "detach_stored",
    "detach_constant",
    "detach_shared",
    "detach_logged",
    "reset",
    "recompute",
    "no_cache",
    "move_forward",
    "move_write",
    "move_checked_write",
    "retain",
    "create_graph",
    "no_grad",
    "no_grad_loop",
    "plain_buffer",
    "clone_view",
    "guard",
    "no_broadcast",
]

KEEPS_GRADIENTS: frozenset[Action] = frozenset(
    {"out_of_place", "clone", "keep_copies", "copy_array", "save_for_backward"}
)
"""After these, backward gives what it would have given had every saved tensor been copied."""


class Edit(NamedTuple):
    source: int
    line: int
    remove: int
    insert: str


class Splice(NamedTuple):
    """New text for a range of a source. Columns count UTF-8 bytes."""

    code: Code
    start: tuple[int, int]
    end: tuple[int, int]
    text: str


@dataclass(frozen=True)
class Repair:
    action: Action
    subject: str
    splices: tuple[Splice, ...]
    loses: tuple[str, ...] = ()
    """The parameters that this backward would no longer reach at all."""
    weakens: tuple[str, ...] = ()
    """The parameters that it would no longer reach by this way."""
    drops_retain_graph: bool = False
    also_repairs: int = 0
    """How many other findings its edits take care of."""

    def plus(self, splices: Iterable[Splice]) -> "Repair":
        return replace(self, splices=tuple(dict.fromkeys((*self.splices, *splices))))

    def edits(self) -> list[Edit]:
        """Empty if the splices get in each other's way or do not leave valid Python."""
        by_code: dict[Code, list[Splice]] = defaultdict(list)
        for splice in self.splices:
            by_code[splice.code].append(splice)
        found = [_edits(code, sorted(splices, key=lambda s: (s.start, s.end))) for code, splices in by_code.items()]
        return [edit for edits in found for edit in edits] if all(found) else []

    def edited(self, sources: Sequence[Source]) -> dict[Source, str]:
        """The new text of each source that it changes."""
        edits = self.edits()
        return {
            sources[index]: _apply(sources[index].text, [edit for edit in edits if edit.source == index])
            for index in dict.fromkeys(edit.source for edit in edits)
        }


def _apply(text: str, edits: Iterable[Edit]) -> str:
    lines = text.split("\n")
    for edit in sorted(edits, key=lambda edit: -edit.line):
        lines[edit.line - 1 : edit.line - 1 + edit.remove] = edit.insert.split("\n")[:-1]
    return "\n".join(lines)


def _edits(code: Code, splices: list[Splice]) -> list[Edit]:
    if any(one.end > other.start for one, other in pairwise(splices)):
        return []
    groups: list[list[Splice]] = []
    for splice in splices:
        if groups and splice.start[0] <= groups[-1][-1].end[0]:
            groups[-1].append(splice)
        else:
            groups.append([splice])
    edits = [edit for group in groups if (edit := _edit(code, group))]
    return edits if parse(_apply("\n".join(code.lines), edits)).body else []


def _edit(code: Code, group: list[Splice]) -> Edit | None:
    first, last = group[0].start[0], group[-1].end[0]
    old = [*code.lines, ""][first - 1 : last]
    data = "".join(line + "\n" for line in old).encode()

    def offset(position: tuple[int, int]) -> int:
        return sum(len(line.encode()) + 1 for line in old[: position[0] - first]) + position[1]

    for splice in reversed(group):
        data = data[: offset(splice.start)] + splice.text.encode() + data[offset(splice.end) :]
    new = data.decode().split("\n")[:-1]
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    while old and new and old[0] == new[0]:
        old, new, first = old[1:], new[1:], first + 1
    return Edit(code.index, first, len(old), "".join(line + "\n" for line in new)) if old or new else None
