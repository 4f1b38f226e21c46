"""The options of `%%gradcheck` and `%gradcheck`."""

import argparse
import shlex
from pathlib import Path
from typing import NoReturn

from workbench.errors import WorkbenchError
from workbench.options import Options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WorkbenchError(f"{message}. Run %%gradcheck? for the options.")


PARSER = _Parser(
    prog="%%gradcheck",
    add_help=False,
    allow_abbrev=False,
    description="Run the cell as usual, and explain any autograd fault in it: which tensor, which lines, and how to "
    "repair it. `%gradcheck on` watches every cell, silent until there is a finding; `off` ends that.",
)
Options.add_to(PARSER)
PARSER.add_argument("--report", metavar="NAME", help="also put the report into this variable")
PARSER.add_argument("--try", dest="trial", action="store_true", help="try the first repair in a new process")
PARSER.add_argument("--timeout", type=float, metavar="SECONDS", help="the time limit for --try")


def parse(line: str) -> argparse.Namespace:
    """Raises for whatever can be known to go wrong before the cell runs."""
    from workbench.trace.file import check_writable
    from workbench.watcher import require_torch

    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.escape = True, ""  # backslashes belong to Windows paths
    try:
        arguments = PARSER.parse_args(list(words))
    except ValueError as error:
        raise WorkbenchError(f"Cannot read the options: {error}.") from None
    Options.of(arguments)
    if arguments.report is not None and not arguments.report.isidentifier():
        raise WorkbenchError(f"--report needs a variable's name, not {arguments.report!r}.")
    if arguments.timeout is not None and not arguments.timeout > 0:
        raise WorkbenchError("--timeout needs a positive number of seconds.")
    for name in ("json", "html", "save"):
        if (path := getattr(arguments, name)) is not None:
            setattr(arguments, name, Path(path).expanduser().absolute())  # the cell may change the folder
            check_writable(getattr(arguments, name))
    require_torch()
    return arguments
