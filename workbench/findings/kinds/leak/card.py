"""The card of graphs that pile up."""

from workbench.findings.card import Card, Highlight, Row
from workbench.findings.context import Context
from workbench.findings.kinds.leak import growth
from workbench.findings.kinds.leak.find import Leak
from workbench.findings.words import count, quoted_or, size

_CAUSE = (
    "A tensor remembers how it was computed, and keeps that whole graph in memory. "
    "These tensors are kept from {source}, and no backward uses them afterwards."
)


def describe(context: Context, leak: Leak) -> Card:
    gaps = [] if leak.store else ["The line that keeps them was not found."]
    if not context.run.notes.backward_count:
        gaps.append("No backward ran here. This is no leak if a later cell runs one through these values.")
    if growth.is_of_every_iteration(context.run, leak.loop, leak.kept):
        graphs, source, when = "the graph of every iteration", "every iteration", "each iteration"
    else:
        graphs, source = "the graphs of many iterations", "many iterations"
        when = context.phrases.when(int(leak.kept.nodes.min()), int(leak.kept.nodes.max()), leak.made.site)
    return Card(
        headline=f"{quoted_or(leak.name, 'Something')} keeps {graphs} in memory.",
        rows=_rows(context, leak, when),
        cause=_CAUSE.format(source=source),
        details=[_gain(leak), f"seen over {count(leak.iteration_count, 'iteration')}"],
        gaps=gaps,
        usual_repair="Keep .detach() or .item() of the value, or run the loop under no_grad.",
        highlight=Highlight(nodes=leak.held, events=[leak.made]),
    )


def _rows(context: Context, leak: Leak, when: str) -> list[Row]:
    made = context.phrases.row("made", leak.made, "this value has a graph")
    made.when = when
    if leak.store is None:
        return [made]
    if leak.store.line == made.line:
        made.label, made.remark = "kept", "makes a value that has a graph, and keeps it"
        return [made]
    return [made, context.phrases.source_row("kept", made.when, leak.store.line, "keeps the value, and so its graph")]


def _gain(leak: Leak) -> str:
    operations = count(round(leak.size.nodes / leak.iteration_count), "operation")
    if leak.size.saved_bytes is None:
        return f"each iteration adds {operations}, whose saved tensors were not all measured"
    if not leak.size.saved_bytes:
        return f"each iteration adds {operations}, whose saved tensors are freed"
    return f"each iteration adds {operations} and {size(leak.size.saved_bytes / leak.iteration_count)} of saved tensors"
