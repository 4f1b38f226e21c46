"""What to say when the recorder did not see all of an error."""

from collections.abc import Iterator

from workbench.analysis.events import Event
from workbench.findings.card import Card
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.trace.tables import FIRST_TIME, NONE


def unexplained_errors(context: Context, kind: str) -> Iterator[Finding]:
    """Yield the errors of one kind that PyTorch raised, and behind which the recorder saw no conflict."""
    end = context.run.notes.end
    for gap in context.run.notes.gaps:
        if gap.reason == "unexplained" and gap.detail == kind:
            yield Finding(time=end, raised=True, backward=Event(gap.site, end))


def unexplained_card(context: Context, finding: Finding, headline: str) -> Card:
    assert finding.backward is not None
    gap = (
        "The backward ran inside a compiled region or in C++, or the save was hidden there, so the tensor was not seen."
    )
    if context.run.notes.unwatched:
        gap = "The cell was not being recorded, and what is left of its graph does not show the tensor."
    return Card(headline, [context.phrases.row("failed", finding.backward)], "The cause was not seen.", gaps=[gap])


def saving_gaps(context: Context, node: int) -> list[str]:
    """Return a sentence if the line that made a node is not known."""
    if node < FIRST_TIME:
        return [
            "Its graph was built before recording began, or on another thread. Check that code too, to see the saving line."
        ]
    if context.trace.site_of(node) != NONE:
        return []
    seen = context.trace.nodes[context.trace.nodes["site"] != NONE]
    index = int(seen["time"].searchsorted(node))
    before = context.phrases.place(int(seen["site"][index - 1])) if index > 0 else "the start"
    after = context.phrases.place(int(seen["site"][index])) if index < len(seen) else "the backward"
    when = "" if before == after else f" It ran between {before} and {after}."
    return [f"The saving operation was not seen.{when}"]
