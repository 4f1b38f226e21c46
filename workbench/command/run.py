"""`autograd-workbench run`: a program, unchanged, and then its report."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

from workbench import launch
from workbench.api.report import Report, write_files
from workbench.command import termination
from workbench.command.ranks import own_path
from workbench.errors import WorkbenchError
from workbench.options import Options
from workbench.trace.file import check_writable
from workbench.watcher import Watcher


def run(arguments: argparse.Namespace) -> int | str | None:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise WorkbenchError("Name the program to run, as in: autograd-workbench run train.py --epochs 3")
    paths = [path and own_path(Path(path).absolute()) for path in (arguments.json, arguments.html, arguments.save)]
    for path in filter(None, paths):
        check_writable(path)
    watcher = Watcher(Options.of(arguments))
    try:
        code, namespace = launch.prepare(program[0], program[1:], arguments.is_module)
    except SyntaxError as mistake:
        return termination.end_with(mistake.with_traceback(None))
    process, rank = os.getpid(), launch.own_rank()
    with termination.unwinding_on_termination() if rank is not None else contextlib.nullcontext():
        watcher.start(launch.run.__code__, namespace)
        error = launch.run(code, namespace)
        if os.getpid() != process:  # a child of the program's own fork has come all the way out
            return termination.end_with(error)
        explanation = watcher.stop(error)
        status = termination.end_with(error)
        report = Report(explanation) if explanation else None
        _tell(report or watcher.failure, rank)
        try:
            if report:
                write_files(report, *paths)
        except WorkbenchError as problem:  # the program's own status stands
            _tell(problem, rank)
    if isinstance(error, (KeyboardInterrupt, termination.Terminated)):
        termination.die_of(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
    return status


def _tell(message: object, rank: int | None) -> None:
    label = "" if rank is None else f" (rank {rank})"
    termination.flush()
    with contextlib.suppress(ValueError, OSError):  # the program may have closed it
        print(f"\nautograd-workbench{label}: {message}", file=sys.stderr)
