"""Several processes that train together: a trace for each, and one account of them all."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from workbench.render.card import Card
from workbench.render.text import card_as_text, printable
from workbench.render.wording.summary import on_ranks
from workbench.report import Report


def own_rank() -> int | None:
    """As `torchrun` sets it."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def own_path(path: Path) -> Path:
    """`run.rank1.trace` for `run.trace`."""
    return path if own_rank() is None else path.with_name(f"{path.stem}.rank{own_rank()}{path.suffix}")


def files_of(path: Path) -> list[Path]:
    """The file itself, or else those that the ranks wrote when they were given its name."""
    if path.exists() or not path.name:
        return [path]
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}.rank[0-9]*{glob.escape(path.suffix)}")) or [path]


def as_one_text(reports: Sequence[Report]) -> str:
    ranks = [
        position if report._run.notes.rank is None else report._run.notes.rank
        for position, report in enumerate(reports)
    ]
    cards: dict[object, Card] = {}
    had_it: dict[object, list[int]] = defaultdict(list)
    remarks: dict[str, list[int]] = defaultdict(list)
    for rank, report in sorted(zip(ranks, reports, strict=True), key=lambda pair: pair[0]):
        for finding, card in zip(report.findings, report._answer.cards, strict=True):
            sites = (finding.saved, *finding.writes[:1], *finding.carried[:1])
            key = (finding.kind, *(site and (site.cell, Path(site.file or "").name, site.line) for site in sites))
            cards.setdefault(key, card)
            had_it[key].append(rank)
        for remark in (report._answer.summary, *report._answer.notes, *report._answer.errors):
            remarks[remark].append(rank)
    blocks = [f"{on_ranks(had_it[key])} {card_as_text(card)}" for key, card in cards.items()]
    return printable(
        "\n\n".join([*blocks, "\n".join(f"{on_ranks(having)} {remark}" for remark, having in remarks.items())])
    )
