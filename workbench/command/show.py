"""`autograd-workbench show`: saved traces, with one account of all the ranks of each job."""

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.api.findings import Finding, SourceLine, findings_of
from workbench.api.output_files import requested_files
from workbench.api.report import Report, write_files
from workbench.command.ranks import LastRun, are_of_one_job, read_last_run
from workbench.errors import WorkbenchError
from workbench.explanation import Explanation
from workbench.findings.answer import Diagnosis
from workbench.findings.words import listed
from workbench.report.text import as_text, card_as_text, for_terminal
from workbench.trace.trace import Trace


class _Line(NamedTuple):
    """A line of the program, named alike on every machine, wherever that keeps the files."""

    cell: int | None
    file_name: str
    number: int


class _Identity(NamedTuple):
    """What the findings of two ranks share if they are the same finding."""

    kind: str
    lines: tuple[_Line | None, ...]


def show(arguments: argparse.Namespace) -> int:
    """Print the findings of the traces, and write the files that the options ask for."""
    outputs = requested_files(arguments)
    runs = {path: read_last_run(path) for path in arguments.traces}
    jobs = _by_job(runs)
    explanations = [explanation for ranks in jobs.values() for explanation in ranks]
    with_findings = [explanation for explanation in explanations if explanation.answer.diagnoses]
    leading = with_findings[0] if with_findings else explanations[0]
    failures = write_files(Report(leading), outputs)

    blocks = []
    for paths, ranks in jobs.items():
        heading = for_terminal(f"{listed([str(path) for path in paths])}:\n") if len(jobs) > 1 else ""
        blocks.append(heading + (as_text(ranks[0].answer) if len(ranks) == 1 else _as_one_text(ranks)))
    print("\n\n".join(blocks))
    for run in runs.values():
        for remark in run.remarks:
            print(for_terminal(remark))
    if failures:
        raise WorkbenchError("\n".join(failures))
    return 0


def _by_job(runs: Mapping[Path, LastRun]) -> dict[tuple[Path, ...], list[Explanation]]:
    """Return the ranks of each job, under the names that led to them. Two traces of the same rank are of two jobs."""
    jobs: dict[tuple[Path, ...], list[Trace]] = {}
    for path, run in runs.items():
        earlier = next((paths for paths, traces in jobs.items() if are_of_one_job([*traces, *run.traces])), ())
        jobs[(*earlier, path)] = jobs.pop(earlier, []) + run.traces
    return {paths: [Explanation(trace) for trace in sorted(traces, key=_rank_of)] for paths, traces in jobs.items()}


def _rank_of(trace: Trace) -> int:
    return trace.notes.rank or 0


def _as_one_text(ranks: Sequence[Explanation]) -> str:
    """Tell each finding and each remark once, with the ranks that had it."""
    cards: dict[_Identity, Diagnosis] = {}
    ranks_with_finding: dict[_Identity, list[int]] = defaultdict(list)
    ranks_with_remark: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        answer = rank.answer
        number = _rank_of(rank.run.trace)
        for finding, diagnosis in zip(findings_of(rank), answer.diagnoses, strict=True):
            identity = _identity(finding)
            cards.setdefault(identity, diagnosis)
            ranks_with_finding[identity].append(number)
        for remark in (answer.summary, *answer.notes, *answer.errors):
            ranks_with_remark[remark].append(number)

    blocks = [f"{_on_ranks(ranks_with_finding[identity])} {card_as_text(card)}" for identity, card in cards.items()]
    remarks = [f"{_on_ranks(numbers)} {remark}" for remark, numbers in ranks_with_remark.items()]
    blocks.append("\n".join(remarks))
    return for_terminal("\n\n".join(blocks))


def _on_ranks(numbers: list[int]) -> str:
    noun = "rank" if len(numbers) == 1 else "ranks"
    return f"On {noun} {listed([str(number) for number in numbers], 16)}:"


def _identity(finding: Finding) -> _Identity:
    sites = [finding.saved, *finding.writes[:1], *finding.carried[:1]]
    return _Identity(finding.kind, tuple(_line(site) for site in sites))


def _line(site: SourceLine | None) -> _Line | None:
    if site is None:
        return None
    file_name = "" if site.file is None else Path(site.file).name
    return _Line(site.cell, file_name, site.line)
