"""Runs Python and the command in other processes."""

import subprocess
import sys

from support import warm


def python(folder, *arguments, is_warm=False, **options):
    """A warm Python has imported torch already, and has frames of its own at the top of a traceback."""
    command = [*(warm.PYTHON if is_warm else [sys.executable]), *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, **options)


def workbench(folder, *arguments, is_warm=True):
    return python(folder, "-m", "workbench", *arguments, is_warm=is_warm)
