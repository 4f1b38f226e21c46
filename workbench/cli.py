"""`autograd-workbench run` and `autograd-workbench show`."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.capture import launch
from workbench.errors import WorkbenchError
from workbench.options import Options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autograd-workbench", description="Explains PyTorch's autograd errors.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", allow_abbrev=False, help="run a script unchanged, and explain any autograd fault in it"
    )
    Options.add_to(run)
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as with python -m")
    run.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGS]", help="all that follows is the program's"
    )
    show = commands.add_parser("show", allow_abbrev=False, help="print the findings of saved traces")
    show.add_argument("traces", nargs="+", type=Path, metavar="TRACE", help="one file, or one for each rank")
    show.add_argument("--json", type=Path, metavar="PATH", help="write the findings as JSON")
    show.add_argument("--html", type=Path, metavar="PATH", help="write the explorer as an offline page")
    return parser


def main(argv: Sequence[str] | None = None) -> int | str | None:
    arguments = _parser().parse_args(argv)
    try:
        return _run(arguments) if arguments.command == "run" else _show(arguments)
    except WorkbenchError as error:
        print(f"autograd-workbench: {error}", file=sys.stderr)
        return 2


def _run(arguments: argparse.Namespace) -> int | str | None:
    from workbench.ranks import own_path, own_rank
    from workbench.recording import Recording
    from workbench.trace.file import check_writable
    from workbench.trial.plan import Origin

    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise WorkbenchError("Name the program to run, as in: autograd-workbench run train.py --epochs 3")
    paths = [path and own_path(Path(path).absolute()) for path in (arguments.json, arguments.html, arguments.save)]
    for path in filter(None, paths):
        check_writable(path)
    recording = Recording(Options.of(arguments))
    try:
        code, namespace = launch.prepare(program[0], program[1:], arguments.is_module)
    except SyntaxError as mistake:
        return _end_with(mistake.with_traceback(None))
    process = os.getpid()
    with launch.unwinding_on_termination(own_rank() is not None):
        recording._start(launch.run.__code__, namespace, Origin.of_script(sys.argv))
        error = launch.run(code, namespace)
        if os.getpid() != process:  # a child of the program's own fork has come all the way out
            return _end_with(error)
        recording._stop(error)
        status = _end_with(error)
        try:
            label = "" if own_rank() is None else f" (rank {own_rank()})"
            launch.flush()
            with contextlib.suppress(ValueError, OSError):
                print(f"\nautograd-workbench{label}: {recording.report}", file=sys.stderr)
            recording.report._write(*paths)
        except WorkbenchError as problem:  # the program's own status stands
            print(f"autograd-workbench: {problem}", file=sys.stderr)
    if isinstance(error, (KeyboardInterrupt, launch.Terminated)):
        launch.die_of(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
    return status


def _end_with(error: BaseException | None) -> int | str | None:
    """Show an error as Python would, and give the status that it would exit with."""
    if error is None or isinstance(error, SystemExit):
        return error.code if error else 0
    if not isinstance(error, launch.Terminated):
        sys.excepthook(type(error), error, error.__traceback__)
    return 1


def _show(arguments: argparse.Namespace) -> int:
    from workbench.ranks import as_one_text, files_of
    from workbench.report import load

    reports = [load(path) for given in arguments.traces for path in files_of(given)]
    next((report for report in reports if report.findings), reports[0])._write(arguments.json, arguments.html, None)
    print(reports[0] if len(reports) == 1 else as_one_text(reports))
    return 0
