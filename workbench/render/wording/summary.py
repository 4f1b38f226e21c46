"""What was checked, and the remarks that are no findings."""

from workbench.diagnose.ungraded import find_ungraded
from workbench.graph.run import Run
from workbench.render.card import quoted
from workbench.render.wording.phrases import Phrases, count, listed, named


def checked(run: Run, findings: int) -> str:
    notes, numbers = run.notes, run.iterations.numbers
    parts = [
        count(notes.node_count, "operation"),
        count(notes.write_count, "in-place write"),
        count(notes.backward_count, "backward"),
    ]
    over = f" over {count(int(numbers[-1] - numbers[0]) + 1, 'iteration')}" if len(numbers) else ""
    if findings:
        return f"{count(findings, 'finding')} in {listed(parts)}{over}."
    ended = {"completed": "", "interrupted": ", up to the interrupt"}.get(notes.outcome, ", up to the error")
    if any(gap.reason == "fault" for gap in notes.gaps):
        ended = ", until recording stopped"
    return f"No autograd fault seen in {listed(parts)}{over}{ended}."


def notes(phrases: Phrases) -> list[str]:
    run, found = phrases.run, []
    for names, cut in find_ungraded(run):
        line = cut and run.trace.line_at(cut.site)
        where = (
            f": cut off by {cut.call} at {phrases.line(*line)}, {quoted(run.trace.code(*line).strip())}"
            if cut and line
            else ""
        )
        found.append(
            f"{named(names, 2)} {'is' if len(names) == 1 else 'are'} in an optimizer but never got a gradient{where}."
        )
    if compiled := list(dict.fromkeys(phrases.place(gap.site) for gap in run.notes.gaps if gap.reason == "compiled")):
        found.append(f"The inside of the compiled code called at {listed(compiled)} was not seen.")
    for gap in run.notes.gaps:
        if gap.reason == "limit":
            found.append(
                f"The trace reached its limit of {gap.detail}, so the detail of the oldest live graphs was dropped."
            )
        elif gap.reason == "watch":
            found.append(f"The watched {quoted(gap.detail)} never was a tensor.")
        elif gap.reason == "scaled":
            found.append(
                "Gradients were not checked for NaN once a GradScaler had scaled the loss: it overflows on purpose."
            )
        elif gap.reason == "outlived":
            found.append("This recording began inside another that ended first. What ran after that was not seen.")
    if run.notes.repeated_conflicts:
        found.append(f"The same conflicts came up in {count(run.notes.repeated_conflicts, 'further backward')}.")
    return found


def own_error(traceback: str) -> str:
    return f"autograd-workbench ran into an error of its own and stopped. Your code was not affected.\n{traceback}"


def progress(nodes: int, backwards: int) -> str:
    return f"Recording: {count(nodes, 'operation')} and {count(backwards, 'backward')} so far."


def on_ranks(ranks: list[int]) -> str:
    return f"On rank{'s' * (len(ranks) > 1)} {listed([str(rank) for rank in ranks], 16)}:"
