"""The headline, the labelled lines and the cause of each kind of fault."""

import re

from workbench.diagnose.fault import Event, Fault
from workbench.render.card import Card, Row, quoted
from workbench.render.wording.phrases import Phrases, count, listed, named, size
from workbench.trace.tables import FIRST_TIME, NONE, Wrote

_MOST_ROWS = 6

_CAUSES = {
    "state": "{carrier} passes from one iteration to the next with its graph, so this backward went back into {earlier}.",
    "stored": "{carrier} was stored with its graph, so this backward went back into {earlier}.",
    "collected": "{carrier} is never emptied, so this backward went back into {earlier}.",
    "total": "{carrier} is a running total that is never reset, so this backward went back into {earlier}.",
    "reused": "{carrier} was computed once and is used again in each iteration, so this backward went back into {earlier}.",
    "early": "{carrier} was computed for the next iteration before this one's step, so it belongs to the old weights.",
    "deferred": "The backward waits until after the loop, and by then later turns have changed what earlier ones saved.",
    "step": "The weights were changed between a forward pass and its backward.",
    "forward": "The forward pass overwrites a tensor that an earlier operation still needs for its gradient.",
    "buffer": "The tensor is written to again while an earlier use of it still waits for backward.",
    "backward": "A backward changes a saved tensor in place, and a later backward needs it as it was.",
    "broadcast": "DistributedDataParallel broadcasts its buffers before each forward pass, also between two that share a backward.",
    "shared": "Two backwards go through the same operations, and the first frees what they saved.",
    "unknown": "The cause was not seen.",
}
_CALLS = {
    "__setitem__": "assignment",
    "embedding": "embedding, which renormalises its rows under max_norm",
    "broadcast_buffers": "the broadcast of buffers",
}
_ROUTES = {
    "data": "the write went through an alias such as .data, which has a version counter of its own",
    "numpy": "the memory is shared with NumPy or DLPack, whose writes move no version counter",
    "fused": "a fused optimizer moves no version counter",
    "hooks": "saved-tensor hooks turn the version check off",
    "broadcast": "the broadcast restores the version counter",
    "ctx": "tensors kept as attributes of ctx are never checked",
    "checkpoint": "a checkpoint recomputes its forward from the values that it finds at backward",
    "statistics": "training updates running statistics without moving their version",
}
_REFUSALS = {
    "leaf": ("is a leaf that requires a gradient", "Autograd needs a leaf's value to stay the start of the graph."),
    "leaf_view": ("is a view of a leaf that requires a gradient", "Writing to the view would write to the leaf."),
    "multi_view": (
        "is one of several views that one call returned",
        "The results of split, chunk and unbind share one node, which autograd cannot rewrite for one of them.",
    ),
    "no_grad_view": (
        "is a view that was made without gradient tracking",
        "The view was made under no_grad and written to outside of it, so it is unclear whether to track the write.",
    ),
    "function_view": (
        "is a view that a custom function returned",
        "Writing to it would replace the custom function's backward.",
    ),
    "inference": (
        "was made in inference mode",
        "Such a tensor has no version counter, so it may change only in that mode.",
    ),
}


def card(phrases: Phrases, fault: Fault) -> Card:
    build = {"freed": _freed, "refused": _refused, "leak": _leak, "nan": _nan}.get(fault.kind, _changed)
    return build(phrases, fault)


def _subject(fault: Fault, otherwise: str = "A tensor") -> str:
    return quoted(fault.names[0]) if fault.names else otherwise


def _cause(phrases: Phrases, fault: Fault) -> str:
    carrier = quoted(fault.carry.name) if fault.carry and fault.carry.name else "A tensor"
    graph = (
        "a graph that an earlier backward had freed" if fault.kind == "freed" else "a graph built from the old values"
    )
    return _CAUSES[fault.cause].format(carrier=carrier, earlier=graph)


def _carry_rows(phrases: Phrases, fault: Fault) -> list[Row]:
    carry = fault.carry
    if carry is None:
        return []
    when = phrases.span(carry.producer, carry.read.time)
    name = f" as {quoted(carry.name)}" if carry.name else ""
    store = carry.store
    if store and (line := (store.code.index, store.statement.lineno)) != phrases.trace.line_at(carry.read.site):
        row = phrases.source_row("carried", when, line, f"read back{name} at {phrases.place(carry.read.site)}")
        row.line = phrases.trace.line_at(carry.read.site)  # the picture has no row for a line that only stores
        return [row]
    row = phrases.row("carried", carry.read, f"read back{name}, graph and all")
    row.when = when
    return [row]


def _write_row(phrases: Phrases, write: Event) -> Row:
    times = count(write.count, "time") if write.count > 1 else ""
    how = (
        "by the optimizer"
        if write.flags & Wrote.STEP
        else f"by {_CALLS.get(write.call, write.call)}"
        if write.call
        else "outside torch"
    )
    return phrases.row("changed", write, ", ".join(filter(None, [times, how])))


