"""What every way of repairing is given."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from workbench.diagnose.fault import Fault
from workbench.graph.run import Run
from workbench.repair import splices
from workbench.repair.edits import Repair, Splice
from workbench.syntax.code import Code, Loop, Program, Spot


@dataclass
class Context:
    run: Run
    program: Program
    fault: Fault

    @property
    def subject(self) -> str:
        return next(iter(self.fault.names), "")

    def spot(self, site: int) -> Spot | None:
        return self.program.innermost(site)

    def saving_spots(self) -> list[tuple[Spot | None, list[int]]]:
        """Each expression that saved, with the positions of its conflicts."""
        found: dict[object, tuple[Spot | None, list[int]]] = {}
        for position, conflict in enumerate(self.fault.conflicts):
            spot = self.spot(self.run.trace.site_of(conflict.node))
            found.setdefault(spot and spot.node, (spot, []))[1].append(position)
        return list(found.values())

    def meeting(self, one: int, other: int) -> tuple[Code, ast.stmt, ast.stmt] | None:
        """The two statements of one block in which the stacks of two sites part."""
        for first, second in zip(self.program.spots(one), self.program.spots(other), strict=False):
            if first.scope is not second.scope:
                return None
            if first.statement is not second.statement:
                return in_one_block(first.code, first.statement, second.statement)
        return None

    def loop_statement(self, loop: int) -> tuple[Code, Loop, int] | None:
        """A loop of the trace in the user's source, with the depth of its frame."""
        record = self.run.notes.loops[loop]
        header = self.run.notes.frames[record.header]
        code = self.program.code(header.source)
        for node in code.statements if header.user else ():
            if isinstance(node, Loop) and node.lineno <= header.line <= node.body[0].lineno:
                return code, node, record.depth
        return None

    def torch(self, code: Code) -> list[Splice]:
        sources = self.run.notes.sources
        cells = [other for other in self.program.codes() if sources[other.index].cell and sources[code.index].cell]
        return splices.needs_torch(code, cells)


def in_one_block(code: Code, one: ast.stmt, other: ast.stmt) -> tuple[Code, ast.stmt, ast.stmt] | None:
    for outer in code.around(one):
        if isinstance(outer, ast.stmt):
            for theirs in code.around(other):
                if theirs is not outer and theirs in code.block(outer):
                    return code, outer, theirs
    return None


Way = Callable[[Context], Iterator[Repair]]
"""Yields the repairs that it is sure of, and nothing otherwise."""
