"""Recording a `with` block."""

import sys
from collections.abc import Iterable
from types import FrameType, TracebackType

from workbench.api.report import Report
from workbench.api.watcher import Watcher
from workbench.errors import WorkbenchError
from workbench.options import Options
from workbench.replay.origin import Origin
from workbench.report.text import card_as_text

_CARDS_IN_NOTE = 3


def record(
    *, nan: bool = False, watch: str | Iterable[str] = (), values: bool = False, all: bool = False
) -> "Recording":
    """Watch the code in a `with` block. It runs as it would have; afterwards `recording.report` has the findings.

    If it raises one of autograd's errors, the explanation is also added to the exception as a note.

    nan:    watch every node for NaN and infinity from the start, which is slow. By default only the leaves are checked.
    watch:  expressions such as "model.hidden" whose versions the explorer should plot.
    values: also measure how far weights and watched tensors move. This copies them once, and synchronises.
    all:    watch every call in every iteration. By default a loop that has settled is checked at its backwards and steps.
    """
    return Recording(Options(nan, (watch,) if isinstance(watch, str) else tuple(watch), values, all))


class Recording:
    def __init__(self, options: Options) -> None:
        self._watcher = Watcher(options)
        self._frame: FrameType | None = None
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise WorkbenchError(self._watcher.failure or "The report is ready once the `with` block has ended.")
        return self._report

    def __enter__(self) -> "Recording":
        if self._frame:
            raise WorkbenchError("This recording is already running. Call record() again for another.")
        frame = sys._getframe(1)
        origin = Origin.of_script(sys.argv) if frame.f_globals.get("__name__") == "__main__" else None
        self._watcher.start(frame.f_back and frame.f_back.f_code, frame.f_globals, origin)
        self._frame, self._report = frame, None
        return self

    def __exit__(self, kind: object, error: BaseException | None, entry: TracebackType | None) -> None:
        frame, self._frame = self._frame, None
        explanation = self._watcher.stop(error, frame)
        self._report = Report(explanation) if explanation else None
        if error is not None and explanation and explanation.is_about(error):
            note = "\n" + "\n\n".join(map(card_as_text, explanation.answer.diagnoses[:_CARDS_IN_NOTE]))
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
