"""Moves or copies statements to a later place, where that gives the same values from newer weights."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.rerun import statements
from workbench.findings.words import named
from workbench.source import blocks, usage, variables
from workbench.source.code import Code
from workbench.source.remembering import remembered
from workbench.source.renaming import renamed

_DRAWING = ("rand", "randn", "randint", "rand_like", "randn_like", "randperm", "sample", "rsample")


class Route(NamedTuple):
    """The way from where some values are computed to where they are needed."""

    home: Code
    above: Sequence[ast.stmt]
    """The statements that stand between, from the top of their function or cell."""
    code: Code
    users: list[ast.stmt]
    """The statements that need the values. The new lines go before the first of them."""
    passed: Sequence[ast.AST] = ()
    """What else runs between `above` and the users: a loop's header, and the top of its body."""
    repeats: bool = False
    """Whether the users are in a loop that the statements are not in."""
    after: ast.stmt | None = None
    """If this is set, the new lines go after this statement instead."""


def computed_later(context: Context, route: Route, starts: list[ast.stmt]) -> Repair | None:
    """Return the repair that runs the starts, and all that their results go through, just before the users."""
    needed = statements.with_their_flow(route.above, starts, route.users)
    if not needed:
        return None
    kept = _still_needed_in_place(route, needed)
    if kept or route.repeats:
        repeatable = statements.with_first_values(route.above, needed)
        if repeatable is None:
            return None
        needed = repeatable
        kept = _still_needed_in_place(route, needed)
    repeated = needed if route.repeats else kept
    if not all(statements.can_move(context, statement) for statement in needed):
        return None
    if not all(statements.can_repeat(context, statement) for statement in repeated) or _inputs_change(route, needed):
        return None

    lines = renamed(blocks.lines_of(route.home, needed), _names_to_avoid(route, needed))
    removals = blocks.take_out(route.home, [statement for statement in needed if statement not in kept])
    if route.after:
        replacements = [*removals, blocks.insert_after(route.code, route.after, lines)]
    else:
        replacements = [*removals, blocks.insert_before(route.code, route.users[0], lines)]
    subject = _subject(route, starts, needed)
    if repeated:
        title = f"Compute {subject} again from the current weights."
        effect = "The gradients are those of the current weights. It costs one more forward pass."
        if any(variables.calls(statement, *_DRAWING) for statement in repeated):
            effect += " It also draws new random numbers."
        choose_if = f"the weights behind {subject} should learn from it"
        return Repair(title, effect, replacements, keeps_gradients=False, choose_if=choose_if)
    title = f"Compute {subject} after the weights have changed."
    return Repair(title, "The gradients are those of the updated weights.", replacements, keeps_gradients=False)


def _still_needed_in_place(route: Route, needed: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that also have to stay, because something on the way reads their results."""
    if route.home is not route.code:
        return needed
    kept: list[ast.stmt] = []
    for statement in reversed(needed):
        later = [each for each in route.above[route.above.index(statement) + 1 :] if each not in needed or each in kept]
        results = usage.defines(statement)
        is_read = usage.touches(results, usage.uses(*later, *route.passed))
        has_hidden_results = not results or any("." in path for path in results)
        if is_read or has_hidden_results or _is_skipped_with_users(route, statement):
            kept.insert(0, statement)
    return kept


def _is_skipped_with_users(route: Route, statement: ast.stmt) -> bool:
    """Return whether the users are under an `if` that the statement is not under."""
    block = route.home.block(statement)
    for outer in route.code.enclosing(route.after or route.users[0]):
        if outer in block:
            return False
        if isinstance(route.code.parent.get(outer), ast.If):
            return True
    return False


def _inputs_change(route: Route, needed: list[ast.stmt]) -> bool:
    """Return whether a variable that the statements read would mean something else in the new place."""
    loop_body = route.users if route.repeats else []
    for statement in needed:
        later = [each for each in route.above[route.above.index(statement) + 1 :] if each not in needed]
        rebound = _rebound(*later, *route.passed, *loop_body) - variables.binds(*needed)
        if rebound & {path.partition(".")[0] for path in usage.uses(statement)}:
            return True
    return False


def _rebound(*nodes: ast.AST) -> set[str]:
    """Return the variables that get another value. An update such as `w -= step` leaves it the same tensor."""
    updates = [part.target for node in nodes for part in ast.walk(node) if isinstance(part, ast.AugAssign)]
    return variables.binds(*nodes) - variables.binds(*updates)


def _names_to_avoid(route: Route, needed: list[ast.stmt]) -> dict[str, str]:
    """Return new names for the statements' own variables that have been given another use on the way."""
    taken = _variables_in(route.code)
    new_names = {}
    for statement in needed:
        later = [each for each in route.above[route.above.index(statement) + 1 :] if each not in needed]
        for name in variables.binds(statement) & variables.binds(*later, *route.passed):
            new_names[name] = f"other_{name}"
            while new_names[name] in taken:
                new_names[name] += "_"
    return new_names


@remembered
def _variables_in(code: Code) -> set[str]:
    return {node.id for node in code.nodes if isinstance(node, ast.Name)}


def _subject(route: Route, starts: list[ast.stmt], needed: list[ast.stmt]) -> str:
    """Return the first result, or for a loop what the users take from the statements."""
    if isinstance(starts[0], ast.Assign) and not route.repeats:
        return named(sorted(usage.defines(starts[0])))
    used = [path for path in sorted(usage.defines(*needed)) if usage.reads_first(route.users, path)]
    return named(used) or "the forward pass"
