"""Remarks on code that ran although the user has replaced it: in a file that was edited, or in a cell that was run anew."""

import ast
from pathlib import PurePath

import numpy as np

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.words import named, quoted
from workbench.source.code import Code
from workbench.trace.tables import NEVER, between


def edits_a_changed_file(context: Context, repair: Repair) -> bool:
    notes = context.run.notes
    return any(notes.sources[edit.source].name in notes.changed_files for edit in repair.edits)


def notes(context: Context) -> list[str]:
    return [*(_changed_file(context, name) for name in context.run.notes.changed_files), *_earlier_classes(context)]


def _changed_file(context: Context, name: str) -> str:
    file = quoted(PurePath(name).name)
    is_known = all(source.text for source in context.run.notes.sources if source.name == name)
    lines = "Some lines that ran cannot be shown"
    if is_known:
        lines = "The lines shown are those that ran, some under their old numbers"
    return (
        f"{file} has changed since Python loaded it, so its old code ran. {lines}. No edit is offered there. "
        "To check the new code, restart. Or reload the file, and then build again the objects that were made from it."
    )


def _earlier_classes(context: Context) -> list[str]:
    """Tell of each class whose methods ran from one cell, when a later cell has another definition of it."""
    notes = context.run.notes
    nodes = between(context.trace.nodes, notes.start, NEVER)
    frames = {frame for site in np.unique(nodes["site"]).tolist() for frame in context.trace.stack(site)}
    ran = {(frame.source, frame.function.partition(".")[0]) for frame in frames if frame.user and "." in frame.function}
    said = []
    for source, name in sorted(ran):
        if notes.sources[source].cell is None:
            continue
        definition = _class_in(context.program.code(source), name)
        if definition is None:
            continue
        newest = next(other for other in context.program.codes() if other.is_cell and _class_in(other, name))
        if ast.dump(_class_in(newest, name) or definition) == ast.dump(definition):
            continue
        models = [module.name for module in notes.modules if module.class_name == name and module.name]
        subject = named(models) if len(models) == 1 else "An object"
        said.append(
            f"{subject} was built from an earlier definition of {quoted(name)}, that of {notes.sources[source].name}, "
            f"and still runs that code. {notes.sources[newest.index].name} has a newer one. To use it, build the object again."
        )
    return said


def _class_in(code: Code, name: str) -> ast.ClassDef | None:
    classes = (statement for statement in reversed(code.tree.body) if isinstance(statement, ast.ClassDef))
    return next((definition for definition in classes if definition.name == name), None)
