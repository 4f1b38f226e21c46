"""Recording a block of code."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from workbench.cells import Cells, running_shell
from workbench.errors import WorkbenchError
from workbench.options import Options
from workbench.render.text import card_as_text
from workbench.render.wording.summary import own_error
from workbench.report import Report
from workbench.trial.plan import Origin

if TYPE_CHECKING:
    from workbench.capture.recorder import Recorder


def record(*, nan: bool = False, watch: str | Iterable[str] = (), values: bool = False) -> "Recording":
    """Watch the code in a `with` block. It runs as it would have; afterwards `recording.report` has the findings.

    If it raises one of autograd's errors, the explanation is also added to the exception as a note.

    nan:    watch every node for NaN and infinity from the start, which is slow. By default only the leaves are checked.
    watch:  expressions such as "model.hidden" whose versions the explorer should plot.
    values: also measure how far weights and watched tensors move. This copies them once, and synchronises.
    """
    return Recording(Options(nan, (watch,) if isinstance(watch, str) else tuple(watch), values))


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise WorkbenchError("Recording needs PyTorch, which is not installed here. Run: pip install torch")
    try:
        importlib.import_module("workbench.capture.recorder")
    except (ImportError, AttributeError) as error:
        raise WorkbenchError(f"Recording needs PyTorch 2.10 or later, which could not be imported: {error}") from error


class Recording:
    def __init__(self, options: Options, recorder: "Recorder | None" = None) -> None:
        """With the recorder of an earlier recording, this one also knows the graphs which that left alive."""
        require_torch()
        self._options = options
        self._recorder = recorder
        self._frame: FrameType | None = None
        self._began: tuple[int, int, int, int] | None = None
        """Set while this recording runs within another, whose recorder it then shares."""
        self._running = False
        self._origin: Origin | None = None
        self._report: Report | None = None
        self._failure = "The report is ready once the `with` block has ended."

    @property
    def report(self) -> Report:
        if self._report is None:
            raise WorkbenchError(self._failure)
        return self._report

    def __enter__(self) -> "Recording":
        self._frame = frame = sys._getframe(1)
        is_script = frame.f_globals.get("__name__") == "__main__"
        self._start(
            frame.f_back and frame.f_back.f_code, frame.f_globals, Origin.of_script(sys.argv) if is_script else None
        )
        return self

    def __exit__(self, kind: object, error: BaseException | None, entry: TracebackType | None) -> None:
        from workbench.capture.names import local_values

        frame, self._frame = self._frame, None
        self._stop(error, local_values(frame) if frame else {})
        self._annotate(error)

    def _start(self, outside: CodeType | None, namespace: Mapping[str, Any], origin: Origin | None = None) -> None:
        from workbench.capture.recorder import Recorder

        if self._running:
            raise WorkbenchError("This recording is already running. Call record() again for another.")
        shell = running_shell()
        cells = shell and Cells(shell)
        self._origin = Origin.of_cells(cells.history(), cells.failed()) if cells else origin
        if Recorder.running:
            if not Recorder.running.at_home():
                raise WorkbenchError("Another thread is recording, and only one can at a time.")
            self._recorder, self._began = Recorder.running, Recorder.running.position()
        else:
            self._recorder = self._recorder if self._recorder and self._recorder.reusable else Recorder()
            self._began = None
            self._recorder.start(self._options, outside, namespace, cells.find if cells else None)
        self._running = True

    def _stop(self, error: BaseException | None, variables: Mapping[str, Any] | None = None) -> None:
        """Never raises, short of an interrupt: what went wrong here is told when the report is asked for."""
        from workbench.capture.tracebacks import hide_our_frames

        assert self._recorder is not None
        self._running, self._report = False, None
        try:
            if self._began is None:
                self._recorder.uninstall()
            hide_our_frames(error)
            trace = self._recorder.trace(error, variables, self._began)
            known = {source.text for source in trace.notes.sources}
            # A repair may have to edit a cell of which nothing ran here, such as the one that built the model.
            trace.notes.sources += [
                cell for cell in (self._origin.cells if self._origin else ()) if cell.text not in known
            ]
            self._report = Report(trace, self._origin)
        except Exception:
            self._failure = own_error(traceback.format_exc())

    def _annotate(self, error: BaseException | None) -> None:
        if error is not None and self._report and self._report._explains(error):
            note = "\n" + "\n\n".join(map(card_as_text, self._report._answer.cards[:3]))
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
