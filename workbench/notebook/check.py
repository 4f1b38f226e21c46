"""One checked cell, from its first line to its report."""

import argparse
import sys
import traceback
from typing import Any

from workbench.api.report import Report, write_files
from workbench.capture.tracebacks import hide_our_frames
from workbench.errors import WorkbenchError
from workbench.explanation import Explanation
from workbench.explorer.outputs import Outputs
from workbench.options import Options
from workbench.render.wording.summary import own_error
from workbench.trial.verdict import TIME_LIMIT
from workbench.watcher import Watcher


class Check:
    def __init__(self, shell: Any, arguments: argparse.Namespace, recorder: Any, quiet: bool, cell: Any) -> None:
        """A quiet check shows and writes nothing unless it has a finding."""
        self._shell = shell
        self._arguments = arguments
        self.quiet = quiet
        self._outputs = Outputs(shell, getattr(cell, "cell_id", None) or getattr(cell, "raw_cell", None))
        self._watcher = watcher = Watcher(Options.of(arguments), recorder)
        if not quiet:
            self._outputs.reserve(lambda: watcher.recorder.progress() if watcher.recorder else (0, 0))
        watcher.start(type(shell).run_code.__code__, shell.user_ns)
        self._their_showtraceback = vars(shell).get("showtraceback")
        show = shell.showtraceback

        def showtraceback(*args: Any, **kwargs: Any) -> None:
            hide_our_frames(sys.exception())
            show(*args, **kwargs)

        shell.showtraceback = showtraceback

    def finish(self, error: BaseException | None, clear: bool) -> Any:
        """`clear` has even a quiet check write its files. Returns the recorder, for the next checked cell."""
        vars(self._shell).pop("showtraceback", None)
        if self._their_showtraceback:
            self._shell.showtraceback = self._their_showtraceback
        try:
            if explanation := self._watcher.stop(error):
                self._deliver(explanation, clear)
            else:
                print(f"%%gradcheck: {self._watcher.failure}", file=sys.stderr)
        except WorkbenchError as problem:
            print(f"%%gradcheck: {problem}", file=sys.stderr)
        except Exception:
            print(own_error(traceback.format_exc()), file=sys.stderr)
        finally:
            self._outputs.release()
        return self._watcher.recorder

    def _deliver(self, explanation: Explanation, clear: bool) -> None:
        arguments, report = self._arguments, Report(explanation)
        shows = not self.quiet or explanation.faults or explanation.answer.errors
        if not shows and not clear:
            return
        if arguments.report:
            self._shell.user_ns[arguments.report] = report
        try:
            if shows:
                self._outputs.show(explanation)
        finally:
            write_files(report, arguments.json, arguments.html, arguments.save)
        if arguments.trial and explanation.faults:
            try:
                print(report.try_repair(timeout=arguments.timeout or TIME_LIMIT))
            except KeyboardInterrupt:
                print("%%gradcheck: the trial was interrupted.", file=sys.stderr)
