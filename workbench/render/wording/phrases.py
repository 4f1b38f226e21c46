"""The small phrases from which the sentences are made."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from workbench.diagnose.fault import Event
from workbench.graph.edges import weight_of
from workbench.graph.run import Run
from workbench.render.card import Call, Row, quoted
from workbench.trace.tables import FIRST_TIME

_PASSES_ON = re.compile(r"(T|Transpose|View|ToCopy|Permute|Expand|Unsqueeze|Squeeze|Split|Select|Slice)Backward\d")
_OUR_FOLDER = re.compile(r"workbench[\\/]capture[\\/]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Of items that are already worded."""
    shown = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most + 1 else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def named(names: Sequence[str], most: int = 3) -> str:
    return listed([quoted(name) for name in names], most)


def size(nbytes: float) -> str:
    units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")]
    return next((f"{nbytes / unit:.1f} {name}" for unit, name in units if nbytes >= unit), f"{nbytes:.0f} bytes")


class Phrases:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.trace = run.trace

    def line(self, source: int, line: int) -> str:
        name = self.run.notes.sources[source].name
        path = PurePath(name)
        if path.is_absolute():
            here = Path.cwd()
            name = str(path.relative_to(here) if path.is_relative_to(here) else PurePath(*path.parts[-2:]))
        return f"{name}:{line}"

    def place(self, site: int) -> str:
        line = self.trace.line_at(site)
        return self.line(*line) if line else "an unknown line"

    def when(self, first: int, last: int = 0) -> str:
        if first < self.run.notes.start:
            return "earlier cell" if first >= FIRST_TIME else ""
        iterations = self.run.iterations
        start, end = iterations.number_at(first), iterations.number_at(max(first, last))
        if start is None:
            if not len(iterations.starts):
                return ""
            return "before the loop" if first < iterations.starts[0] else "after the loop"
        return f"iteration {start}" if end in (start, None) else f"iterations {start}–{end}"

    def span(self, first: int, last: int) -> str:
        start, end = map(self.run.iterations.number_at, (first, last))
        if start is None or end is None or start == end:
            return self.when(last)
        return f"iteration {start} → {end}"

    def row(self, label: str, event: Event, remark: str = "") -> Row:
        when = self.when(event.time, event.last)
        line = self.trace.line_at(event.site)
        if event.since is not None:
            return Row(label, "", "not seen", "", f"between {self.place(event.since)} and {self.place(event.site)}")
        if line is None:
            return Row(label, when, "not seen", "", remark)
        return Row(label, when, self.line(*line), self.trace.code(*line).strip(), remark, self.stack(event.site), line)

    def source_row(self, label: str, when: str, line: tuple[int, int], remark: str) -> Row:
        remark = "; ".join(filter(None, [remark, "line inferred from the source"]))
        return Row(label, when, self.line(*line), self.trace.code(*line).strip(), remark, line=line)

    def stack(self, site: int) -> list[Call]:
        """The user's frames, and of the libraries' those that name a module."""
        return [
            Call(self.line(frame.source, frame.line), frame.function, self.trace.code(frame.source, frame.line).strip())
            for frame in self.trace.stack(site)
            if frame.user or frame.function.endswith((".forward", ".step"))
            if not _OUR_FOLDER.search(self.run.notes.sources[frame.source].name)
        ]

    def layout(self, index: int | None) -> str:
        if index is None:
            return ""
        layout = self.run.notes.layouts[index]
        return f"{layout.dtype} {list(layout.shape)} on {layout.device}"

    def weight_behind(self, node: int) -> str:
        """The name of the weight that a node is, or merely reshapes."""
        for _ in range(4):
            inputs = self.run.edges.inputs(node)
            if node > 0 and len(inputs) == 1 and _PASSES_ON.fullmatch(self.trace.operation_of(node)):
                node = inputs[0]
        weight = weight_of(node)
        return "" if weight is None else self.run.notes.weights[weight].name

    def input(self, node: int, site: int) -> str:
        if name := self.weight_behind(node):
            return quoted(name)
        if node < 0:
            return "an unnamed tensor with requires_grad=True"
        made_at = self.trace.site_of(node)
        elsewhere = self.trace.line_at(made_at) not in (None, self.trace.line_at(site))
        return f"its input from {self.place(made_at)}" if elsewhere else "its input"
