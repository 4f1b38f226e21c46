"""The answer to one recording: its findings as data, text, HTML and pictures."""

import dataclasses
import json
import os
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from workbench.cells import running_shell
from workbench.diagnose import diagnose
from workbench.diagnose.fault import Event, Fault
from workbench.errors import WorkbenchError
from workbench.explorer.outputs import Outputs
from workbench.explorer.shown import Shown
from workbench.graph.run import Run
from workbench.render import wording
from workbench.render.card import Card, plain
from workbench.render.text import as_text
from workbench.render.wording.trials import announcement
from workbench.repair import edits, find_repairs
from workbench.syntax.code import Program
from workbench.trace import file
from workbench.trace.trace import Trace
from workbench.trial.plan import Origin, Plan, plan_for
from workbench.trial.verdict import IN_REPLAY, TIME_LIMIT, Trial, run_trial

StrPath = str | os.PathLike[str]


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


class Report:
    """Made by `record`, `load` and `%%gradcheck`. As the value of a notebook cell it shows the card and the explorer."""

    def __init__(self, trace: Trace, origin: Origin | None = None) -> None:
        self._run = Run(trace)
        self._origin = origin
        program = Program(trace)
        self._faults = diagnose(self._run, program)
        self._repairs = find_repairs(self._run, program, self._faults)
        self._answer = wording.answer(self._run, self._faults, self._repairs)

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Best first: the one that made the run fail leads."""
        return tuple(map(self._finding, self._faults, self._answer.cards, self._repairs))

    def __str__(self) -> str:
        return as_text(self._answer)

    def __repr__(self) -> str:
        return str(self)

    def to_json(self, path: StrPath) -> None:
        """Write the findings, the summary and the notes."""
        content = {
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "summary": self._answer.summary,
            "notes": [*map(plain, self._answer.notes), *self._answer.errors],
        }
        file.write_atomically(Path(path), json.dumps(content, indent=1).encode())

    def to_html(self, path: StrPath) -> None:
        """Write one page, of about 5 MB, that shows the card and steps through the run with no kernel and no network."""
        from workbench.render import html

        file.write_atomically(Path(path), html.page(self._answer, self._shown().scene().with_operations()).encode())

    def save(self, path: StrPath) -> None:
        """Write the trace, for `load` and `autograd-workbench show`. It has your source in it, and no tensors."""
        edited = {edit.source for repairs in self._repairs for repair in repairs for edit in repair.edits()}
        stores = [part.store for fault in self._faults for part in (fault.carry, fault.growth) if part and part.store]
        cited = {store.code.index for store in stores} | {fault.origin[0] for fault in self._faults if fault.origin}
        file.write(self._run.trace, Path(path), also_sources=edited | cited)

    def try_repair(self, finding: int = 0, repair: int = 0, *, timeout: float = TIME_LIMIT) -> Trial:
        """Replay the program in new processes, as it is and repaired, and compare.

        The replayed cells are printed first. Their side effects, such as writing files, happen again.
        """
        if IN_REPLAY in os.environ:
            raise SystemExit(0)  # the replay has reached the line that asked for it
        plan = self._plan(finding, repair)
        print(announcement(plan.original.cells, plan.original.argv), flush=True)
        return run_trial(plan, timeout, threading.Event())

    def _plan(self, finding: int, repair: int) -> Plan:
        if not 0 <= finding < len(self._faults):
            raise WorkbenchError(f"There is no finding {finding}: the report has {len(self._faults)}.")
        if not 0 <= repair < len(self._repairs[finding]):
            raise WorkbenchError(f"There is no repair {repair}: the finding has {len(self._repairs[finding])}.")
        return plan_for(self._run, self._origin, self._faults[finding], self._repairs[finding][repair])

    def _write(self, json_path: StrPath | None, html_path: StrPath | None, trace_path: StrPath | None) -> None:
        for write, path in ((self.to_json, json_path), (self.save, trace_path), (self.to_html, html_path)):
            if path is not None:
                write(path)

    def _explains(self, error: BaseException) -> bool:
        """Whether this is the error that the first finding is about."""
        return isinstance(error, RuntimeError) and self._run.notes.outcome == "autograd_error" and bool(self._faults)

    def _ipython_display_(self) -> None:
        Outputs(running_shell()).show(self._shown())

    def _shown(self) -> Shown:
        return Shown(self._run, self._faults, self._answer, self._repairs, self._plan if self._origin else None)

    def _line(self, line: tuple[int, int], time: int) -> Site:
        source = self._run.notes.sources[line[0]]
        code, iteration = self._run.trace.code(*line).strip(), self._run.iterations.number_at(time)
        return Site(source.cell, source.name if source.cell is None else None, line[1], code, iteration)

    def _site(self, event: Event | None) -> Site | None:
        line = self._run.trace.line_at(event.site) if event and event.since is None else None
        return self._line(line, event.time) if event and line else None

    def _carried(self, fault: Fault) -> tuple[Site, ...]:
        """The storing line, if the source shows one, and the line at which the value was seen to be read or made."""
        if fault.carry:
            store, event, made = fault.carry.store, fault.carry.read, fault.carry.producer
        elif fault.growth:
            store, event, made = fault.growth.store, fault.growth.made, fault.growth.made.time
        else:
            return ()
        sites = [store and self._line((store.code.index, store.statement.lineno), made), self._site(event)]
        if fault.carry and store and store.distance > 1:
            sites.reverse()
        return tuple({(site.cell, site.file, site.line): site for site in sites if site}.values())

    def _edit(self, edit: edits.Edit) -> Edit:
        site = self._line((edit.source, edit.line), 0)
        return Edit(site.cell, site.file, edit.line, edit.remove, edit.insert)

    def _finding(self, fault: Fault, card: Card, repairs: list[edits.Repair]) -> Finding:
        return Finding(
            kind=fault.kind,
            headline=plain(card.headline),
            cause=plain(card.cause),
            names=(*fault.names, *fault.other_names),
            saved=self._site(fault.saved),
            writes=tuple(filter(None, map(self._site, fault.writes))),
            carried=self._carried(fault),
            backward=self._site(fault.backward),
            saved_version=fault.saved_version,
            version=fault.conflicts[0].version if fault.conflicts else None,
            conflicts=len(fault.conflicts),
            affected=tuple(self._run.weight_names(fault.affected)),
            repairs=tuple(
                Repair(plain(offer.title), plain(offer.effect), tuple(map(self._edit, repair.edits())))
                for offer, repair in zip(card.offers, repairs, strict=True)
            ),
        )


def load(path: StrPath) -> Report:
    """Open a saved trace. This needs neither torch nor the source files, and runs no code from the file."""
    return Report(file.read(Path(path)))
