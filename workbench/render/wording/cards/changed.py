"""The card of a saved tensor that was changed, whether or not PyTorch noticed."""

from workbench.diagnose.fault import Fault
from workbench.render.card import Card, quoted
from workbench.render.wording.cards.parts import carry_rows, cause_of, saving_gaps, subject_of, unexplained, write_row
from workbench.render.wording.phrases import Phrases, count, listed, named
from workbench.trace.records import forward_name

_MOST_ROWS = 6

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
    modules = [frame.module for frame in stack if frame.module]
    maker = modules[-1] if modules else forward_name(phrases.trace.operation_of(conflict.node))
    return f"{'The result' if conflict.slot == 'result' else 'An input'} of {quoted(maker)}"


def card(phrases: Phrases, fault: Fault) -> Card:
    if not fault.conflicts or fault.saved is None or fault.backward is None:
        return unexplained(phrases, fault, "A tensor was changed after it was saved for backward.")
    conflict, subject = fault.conflicts[0], subject_of(fault, _by_its_use(phrases, fault))
    saved_in, failed_in = (phrases.run.iterations.number_at(event.time) for event in (fault.saved, fault.backward))
    it = "a view of it" if conflict.is_view and not fault.is_weight else "it"
    saving = f"iteration {saved_in} saved {it}" if saved_in not in (None, failed_in) else f"{it} was saved"
    headline = f"{subject} was changed after {saving} for backward"
    layout = phrases.run.notes.weights[conflict.weight].layout if fault.is_weight else conflict.layout
    facts = [("the view is " if it != "it" else "") + phrases.layout(layout)]
    rows = [phrases.row("saved", fault.saved, _why_saved(phrases, fault)), *carry_rows(phrases, fault)]
    rows += [write_row(phrases, write) for write in fault.writes[:_MOST_ROWS]]
    cause = cause_of(phrases, fault)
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
    return Card(headline + ".", " · ".join(facts), rows, cause, gaps=_changed_gaps(phrases, fault))


def _likewise(names: list[str]) -> str:
    modules = {name.rpartition(".")[0] for name in names}
    if len(names) > 1 and len(modules) == 1 and (module := modules.pop()):
        return f"{len(names)} more tensors of {quoted(module)} likewise"
    return f"{named(names, 2)} likewise"


def _changed_gaps(phrases: Phrases, fault: Fault) -> list[str]:
    gaps = saving_gaps(phrases, fault)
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
