"""Recording a block of code."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from workbench.capture.arrival import TorchArrival
from workbench.capture.tracebacks import hide_our_frames
from workbench.cells import Cells, running_shell
from workbench.errors import WorkbenchError
from workbench.options import Options
from workbench.render.text import card_as_text
from workbench.render.wording.summary import own_error
from workbench.report import Report
from workbench.trial.plan import Origin

if TYPE_CHECKING:
    from workbench.capture.recorder import Position, Recorder

_NOT_YET = "The report is ready once the `with` block has ended."


def record(*, nan: bool = False, watch: str | Iterable[str] = (), values: bool = False) -> "Recording":
    """Watch the code in a `with` block. It runs as it would have; afterwards `recording.report` has the findings.

    If it raises one of autograd's errors, the explanation is also added to the exception as a note.

    nan:    watch every node for NaN and infinity from the start, which is slow. By default only the leaves are checked.
    watch:  expressions such as "model.hidden" whose versions the explorer should plot.
    values: also measure how far weights and watched tensors move. This copies them once, and synchronises.
    """
    return Recording(Options(nan, (watch,) if isinstance(watch, str) else tuple(watch), values))


def require_torch() -> None:
    """Does not import it: the program may have settings to make first."""
    if importlib.util.find_spec("torch") is None:
        raise WorkbenchError("Recording needs PyTorch, which is not installed here. Run: pip install torch")


class Recording:
    def __init__(self, options: Options, recorder: "Recorder | None" = None) -> None:
        """With the recorder of an earlier recording, this one also knows the graphs which that left alive."""
        require_torch()
        self._options = options
        self._recorder = recorder
        self._frame: FrameType | None = None
        self._position: Position | None = None
        """Set while this recording runs within another, whose recorder it then shares."""
        self._begin: Callable[[], None] | None = None
        """Set from start to stop."""
        self._begun = False
        self._arrival: TorchArrival | None = None
        self._origin: Origin | None = None
        self._report: Report | None = None
        self._failure = _NOT_YET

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
        frame, self._frame = self._frame, None
        self._stop(error, frame)
        self._annotate(error)

    def _start(self, outside: CodeType | None, namespace: Mapping[str, Any], origin: Origin | None = None) -> None:
        if self._begin:
            raise WorkbenchError("This recording is already running. Call record() again for another.")
        shell = running_shell()
        cells = Cells(shell) if shell else None
        self._origin = Origin.of_cells(cells.history(), cells.failed()) if cells else origin
        self._report, self._failure, self._begun = None, _NOT_YET, False
        self._begin = partial(self._begin_watching, outside, namespace, cells)
        if "torch" in sys.modules:
            self._begin()
        else:
            self._arrival = TorchArrival(self._begin)

    def _begin_watching(self, outside: CodeType | None, namespace: Mapping[str, Any], cells: Cells | None) -> None:
        """Never raises: the user's code has to run in any case, and what went wrong is told in place of the report."""
        self._begun, recorder, self._recorder, self._position = True, self._recorder, None, None
        try:
            from workbench.capture.recorder import Recorder

            if Recorder.running is None:
                recorder = recorder if recorder and recorder.reusable else Recorder()
                recorder.start(self._options, outside, namespace, cells.find if cells else None)
                self._recorder = recorder
            elif Recorder.running.at_home():
                self._recorder, self._position = Recorder.running, Recorder.running.join(self._options)
            else:
                self._failure = "Nothing was recorded: another thread was recording, and only one can at a time."
        except ImportError as error:
            self._failure = f"Nothing was recorded: that needs PyTorch 2.10 or later. {error}"
        except Exception:
            self._failure = own_error(traceback.format_exc())

    def _stop(self, error: BaseException | None, frame: FrameType | None = None) -> None:
        """Never raises either, short of an interrupt. `frame` is that of the `with` block."""
        begin, self._begin = self._begin, None
        if self._arrival:
            self._arrival.cancel()
        if begin and not self._begun:
            if "torch" in sys.modules:
                self._failure = "Nothing was recorded: torch was first imported on another thread. Import it before."
                return
            begin()
        if self._recorder is None:
            return
        try:
            if self._position is None:
                self._recorder.uninstall()
            hide_our_frames(error)
            trace = self._recorder.trace(error, frame, self._position)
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
