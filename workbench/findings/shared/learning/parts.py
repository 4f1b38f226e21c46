"""Speaks of many weights by the part of the model that they make up."""

from collections.abc import Iterable

from workbench.findings.context import Context
from workbench.findings.words import named


def parts_of(context: Context, weights: Iterable[int]) -> list[str]:
    """Return the shortest names that cover these weights and no others: `model.head` for its weight and bias."""
    records = context.run.notes.weights
    chosen = set(weights)
    others = {record.name for record in records if record.parameter and (record.has_gradient or record.optimizer)}
    others -= set(context.run.weight_names(chosen))
    taken = {prefix for name in (*others, *context.run.notes.frozen) for prefix in _prefixes(name)}
    parts = []
    for name in context.run.weight_names(sorted(chosen)):
        free = [prefix for prefix in _prefixes(name) if prefix not in taken and prefix != "self"]
        parts.append(free[0] if free else name)
    return list(dict.fromkeys(parts))


def subject(context: Context, weights: Iterable[int]) -> str:
    """Return the parts as they stand in a sentence."""
    return named(parts_of(context, weights), 2) or "some parameters"


def is_within(name: str, part: str) -> bool:
    return part in _prefixes(name)


def _prefixes(name: str) -> list[str]:
    """Return `a`, `a.b`, `a.b[0]` and `a.b[0].c` for the last of these."""
    ends = [position for position, character in enumerate(name) if character in ".["]
    return [name[:end] for end in ends] + [name]
