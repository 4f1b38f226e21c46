"""One checked cell, from its first line to its report."""

import argparse
import sys
import traceback
from typing import Any

from workbench.capture.tracebacks import hide_our_frames
from workbench.errors import WorkbenchError
from workbench.explorer.outputs import Outputs
from workbench.options import Options
from workbench.recording import Recording
from workbench.render.wording.summary import own_error
from workbench.report import Report
from workbench.trial.verdict import TIME_LIMIT


class Check:
    def __init__(self, shell: Any, arguments: argparse.Namespace, recorder: Any, quiet: bool, cell: Any) -> None:
        """A quiet check shows nothing unless it has a finding."""
        self._shell = shell
        self._arguments = arguments
        self.quiet = quiet
        self._outputs = Outputs(shell, getattr(cell, "cell_id", None) or getattr(cell, "raw_cell", None))
        self._recording = recording = Recording(Options.of(arguments), recorder)
        if not quiet:
            self._outputs.reserve(lambda: recording._recorder.progress() if recording._recorder else (0, 0))
        recording._start(type(shell).run_code.__code__, shell.user_ns)
        self._their_showtraceback = vars(shell).get("showtraceback")
        show = shell.showtraceback

        def showtraceback(*args: Any, **kwargs: Any) -> None:
            hide_our_frames(sys.exception())
            show(*args, **kwargs)

        shell.showtraceback = showtraceback

    def finish(self, error: BaseException | None) -> Any:
        """Returns the recorder, for the next checked cell to go on with."""
        vars(self._shell).pop("showtraceback", None)
        if self._their_showtraceback:
            self._shell.showtraceback = self._their_showtraceback
        try:
            self._recording._stop(error)
            self._deliver(self._recording.report)
        except WorkbenchError as problem:
            print(f"%%gradcheck: {problem}", file=sys.stderr)
        except Exception:
            print(own_error(traceback.format_exc()), file=sys.stderr)
        finally:
            self._outputs.release()
        return self._recording._recorder

    def _deliver(self, report: Report) -> None:
        arguments = self._arguments
        if arguments.report:
            self._shell.user_ns[arguments.report] = report
        try:
            if not self.quiet or report.findings or report._answer.errors:
                self._outputs.show(report._shown())
        finally:
            report._write(arguments.json, arguments.html, arguments.save)
        if arguments.trial and report.findings:
            try:
                print(report.try_repair(timeout=arguments.timeout or TIME_LIMIT))
            except KeyboardInterrupt:
                print("%%gradcheck: the trial was interrupted.", file=sys.stderr)
