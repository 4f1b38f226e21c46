"""`autograd-workbench show`: saved traces, with one account of all the ranks."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from workbench.api.findings import Finding, findings_of
from workbench.api.report import Report, write_files
from workbench.command.ranks import files_of
from workbench.explanation import Explanation
from workbench.render.card import Card
from workbench.render.text import as_text, card_as_text, printable
from workbench.render.wording.summary import on_ranks
from workbench.trace import file


def show(traces: Sequence[Path], json: Path | None, html: Path | None) -> int:
    explanations = [Explanation(file.read(path)) for given in traces for path in files_of(given)]
    telling = next((explanation for explanation in explanations if explanation.faults), explanations[0])
    write_files(Report(telling), json, html)
    print(as_text(telling.answer) if len(explanations) == 1 else _as_one_text(explanations))
    return 0


def _as_one_text(explanations: Sequence[Explanation]) -> str:
    ranks = [each.run.notes.rank for each in explanations]
    numbers = [position if rank is None else rank for position, rank in enumerate(ranks)]
    cards: dict[object, Card] = {}
    had_it: dict[object, list[int]] = defaultdict(list)
    remarks: dict[str, list[int]] = defaultdict(list)
    for rank, explanation in sorted(zip(numbers, explanations, strict=True), key=lambda pair: pair[0]):
        answer = explanation.answer
        for finding, card in zip(findings_of(explanation), answer.cards, strict=True):
            cards.setdefault(_identity(finding), card)
            had_it[_identity(finding)].append(rank)
        for remark in (answer.summary, *answer.notes, *answer.errors):
            remarks[remark].append(rank)
    blocks = [f"{on_ranks(had_it[key])} {card_as_text(card)}" for key, card in cards.items()]
    blocks.append("\n".join(f"{on_ranks(having)} {remark}" for remark, having in remarks.items()))
    return printable("\n\n".join(blocks))


def _identity(finding: Finding) -> object:
    """The same on every machine, wherever it keeps the files."""
    sites = (finding.saved, *finding.writes[:1], *finding.carried[:1])
    return finding.kind, *(site and (site.cell, Path(site.file or "").name, site.line) for site in sites)