def _why_saved(phrases: Phrases, fault: Fault) -> str:
    conflict = fault.conflicts[0]
    operation = phrases.trace.operation_of(conflict.node) or "backward"
    inputs = list(
        dict.fromkeys(phrases.input(node, phrases.trace.site_of(conflict.node)) for node in conflict.needed_by)
    )
    if not inputs:
        return f"{operation} keeps it and checks its version, though no gradient here is computed from it"
    what = "its result" if conflict.slot == "result" else "it"
    return f"{operation} needs {what} for the gradient of {listed(inputs, 1)}"


def _by_its_use(phrases: Phrases, fault: Fault) -> str:
    """For a tensor that no variable of the user's ever held."""
    conflict = fault.conflicts[0]
    stack = phrases.trace.stack(phrases.trace.site_of(conflict.node))
    modules = [frame.function.removesuffix(".forward") for frame in stack if frame.function.endswith(".forward")]
    maker = modules[-1] if modules else re.sub(r"Backward\d*$", "", phrases.trace.operation_of(conflict.node))
    return f"{'The result' if conflict.slot == 'result' else 'An input'} of {quoted(maker)}"


def _unexplained(phrases: Phrases, fault: Fault, headline: str) -> Card:
    assert fault.backward is not None
    gap = (
        "The backward ran inside a compiled region or in C++, or the save was hidden there, so the tensor was not seen."
    )
    return Card(headline, "", [phrases.row("failed", fault.backward)], _CAUSES["unknown"], "", gaps=[gap])


def _changed(phrases: Phrases, fault: Fault) -> Card:
    if not fault.conflicts or fault.saved is None or fault.backward is None:
        return _unexplained(phrases, fault, "A tensor was changed after it was saved for backward.")
    conflict, subject = fault.conflicts[0], _subject(fault, _by_its_use(phrases, fault))
    saved_in, failed_in = (phrases.run.iterations.number_at(event.time) for event in (fault.saved, fault.backward))
    it = "a view of it" if conflict.is_view and not fault.is_weight else "it"
    saving = f"iteration {saved_in} saved {it}" if saved_in not in (None, failed_in) else f"{it} was saved"
    headline = f"{subject} was changed after {saving} for backward"
    layout = phrases.run.notes.weights[conflict.weight].layout if fault.is_weight else conflict.layout
    facts = [("the view is " if it != "it" else "") + phrases.layout(layout)]
    rows = [phrases.row("saved", fault.saved, _why_saved(phrases, fault)), *_carry_rows(phrases, fault)]
    rows += [_write_row(phrases, write) for write in fault.writes[:_MOST_ROWS]]
    cause = _cause(phrases, fault)
    if fault.kind == "stale":
        then = "an earlier version" if fault.saved_version is None else f"version {fault.saved_version}"
        facts.append(f"saved at {then}, now {conflict.version}")
        found = f"needed {then}, found {conflict.version}"
        rows.append(
            phrases.row("failed", fault.backward, found if fault.raised else f"would have failed here next: {found}")
        )
    else:
        headline += ", and PyTorch did not notice"
        wrong = phrases.run.weight_names(fault.affected)
        gradients = f" for the gradients of {named(wrong)}" if wrong else ""
        rows.append(phrases.row("read", fault.backward, f"used the changed values{gradients}"))
        route = "broadcast" if fault.cause == "broadcast" else conflict.route or "data"
        cause += f" No error was raised, because {_ROUTES[route]}."
    if len(fault.conflicts) > 1:
        facts.append(count(len(fault.conflicts), "conflict"))
    if fault.other_names:
        facts.append(_likewise(fault.other_names))
    return Card(headline + ".", " · ".join(facts), rows, cause, "", gaps=_changed_gaps(phrases, fault))


def _likewise(names: list[str]) -> str:
    modules = {name.rpartition(".")[0] for name in names}
    if len(names) > 1 and len(modules) == 1 and (module := modules.pop()):
        return f"{len(names)} more tensors of {quoted(module)} likewise"
    return f"{named(names, 2)} likewise"


def _changed_gaps(phrases: Phrases, fault: Fault) -> list[str]:
    gaps = _saving_gaps(phrases, fault)
    if fault.other_saves:
        gaps.append(f"Also saved at {listed([phrases.place(event.site) for event in fault.other_saves], 4)}.")
    if len(fault.writes) > _MOST_ROWS:
        gaps.append(
            f"Also changed at {listed([phrases.place(event.site) for event in fault.writes[_MOST_ROWS:]], 20)}."
        )
    if any(write.since is not None for write in fault.writes):
        numpy = fault.conflicts[0].route == "numpy"
        gaps.append(
            "Lines were not being traced at the time, so the change is only placed between two that are known."
            if numpy
            else "A write was not seen. It came from a compiled region, C++, another thread or code that was not being recorded."
        )
    if fault.names and fault.name_is_from_source:
        gaps.append("The tensor's name was read from the source.")
    return gaps


