"""Finds the line that switched the recording of gradients off."""

import ast
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.shared.learning.lines import all_statements
from workbench.source import variables
from workbench.source.code import Code, Function

_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")


class Switch(NamedTuple):
    code: Code
    statement: ast.stmt
    """A `with`, a decorated function, or a call that stands alone."""
    expression: ast.expr

    @property
    def line(self) -> tuple[int, int]:
        return self.code.index, self.expression.lineno

    @property
    def name(self) -> str:
        return _name(self.expression)

    @property
    def stays_off(self) -> bool:
        return isinstance(self.statement, ast.Expr)


def switch_around(context: Context, site: int) -> Switch | None:
    """Return the innermost `with` or decorator that switches gradients off around a site."""
    for location in reversed(context.program.locations(site)):
        for outer in location.code.enclosing(location.statement):
            if switches := _switches_of(location.code, outer):
                return switches[0]
    return None


def all_switches(context: Context) -> list[Switch]:
    return [switch for code, node in all_statements(context) for switch in _switches_of(code, node)]


def _switches_of(code: Code, statement: ast.AST) -> list[Switch]:
    if isinstance(statement, ast.With):
        expressions = [item.context_expr for item in statement.items]
    elif isinstance(statement, Function):
        expressions = statement.decorator_list
    elif isinstance(statement, ast.Expr) and variables.called(statement.value) == "set_grad_enabled":
        expressions = [statement.value]
    else:
        return []
    return [Switch(code, statement, each) for each in expressions if _switches_off(each)]


def _switches_off(expression: ast.expr) -> bool:
    given = (
        [*expression.args, *(each.value for each in expression.keywords)] if isinstance(expression, ast.Call) else []
    )
    mode = getattr(given[0], "value", None) if given else None
    name = _name(expression)
    switches_on = (name == "set_grad_enabled" and mode is True) or (name == "inference_mode" and mode is False)
    return name in _SWITCHES and not switches_on


def _name(expression: ast.expr) -> str:
    return variables.called(expression) or variables.last_word(expression)
