"""Findings as plain data, in the user's own cells, files and lines."""

from dataclasses import dataclass

from workbench.diagnose.fault import Event, Fault
from workbench.explanation import Explanation
from workbench.graph.run import Run
from workbench.render.card import Card, plain
from workbench.repair import edits


@dataclass(frozen=True)
class Site:
    """A line of the user's code: in the cell with that execution count, or else in the file."""

    cell: int | None
    file: str | None
    line: int
    code: str
    iteration: int | None


@dataclass(frozen=True)
class Edit:
    """Remove `remove` lines, starting at `line`, and put `insert` in their place."""

    cell: int | None
    file: str | None
    line: int
    remove: int
    insert: str


@dataclass(frozen=True)
class Repair:
    title: str
    effect: str
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class Finding:
    """One fault, told once. docs/api.md describes the fields, and docs/findings.md the kinds."""

    kind: str
    headline: str
    cause: str
    names: tuple[str, ...]
    saved: Site | None
    writes: tuple[Site, ...]
    carried: tuple[Site, ...]
    backward: Site | None
    saved_version: int | None
    version: int | None
    conflicts: int
    affected: tuple[str, ...]
    repairs: tuple[Repair, ...]


def findings_of(explanation: Explanation) -> tuple[Finding, ...]:
    parts = zip(explanation.faults, explanation.answer.cards, explanation.repairs, strict=True)
    return tuple(_finding(explanation.run, *part) for part in parts)


def _line(run: Run, line: tuple[int, int], time: int) -> Site:
    source = run.notes.sources[line[0]]
    code, iteration = run.trace.code(*line).strip(), run.iterations.number_at(time)
    return Site(source.cell, source.name if source.cell is None else None, line[1], code, iteration)


def _site(run: Run, event: Event | None) -> Site | None:
    line = run.trace.line_at(event.site) if event and event.since is None else None
    return _line(run, line, event.time) if event and line else None


def _carried(run: Run, fault: Fault) -> tuple[Site, ...]:
    """The storing line, if the source shows one, and the line at which the value was seen to be read or made."""
    if fault.carry:
        store, event, made = fault.carry.store, fault.carry.read, fault.carry.producer
    elif fault.growth:
        store, event, made = fault.growth.store, fault.growth.made, fault.growth.made.time
    else:
        return ()
    sites = [store and _line(run, (store.code.index, store.statement.lineno), made), _site(run, event)]
    if fault.carry and store and store.distance > 1:
        sites.reverse()
    return tuple({(site.cell, site.file, site.line): site for site in sites if site}.values())


def _edit(run: Run, edit: edits.Edit) -> Edit:
    site = _line(run, (edit.source, edit.line), 0)
    return Edit(site.cell, site.file, edit.line, edit.remove, edit.insert)


def _finding(run: Run, fault: Fault, card: Card, repairs: list[edits.Repair]) -> Finding:
    return Finding(
        kind=fault.kind,
        headline=plain(card.headline),
        cause=plain(card.cause),
        names=(*fault.names, *fault.other_names),
        saved=_site(run, fault.saved),
        writes=tuple(site for write in fault.writes if (site := _site(run, write))),
        carried=_carried(run, fault),
        backward=_site(run, fault.backward),
        saved_version=fault.saved_version,
        version=fault.conflicts[0].version if fault.conflicts else None,
        conflicts=len(fault.conflicts),
        affected=tuple(run.weight_names(fault.affected)),
        repairs=tuple(
            Repair(plain(offer.title), plain(offer.effect), tuple(_edit(run, edit) for edit in repair.edits()))
            for offer, repair in zip(card.offers, repairs, strict=True)
        ),
    )
