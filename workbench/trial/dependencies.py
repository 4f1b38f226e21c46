"""Which earlier cells a cell needs, judged from their source."""

import ast
import re
from collections.abc import Collection, Sequence

from workbench.syntax import variables
from workbench.syntax.code import Function, parse
from workbench.trace.records import Source

_SETS_UP = re.compile(
    r"seed\(|set_default_\w+\(|set_num_threads|sys\.path|chdir\(|environ|^\s*%(cd|env|run)\b|import \*", re.MULTILINE
)
_ONLY_LOOKS = {"print", "display", "len", "type", "repr", "str", "plot", "show", "imshow", "save", "help", "item"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Cell:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.binds: set[str] = set()
        self.imports: set[str] = set()
        self.needs: set[str] = set()
        self.may_change: set[str] = set()
        self.needs_later: set[str] = set()
        """What its functions look up when they are called, which a later cell may define."""
        for statement in parse(source.text).body:
            self._add(statement)

    def _add(self, statement: ast.stmt) -> None:
        if isinstance(statement, _DEFINITIONS):
            own = variables.binds(statement) | {part.arg for part in ast.walk(statement) if isinstance(part, ast.arg)}
            self.needs |= variables.reads(statement) - own - self.binds
            self.needs_later |= variables.reads(statement) - own
            self.binds.add(statement.name)
            return
        self.needs |= variables.reads(statement) - self.binds
        self.binds |= variables.binds(statement)
        for part in ast.walk(statement):
            if isinstance(part, ast.alias):
                self.imports.add((part.asname or part.name).partition(".")[0])
            elif isinstance(part, Function):
                self.binds.add(part.name)
            elif isinstance(part, (ast.Attribute, ast.Subscript)) and not isinstance(part.ctx, ast.Load):
                self.may_change.add(variables.root(part))
            elif isinstance(part, ast.Expr) and variables.called(part.value) not in {"", *_ONLY_LOOKS}:
                self.may_change |= variables.reads(part)
            elif isinstance(part, ast.For) and any(
                isinstance(inner, (ast.Assign, ast.AugAssign)) for inner in part.body
            ):
                self.may_change |= variables.reads(part.iter)
        self.binds |= self.imports


def cells_needed(history: Sequence[Source], failed: Collection[int], required: Collection[int]) -> list[Source]:
    """The last cell of `history` and, in order, those that define or may change what it uses."""
    latest = {source.text: source for source in history}
    cells = [_Cell(source) for source in history if latest[source.text] is source or source.cell in required]
    modules = {name for cell in cells for name in cell.imports}
    late: set[str] = set()
    while True:
        chosen, needed = [cells[-1]], cells[-1].needs | late
        for cell in reversed(cells[:-1]):
            changes = cell.may_change & needed - modules or _SETS_UP.search(cell.source.text)
            if cell.binds & needed or cell.source.cell in required or (changes and cell.source.cell not in failed):
                chosen.append(cell)
                needed = needed - cell.binds | cell.needs
        if (wanted := {name for cell in chosen for name in cell.needs_later}) <= late:
            return [cell.source for cell in reversed(chosen)]
        late |= wanted
