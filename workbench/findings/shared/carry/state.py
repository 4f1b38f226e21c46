"""Repairs that replace a hidden state once its iteration's backward is over."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.card import name_of
from workbench.findings.shared.carry.carry import BackwardFinding, Carry
from workbench.findings.shared.carry.detaching import DETACH, imports_for, paths_beside, reassignments
from workbench.findings.shared.carry.effects import with_effects_of_detaching
from workbench.findings.shared.carry.stored import carried_tensors, detached_at_stores
from workbench.findings.words import named, quoted, quoted_or
from workbench.source import blocks, usage, variables
from workbench.source.code import Function
from workbench.source.containers import Steps, whole_of
from workbench.source.edits import Replacement
from workbench.source.program import SourceLocation
from workbench.source.stores import Store
from workbench.trace.records import GLOBAL, Holder

_DEEPEST_CONTAINERS = 3
_MOST_STATES = 16


class _State(NamedTuple):
    name: str
    paths: list[Steps]
    """The ways to its tensors."""


class _Place(NamedTuple):
    """A function on the way to the backward that can assign to all the carried states."""

    location: SourceLocation
    states: list[_State]

    def replacing(self, context: Context, template: str) -> list[Replacement]:
        lines = reassignments(dict(self.states), template)
        if not lines:
            return []
        imports = imports_for(context, self.location.code, *lines)
        return [blocks.insert_at_end_of_block(self.location, lines), *imports]


def detach_state(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    place = _find_place(context, finding)
    replacements = place.replacing(context, DETACH) if place else _detached_at_stores(context, finding)
    subject, other_name = _names(finding, place)
    repair = Repair(
        f"Detach {subject} at the end of each iteration.",
        f"{other_name}Its value carries on, and gradients stop at the start of each iteration "
        "(truncated backpropagation through time).",
        replacements,
        keeps_gradients=False,
        choose_if="each batch continues the one before",
    )
    yield from with_effects_of_detaching(context, finding, repair)


def restart_state(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    place = _find_place(context, finding)
    if place is None:
        return
    subject, _ = _names(finding, place)
    torch = context.torch_in(place.location.code)
    replacements = place.replacing(context, torch.name + ".zeros_like({})")
    repair = Repair(
        f"Start {subject} from zero in each iteration.",
        "Nothing is remembered from one iteration to the next.",
        [*replacements, *torch.replacements] if replacements else [],
        keeps_gradients=False,
        choose_if="the batches are unrelated",
    )
    yield from with_effects_of_detaching(context, finding, repair)


def _names(finding: BackwardFinding, place: _Place | None) -> tuple[str, str]:
    """Return what the title calls the state, and a sentence on the name that the edit has to use for it, if another."""
    assert finding.carry is not None
    on_the_card = name_of(finding.carry)
    if place is None:
        return quoted_or(on_the_card, "the state"), ""
    in_the_edit = [state.name for state in place.states]
    if len(in_the_edit) > 1 or not on_the_card or on_the_card.startswith(in_the_edit[0]):
        return named(in_the_edit), ""
    scope = place.location.scope
    where = f"In {quoted(scope.name)}" if isinstance(scope, Function) else "In the loop"
    return quoted(on_the_card), f"{where} it goes by the name {quoted(in_the_edit[0])}. "


def _detached_at_stores(context: Context, finding: BackwardFinding) -> list[Replacement]:
    tensors = carried_tensors(context, finding)
    if any(tensor.store and _is_used_afterwards(tensor.store) for tensor in tensors):
        return []
    return detached_at_stores(context, tensors)


def _is_used_afterwards(store: Store) -> bool:
    """Detaching `h = cell(x, h)` right there would also cut it off from its own iteration's loss."""
    code, word = store.code, variables.last_word(store.assignment.target)
    later = (s for s in code.statements_in(code.scope(store.statement)) if s.lineno > store.statement.lineno)
    return bool(code.loops(store.statement)) or any(word in variables.words_in(statement) for statement in later)


def _find_place(context: Context, finding: BackwardFinding) -> _Place | None:
    """Return the innermost function around the backward that has a name for each of the states."""
    carry = finding.carry
    assert carry is not None
    reading = context.trace.stack(carry.read.site)
    failing = context.trace.stack(finding.backward.site)
    loop_depth = context.run.notes.loops[carry.loop].depth
    for location in reversed(context.program.locations(finding.backward.site)):
        is_same_call = failing[: location.depth] == reading[: location.depth]
        has_the_loop = location.depth == loop_depth
        if (
            location.depth >= loop_depth
            and is_same_call
            and (place := _place_at(context, carry, location, has_the_loop))
        ):
            return place
    for location in context.program.locations(carry.read.site):  # the backward runs while a generator waits
        statements = location.code.statements_in(location.scope)
        yields = [each for each in statements if isinstance(each, ast.Expr) and isinstance(each.value, ast.Yield)]
        if len(yields) == 1 and (place := _place_at(context, carry, location._replace(node=yields[0]), True)):
            return place
    return None


def _place_at(context: Context, carry: Carry, location: SourceLocation, has_the_loop: bool) -> _Place | None:
    states: dict[str, _State] = {}
    for holders in carry.holders:
        holder = _best_holder(location, holders, has_the_loop)
        if holder is None:
            return None
        for each in (holder, *_in_other_layers(context, carry, holder)):
            whole = whole_of(each)
            states.setdefault(whole.name, _State(whole.name, paths_beside(context, each, whole.steps)))
        if len(states) > _MOST_STATES:
            return None
    return _Place(location, list(states.values())) if states else None


def _best_holder(location: SourceLocation, holders: tuple[Holder, ...], has_the_loop: bool) -> Holder | None:
    """Return a name that this frame can assign to, so that the next iteration sees the new value."""
    usable = [holder for holder in holders if _can_assign(location, holder, has_the_loop)]
    if location.loops:  # of two names for one tensor, as after `prev = out`, the one that is read first carries it
        body = location.loops[-1].body
        usable.sort(key=lambda holder: usage.reads_first(body, holder.root) is False)
    return usable[0] if usable else None


def _in_other_layers(context: Context, carry: Carry, holder: Holder) -> list[Holder]:
    """Return the same attribute of the model's other layers, where one line keeps a state for each of them."""
    sites = {context.trace.site_of(edge.producer) for edge in carry.crossings}
    lines = {context.trace.frame_at(site) for site in sites}
    attribute = whole_of(holder).name.rpartition(".")[2]
    found = []
    for node, other in context.run.notes.snapshots[-1].holders if holder.steps and context.run.notes.snapshots else ():
        is_alike = other.root == holder.root and whole_of(other).name.endswith(f".{attribute}")
        if is_alike and context.trace.frame_at(context.trace.site_of(node)) in lines:
            found.append(other)
    return found


def _can_assign(location: SourceLocation, holder: Holder, has_the_loop: bool) -> bool:
    scope, state = location.scope, whole_of(holder)
    is_declared = holder.root in variables.declared(scope)
    is_shadowed = isinstance(scope, Function) and holder.root in variables.binds(scope) and not is_declared
    is_visible = holder.depth == location.depth or (holder.depth == GLOBAL and not is_shadowed)
    is_mentioned = holder.root in variables.reads(scope) | variables.binds(scope)
    if not is_visible or not is_mentioned or len(state.steps) > _DEEPEST_CONTAINERS:
        return False
    is_plain_variable = state.name == holder.root
    is_assigned_in_loop = has_the_loop and holder.root in variables.binds(*location.loops)
    return not is_plain_variable or is_declared or is_assigned_in_loop
