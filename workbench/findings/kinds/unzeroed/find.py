"""Finds the updates that used gradients which an earlier update had used."""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.analysis.events import Event, moment_event
from workbench.findings.context import Context
from workbench.findings.finding import Finding, cited
from workbench.findings.kind import Standing
from workbench.source import variables
from workbench.trace.records import Reuse


@dataclass(kw_only=True)
class Unzeroed(Finding):
    """`backward` is the first that added to the used gradients."""

    backward: Event
    reuse: Reuse


def find(context: Context) -> Iterator[Unzeroed]:
    by_line: dict[object, Unzeroed] = {}
    for reuse in context.run.notes.reuses:
        if reuse.by_hand and not _is_an_update(context, reuse):
            continue
        line = context.trace.line_at(reuse.update.site)
        origin = cited(context.trace, moment_event(reuse.update))
        first = Unzeroed(time=reuse.update.time, backward=moment_event(reuse.backward), origin=origin, reuse=reuse)
        finding = by_line.setdefault(line, first)
        finding.affected = sorted({*finding.affected, *reuse.weights})
        finding.names = context.run.weight_names(finding.affected)
    yield from by_line.values()


def standing(context: Context, finding: Unzeroed) -> Standing:
    """Return how far this is known in mid-run: a write by hand is no update if an optimizer later steps the weights."""
    return Standing.SO_FAR if finding.reuse.by_hand else Standing.SETTLED


def _is_an_update(context: Context, reuse: Reuse) -> bool:
    """Return whether a plain write to weights used their gradients, which clipping or averaging them does not."""
    if context.run.training.stepped.intersection(reuse.weights):
        return False
    location = context.program.location(reuse.update.site)
    if location is None:
        return False
    is_in_a_step = any(frame.function.endswith(".step") for frame in context.trace.stack(reuse.update.site))
    has_optimizer = all(context.run.notes.weights[weight].optimizer for weight in reuse.weights)
    return is_in_a_step if has_optimizer else "grad" in variables.words_in(location.statement)
