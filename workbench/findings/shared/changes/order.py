"""Repairs of a write between a forward pass and its backward: move the write, or else redo the forward pass."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.changes.finding import Changed, Occasion
from workbench.findings.shared.in_place import readers
from workbench.findings.shared.optimizers.after_step import detach_after_step
from workbench.findings.shared.optimizers.next_step import is_zeroed_between, next_steps
from workbench.findings.shared.optimizers.own_weights import only_own_weights
from workbench.findings.shared.rerun.after_write import forward_after_write
from workbench.source import blocks, usage, variables
from workbench.source.code import Code
from workbench.source.edits import Replacement
from workbench.source.program import Siblings, SourceLocation, siblings_around
from workbench.trace.tables import NEVER, between

_RESTORING = re.compile(r"load_state_dict|\.data =|copy_")


def reorder(context: Context, finding: Changed) -> Iterator[Repair]:
    siblings = context.program.siblings(finding.write.site, finding.backward.site)
    if siblings is None or not siblings.are_in_order:
        return
    moves = _move_write(context, finding, siblings)
    recomputations = forward_after_write(context, finding.write, finding.backward)
    if not _starts_another_update(context, finding, siblings):
        yield from moves
        yield from recomputations
        return
    if _is_one_of_several_tasks(context, finding) and _is_plain_step(siblings.first):
        yield from (replace(move, choose_if="both losses are meant to train the shared part") for move in moves)
    yield from detach_after_step(context, finding, siblings)
    yield from only_own_weights(context, finding)
    yield from recomputations
    # A step that is put off would also apply this backward's gradients: the popular wrong repair of a GAN.
    run = context.run
    may_reach_it = finding.conflict.weight in run.weights_reached_by(finding.time)
    if _is_plain_step(siblings.first) and not may_reach_it and not run.has_reentrant_checkpoint(finding.time):
        yield from moves


def _starts_another_update(context: Context, finding: Changed, siblings: Siblings) -> bool:
    """Return whether the write ends one update, and the failing backward belongs to the next."""
    if not finding.write.is_step and not _follows_its_own_backward(context, finding):
        return False
    is_zeroed = is_zeroed_between(context, finding.write.site, finding.backward.site)
    return is_zeroed or not _is_plain_step(siblings.first) or _has_a_step_of_its_own(context, finding)


def _has_a_step_of_its_own(context: Context, finding: Changed) -> bool:
    """Return whether a step follows the backward. If that raised, it is read from the source, and otherwise it was seen."""
    if finding.raised:
        return bool(next_steps(context, finding.backward))
    times = context.trace.backwards["time"]
    next_backward = int(times[times > finding.time].min(initial=NEVER))
    return len(between(context.run.iterations.steps, finding.time, next_backward)) > 0


def _follows_its_own_backward(context: Context, finding: Changed) -> bool:
    """Return whether a weight is updated just after it got a gradient. That is a step, whoever wrote its code."""
    if finding.occasion is not Occasion.STEP:
        return False
    earlier = _backwards_before_write(context, finding)
    return bool(earlier) and finding.conflict.weight in context.run.weights_reached_by(earlier[-1])


def _backwards_before_write(context: Context, finding: Changed) -> list[int]:
    """Return the times of the backwards between the save and the write."""
    return between(context.trace.backwards, finding.conflict.node, finding.write.time)["time"].tolist()


def _is_one_of_several_tasks(context: Context, finding: Changed) -> bool:
    """Return whether two losses share a trunk, have a head each, and nothing zeroes the gradients between them."""
    run = context.run
    earlier = _backwards_before_write(context, finding)
    if not earlier or is_zeroed_between(context, finding.write.site, finding.backward.site):
        return False
    first, second = run.weights_reached_by(earlier[-1]), run.weights_reached_by(finding.time)
    steps = next_steps(context, finding.backward)
    return bool(first - second) and bool(steps) and all(step.weights.isdisjoint(first) for step in steps)


def _is_plain_step(statement: ast.stmt) -> bool:
    return variables.called(getattr(statement, "value", statement)) == "step"


def _move_write(context: Context, finding: Changed, siblings: Siblings) -> Iterator[Repair]:
    code, write, backward = siblings
    program = context.program
    if program.runs_in(finding.saved.site, write):
        return
    further_writes = [s for s in siblings.between if any(program.runs_in(w.site, s) for w in finding.writes[1:])]
    moved = [write, *further_writes]
    passed = [statement for statement in [*siblings.between, backward] if statement not in moved]
    if not usage.can_pass(moved, passed):
        return
    removals = blocks.take_out(code, moved)
    insertion = _new_place(context, finding, siblings, blocks.lines_of(code, moved))
    yield Repair(
        "Move the write so that it no longer comes between forward and backward.",
        "Backward uses the weights that the forward pass used.",
        [*removals, insertion],
    )
    if checked := _through_no_grad(context, finding, code, moved, insertion):
        yield Repair(
            "Move the write, and use no_grad in place of .data.",
            "The gradients are the same, and PyTorch will raise an error if the order ever goes wrong again.",
            [*removals, *checked],
        )


def _new_place(context: Context, finding: Changed, siblings: Siblings, lines: list[str]) -> Replacement:
    """A step or a restore goes right after the backward. A constraint on the weights goes after their step."""
    code, write, backward = siblings
    restores = _RESTORING.search(finding.write.call) and not variables.calls(write, "lerp")
    if restores or finding.write.is_step:
        return blocks.insert_after(code, backward, lines)
    later = siblings.block[siblings.block.index(backward) + 1 :]
    if steps := [statement for statement in later if variables.calls(statement, "step")]:
        if not usage.can_pass([write], later[: later.index(steps[0]) + 1]):
            raise blocks.CannotEdit
        return blocks.insert_after(code, steps[0], lines)
    is_in_closure = bool(later) and isinstance(later[-1], ast.Return)
    if is_in_closure and (forward := _forward_above(context, finding, siblings)):
        return blocks.insert_before(code, forward, lines)
    return blocks.insert_after(code, backward, lines)


def _forward_above(context: Context, finding: Changed, siblings: Siblings) -> ast.stmt | None:
    """Return the statement in the write's block that saves."""
    saving = context.program.siblings(finding.saved.site, finding.write.site)
    if saving is None or saving.code is not siblings.code:
        return None
    pair = siblings_around(saving.code, saving.first, siblings.first)
    return pair.first if pair and pair.second is siblings.first else None


