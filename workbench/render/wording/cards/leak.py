"""The card of graphs that pile up."""

from workbench.diagnose.fault import Fault
from workbench.render.card import Card
from workbench.render.wording.cards.parts import subject_of
from workbench.render.wording.phrases import Phrases, count, size


def card(phrases: Phrases, fault: Fault) -> Card:
    growth = fault.growth
    assert growth is not None
    gain = count(round(growth.nodes_per_turn), "node")
    gain += (
        f" and {size(growth.bytes_per_turn)} of saved tensors"
        if growth.bytes_per_turn
        else ", whose saved tensors are freed"
    )
    row = phrases.row("made", growth.made, "this value has a graph")
    row.when = "each iteration"
    rows = [row]
    if growth.store and (line := (growth.store.code.index, growth.store.statement.lineno)) != row.line:
        rows.append(phrases.source_row("carried", row.when, line, "keeps it, graph and all"))
    elif growth.store:
        row.label, row.remark = "carried", "makes a value with a graph, and keeps it"
    cause = "A value is kept together with its graph, and no backward goes through what has piled up."
    gaps = [] if growth.store else ["The line that keeps it was not found."]
    if not phrases.run.notes.backward_count:
        gaps.append("No backward ran here. This is no leak if a later cell runs one through these values.")
    headline = f"{subject_of(fault, 'Something')} keeps the graph of every iteration alive."
    facts = f"each iteration adds {gain} · seen over {count(growth.turns, 'iteration')}"
    return Card(headline, facts, rows, cause, gaps=gaps)
