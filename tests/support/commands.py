import subprocess
import sys


def python(folder, *arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, **options)


def workbench(folder, *arguments):
    return python(folder, "-m", "workbench", *arguments)
