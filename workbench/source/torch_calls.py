"""Recognises the calls that train, in lines that may not have run."""

import ast

from workbench.source import variables
from workbench.source.remembering import remembered

BACKWARD_METHODS = ("backward", "manual_backward")
"""The second is Lightning's."""


@remembered
def runs_backward(node: ast.AST) -> bool:
    return bool(variables.calls(node, *BACKWARD_METHODS))


def trains(node: ast.AST) -> bool:
    """Return whether the code runs a backward or takes a step, of an optimizer or of an environment."""
    return runs_backward(node) or bool(variables.calls(node, "step"))