def _saving_gaps(phrases: Phrases, fault: Fault) -> list[str]:
    node = fault.conflicts[0].node
    if node < FIRST_TIME:
        return [
            "Its graph was built before recording began, or on another thread. Check that code too, to see the saving line."
        ]
    if phrases.trace.site_of(node) != NONE:
        return []
    nodes = phrases.trace.nodes[phrases.trace.nodes["site"] != NONE]
    index = int(nodes["time"].searchsorted(node))
    around = [phrases.place(int(nodes["site"][i])) if 0 <= i < len(nodes) else "" for i in (index - 1, index)]
    return [
        f"The saving operation was not seen. It ran between {around[0] or 'the start'} and {around[1] or 'the backward'}."
    ]


def _freed(phrases: Phrases, fault: Fault) -> Card:
    headline = "Backward reached a graph that an earlier backward had freed."
    if not fault.conflicts or fault.saved is None or fault.backward is None:
        return _unexplained(phrases, fault, headline)
    if fault.names:
        headline = f"{_subject(fault)} led backward into a graph that an earlier backward had freed."
    operation = phrases.trace.operation_of(fault.saved.time)
    rows = [phrases.row("saved", fault.saved, f"{operation} kept tensors for backward")]
    rows += [phrases.row("freed", write, "this backward let them go") for write in fault.writes]
    rows += _carry_rows(phrases, fault)
    if fault.entry and not fault.carry:
        rows.append(
            phrases.row(
                "shared", Event(phrases.trace.site_of(fault.entry[0]), fault.entry[0]), "leads into the same graph"
            )
        )
    rows.append(phrases.row("failed", fault.backward, "needed them again"))
    gaps = _saving_gaps(phrases, fault) + ["The backward that freed it ran while nothing was being recorded."] * (
        not fault.writes
    )
    return Card(headline, count(len(fault.conflicts), "freed operation"), rows, _cause(phrases, fault), "", gaps=gaps)


def _refused(phrases: Phrases, fault: Fault) -> Card:
    refusal = fault.refusal
    assert refusal is not None
    what, why = _REFUSALS[refusal.reason]
    label = "a leaf" if refusal.reason == "leaf" else "a view" if refusal.reason.endswith("view") else "made"
    rows = [phrases.row(label, fault.saved, "it became one here")] if fault.saved else []
    rows += (
        [phrases.source_row("a leaf" if "leaf" in refusal.reason else label, "", fault.origin, "")]
        if fault.origin
        else []
    )
    if fault.backward:
        rows += [
            *(_write_row(phrases, write) for write in fault.writes),
            phrases.row("refused", fault.backward, "at its next use"),
        ]
    else:
        rows.append(phrases.row("refused", fault.writes[0], _CALLS.get(refusal.call, refusal.call)))
    if len(fault.names) > 1:
        why += f" It shares its memory with {named(fault.names[1:3])}."
    gaps = [] if fault.saved or fault.origin else ["Where it became one was not seen."]
    headline = f"{_subject(fault, 'The target')} {what}, so it may not be changed in place."
    return Card(headline, phrases.layout(refusal.layout), rows, why, "", gaps=gaps)


def _leak(phrases: Phrases, fault: Fault) -> Card:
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
    headline = f"{_subject(fault, 'Something')} keeps the graph of every iteration alive."
    return Card(
        headline,
        f"each iteration adds {gain} · seen over {count(growth.turns, 'iteration')}",
        rows,
        cause,
        "",
        gaps=gaps,
    )


def _nan(phrases: Phrases, fault: Fault) -> Card:
    record = fault.non_finite
    assert record is not None and fault.backward is not None
    whose = f"of {named(fault.names, 1 if len(fault.names) > 2 else 2)} " if fault.names else ""
    headline = f"The gradient {whose}is not finite."
    reached = phrases.row("reached", fault.backward, "the first backward with a NaN or infinite gradient")
    if fault.saved is None:
        gap = "The formula that caused it was not seen, because nodes were not being watched yet. Run again with --nan."
        return Card(headline, "", [reached], _CAUSES["unknown"], "", gaps=[gap])
    operation = phrases.trace.operation_of(fault.saved.time)
    inputs = listed([f"{_operand(slot)} was {values}" for slot, values in record.inputs], 4)
    rows = [phrases.row("made", fault.saved, f"{operation} gave {record.produced}"), reached]
    function = re.sub(r"Backward\d*$", "", operation).lower()
    cause = (
        f"The derivative of {function} is not finite where {inputs}."
        if inputs
        else f"{operation} made it from finite values."
    )
    if not record.forward_was_finite:
        cause = f"The forward pass was not finite to begin with: {inputs}. Where that began was not seen."
    later = record.backward != fault.backward.time
    return Card(
        headline, "", rows, cause, "", gaps=["The formula was seen in the next backward that went wrong."] * later
    )


def _operand(slot: str) -> str:
    return {"self": "its input", "other": "its second input", "result": "its result"}.get(slot, f"its {slot}")
