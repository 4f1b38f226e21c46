"""Makes sure that every reference in a trace from a file points at something."""

from typing import Any

import numpy as np
from msgspec import inspect

from workbench.trace.tables import NONE, REFERENCES, TEMPORARY_LEAVES
from workbench.trace.trace import Notes, Trace

_ALWAYS_KNOWN = {"layout", "loop", "label"}


def check(trace: Trace) -> None:
    """Raises ValueError."""
    notes = trace.notes
    _check_value(notes, inspect.type_info(Notes), notes)
    for table, rows in trace.tables.items():
        if (rows["time"] < 0).any():
            raise ValueError(f"a time in {table} is negative")
        for column in REFERENCES.keys() & set(rows.dtype.names or ()):
            lowest = 0 if column in _ALWAYS_KNOWN else NONE
            if ((rows[column] < lowest) | (rows[column] >= len(getattr(notes, REFERENCES[column])))).any():
                raise ValueError(f"a {column} in {table} points at nothing")
    if len(trace.saves) and not len(trace.nodes):
        raise ValueError("there are saves but no nodes")
    held = [node for conflict in notes.conflicts for node in conflict.needed_by] + [cut.node for cut in notes.cuts]
    leaves = np.concatenate([trace.edges["input"], trace.backwards["root"], np.array(held, np.int64)])
    if ((leaves > TEMPORARY_LEAVES) & (~leaves >= len(notes.weights))).any():
        raise ValueError("a leaf points at no weight")


def _check_value(value: Any, kind: inspect.Type, notes: Notes) -> None:
    """The types of the records say which list each number points into."""
    if isinstance(kind, inspect.Metadata):
        if value >= len(getattr(notes, (kind.extra or {})["in"])):
            raise ValueError(f"a reference into {(kind.extra or {})['in']} points at nothing")
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            _check_value(getattr(value, field.name), field.type, notes)
    elif isinstance(kind, (inspect.ListType, inspect.VarTupleType)):
        for item in value:
            _check_value(item, kind.item_type, notes)
    elif isinstance(kind, inspect.TupleType):
        for item, item_kind in zip(value, kind.item_types, strict=True):
            _check_value(item, item_kind, notes)
    elif isinstance(kind, inspect.UnionType) and value is not None:
        _check_value(value, kind.types[0], notes)
