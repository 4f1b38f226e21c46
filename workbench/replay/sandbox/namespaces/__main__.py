"""Finds out whether this system allows all that a sandbox needs, by doing it. If not, the cause is printed."""

import sys
from pathlib import Path

from workbench.replay.sandbox.namespaces import isolation, network, view

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        isolation.enter(folder)
        network.enter()
        view.enter(folder)
    except OSError as error:
        sys.exit(error.strerror)
