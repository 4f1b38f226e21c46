"""What a trial is about to do, and what it showed."""

from collections.abc import Sequence

from workbench.render.card import plain
from workbench.render.wording.phrases import named
from workbench.trace.records import Source


def announcement(cells: Sequence[Source], argv: Sequence[str]) -> str:
    lines = [f"  {cell.name}  {_first_line(cell)[:80]}" for cell in cells] or [f"  {' '.join(argv)}"]
    return "\n".join(["The trial replays this in new processes, up to three times, side effects included:", *lines])


def _first_line(cell: Source) -> str:
    lines = (line.strip() for line in cell.text.split("\n"))
    return next((line for line in lines if line and not line.startswith(("%%", "#"))), "")


def verdict(
    kind: str, error: str | None, findings: Sequence[str], lost: Sequence[str], difference: float | None
) -> str:
    if kind == "inconclusive":
        if error:
            return f"The trial proves nothing: a replay ended early, in {error}"
        return "The trial proves nothing: the replay did not show the fault without the repair."
    if kind in ("timed_out", "interrupted"):
        return f"The trial {'reached its time limit' if kind == 'timed_out' else 'was stopped'}, so it proves nothing."
    lines = ["The fault is gone: the repaired replay ran to its end with no finding."] if kind == "repaired" else []
    if error:
        lines.append(f"The repaired replay still fails with {error}")
    lines += [f"The repaired replay has a finding: {headline}" for headline in findings]
    if lost:
        lines.append(plain(f"But there is now no gradient for {named(lost, 4)}."))
    elif not error:
        lines.append("Every parameter that backward reached before still gets a gradient.")
    if difference is not None:
        lines.append(
            f"The largest difference from the gradients of a run that copies every saved tensor is {difference:.3g}."
        )
    return "\n".join(lines)


def could_not_start(error: OSError) -> str:
    return f"The trial could not start: {error}"


def edits_a_file(name: str) -> str:
    return f"This repair edits {name}, which is not a cell. Make the edit shown above in that file."


INSERTED = {
    "inserted": "The repaired code is in a new cell below. The failed run has changed your model, so build that again first.",
    "copied": "This front end does not let a widget add a cell, so the repaired code is on your clipboard.",
    "failed": "This front end does not let a widget add a cell. Make the edit shown above by hand.",
}