def _through_no_grad(
    context: Context, finding: Changed, code: Code, moved: list[ast.stmt], insertion: Replacement
) -> list[Replacement]:
    """Return the same move with `no_grad` in place of `.data`, so that PyTorch will notice if it happens again."""
    write = context.program.location(finding.write.site)
    if write is None or finding.conflict.route != "data" or finding.write.call == ".data =":
        return []
    torch = context.torch_in(write.code)
    no_grad = f"with {torch.name}.no_grad():"
    if any(write.statement in ast.walk(statement) for statement in moved):
        indent = insertion.text.removesuffix(insertion.text.lstrip())
        body = "".join(f"    {line}\n" for line in insertion.text.splitlines())
        unchanged, wrapped = [], insertion._replace(text=f"{indent}{no_grad}\n{body}")
    else:  # the moved statement calls the function that writes
        outermost = write.loops[-1] if write.loops else write.statement
        unchanged, wrapped = [insertion], blocks.wrap(write.code, [outermost], no_grad)
    if re.search(r"\.data\s*[-+*/]?=", wrapped.text):
        return []
    tensors = "|".join(map(re.escape, _written_through_data(context, write)))
    without_data = wrapped._replace(text=re.sub(rf"(?<![\w.])({tensors})\.data\b", r"\1", wrapped.text))
    if not tensors or without_data == wrapped:
        return []
    return [*unchanged, without_data, *torch.replacements]


def _written_through_data(context: Context, write: SourceLocation) -> list[str]:
    """Return the tensor whose `.data` is written to, with the variables that a loop takes along with it."""
    target = variables.written(write.node, context.program.imports(write.code))
    owners = (
        [part.value for part in ast.walk(target) if isinstance(part, ast.Attribute) and part.attr == "data"]
        if target
        else []
    )
    names = [write.code.text(owner) for owner in owners]
    loops = [loop for name in names for loop in readers.loops_over(write, name)]
    return [*names, *variables.binds(*(loop.target for loop in loops))]
