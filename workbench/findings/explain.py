"""Asks every kind for its findings, cards and repairs. An error in one of them costs only that one."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from workbench.findings import coverage, offers, summary
from workbench.findings.answer import Answer, Diagnosis
from workbench.findings.card import Card
from workbench.findings.combining import Found, Suggestion, covering_the_others, without_duplicates
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.kind import Strategy
from workbench.findings.kinds import KINDS
from workbench.findings.libraries import edits_a_package, remark_on_packages
from workbench.findings.outdated import edits_a_changed_file
from workbench.findings.repair import Repair
from workbench.source.blocks import CannotEdit

MOST_REPAIRS = 3


def explain(context: Context) -> Answer:
    return _Explainer(context).answer()


class _Explainer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._errors = [summary.own_error(gap.detail) for gap in context.run.notes.gaps if gap.reason == "fault"]
        self._searched_for_all = True

    def answer(self) -> Answer:
        found = self._in_order(self._find())
        candidates = [self._candidates(*each) for each in found]
        if found:
            candidates[0] = covering_the_others(found, candidates)
        diagnoses = [
            self._diagnosis(kind, finding, [candidate.repair for candidate in its_candidates])
            for (kind, finding), its_candidates in zip(found, candidates, strict=True)
        ]
        findings = [finding for _, finding in found]
        notes = []
        with self._costing_only("The notes are missing"):
            notes = summary.notes(self._context, findings)
        checked = summary.checked(self._context, findings, self._searched_for_all)
        covered = coverage.sentences(self._context.run) if checked.startswith(summary.ALL_CLEAR) else ""
        return Answer(diagnoses, checked, notes, self._errors, covered)

    @contextmanager
    def _costing_only(self, loss: str) -> Iterator[None]:
        """Go on after an error of our own, and have the report say what it has cost."""
        try:
            yield
        except Exception:
            self._errors.append(f"{loss}, because of an error in autograd-workbench.\n{traceback.format_exc()}")

    def _find(self) -> list[Found]:
        found = []
        errors_before = len(self._errors)
        for name, kind in KINDS.items():
            with self._costing_only(f"Findings of the kind '{name}' may be missing"):
                for finding in kind.find(self._context):
                    found.append(Found(name, finding))
        self._searched_for_all = len(self._errors) == errors_before
        return found

    def _in_order(self, found: list[Found]) -> list[Found]:
        """Put the fault that ended the run first, and then the worst."""
        ended_at = None
        if self._context.run.notes.outcome == "autograd_error":
            ended_at = max((finding.time for _, finding in found if finding.raised), default=None)

        def rank(each: Found) -> tuple[bool, int, int, bool]:
            finding = each.finding
            return finding.time != ended_at, KINDS[each.kind].severity, finding.time, not finding.raised

        return sorted(found, key=rank)

    def _candidates(self, name: str, finding: Finding) -> list[Suggestion]:
        """Return the best repairs of one finding."""
        if self._context.run.notes.unwatched:
            return []  # an edit needs facts that only a recording has
        kind = KINDS[name]
        candidates = []
        with self._costing_only(f"The repairs of a '{name}' finding are missing"):
            for strategy in kind.strategies(self._context, finding):
                candidates += self._try(strategy, name, finding)
        if not candidates and kind.last_resort:
            candidates = self._try(kind.last_resort, name, finding)
        candidates.sort(key=lambda candidate: candidate.repair.is_harmful)
        return without_duplicates(candidates)[:MOST_REPAIRS]

    def _try(self, strategy: Strategy[Any], name: str, finding: Finding) -> list[Suggestion]:
        with self._costing_only(f"One repair of a '{name}' finding is missing"), suppress(CannotEdit):
            repairs = [repair for repair in strategy(self._context, finding) if repair.edits]
            return [Suggestion(strategy, repair) for repair in repairs if self._can_be_made(repair)]
        return []

    def _can_be_made(self, repair: Repair) -> bool:
        return not edits_a_package(self._context, repair) and not edits_a_changed_file(self._context, repair)

    def _diagnosis(self, name: str, finding: Finding, repairs: list[Repair]) -> Diagnosis:
        card = Card(f"A fault of the kind '{name}' was found.", [], "Its description is missing.")
        with self._costing_only(f"The description of a '{name}' finding is missing"):
            card = KINDS[name].describe(self._context, finding)
            card.gaps += remark_on_packages(card)
        advice = offers.advice(self._context, card, repairs)
        if repairs and repairs[0].is_harmful:
            repairs = []
        shown = [offers.offer(self._context, repair) for repair in repairs]
        return Diagnosis(name, finding, card, repairs, shown, advice)
