"""Writes that autograd forbids: to a leaf, or to certain views."""

import ast
import re
from collections.abc import Iterator

from workbench.diagnose.fault import Event, Fault
from workbench.graph.run import Run
from workbench.syntax import variables
from workbench.syntax.code import Code, Program
from workbench.trace.records import Refusal
from workbench.trace.tables import NONE, between


def find(run: Run, program: Program) -> Iterator[Fault]:
    for refusal in {run.trace.line_at(refusal.site): refusal for refusal in run.notes.refusals}.values():
        fault = Fault("refused", refusal.time, raised=True, names=list(refusal.names), refusal=refusal)
        fault.writes = [Event(refusal.site, refusal.time, call=refusal.call)]
        if refusal.at_use:
            earlier = between(run.trace.writes, 0, refusal.time)
            earlier = earlier[earlier["storage"] == refusal.storage][-1:]
            fault.backward = fault.writes[0]
            fault.writes = [
                Event(int(row["site"]), int(row["time"]), call=run.trace.word(row["call"])) for row in earlier
            ]
        if refusal.made != NONE:
            fault.saved = Event(refusal.made, refusal.time)
        elif found := definition(program, refusal):
            fault.origin = (found[0].index, found[1].lineno)
        yield fault


def definition(program: Program, refusal: Refusal) -> tuple[Code, ast.stmt] | None:
    """The statement that, by the look of it, made the target a leaf or a view."""
    is_leaf = refusal.reason.startswith("leaf")
    for name in refusal.names:
        for word in reversed(re.findall(r"[^\W\d]\w*", name)):
            for code in program.codes():
                for statement in reversed(code.statements):
                    if _defines(code, statement, word, is_leaf):
                        return code, statement
    return None


def _defines(code: Code, statement: ast.stmt, word: str, is_leaf: bool) -> bool:
    if not isinstance(statement, (ast.Assign, ast.Expr)):
        return False
    text = code.text(statement)
    if is_leaf and re.search(rf"\b{re.escape(word)}\.requires_grad(_\(| = True)", text):
        return True
    named = any(variables.key(storing.target) == word for storing in variables.storings(statement))
    return named and (not is_leaf or bool(re.search(r"requires_grad|Parameter\(|\bnn\.[A-Z]", text)))
