"""The start of a sandboxed process: `python -m workbench.replay.sandbox FOLDER MODULE`."""

import runpy
import sys
from pathlib import Path

from workbench.replay.sandbox.enforcement import forbid_writes_outside
from workbench.replay.sandbox.redirects import Redirects
from workbench.replay.sandbox.scratch import ScratchFolder


def main(folder: Path, module: str) -> None:
    forbid_writes_outside(folder)  # first of all, since a thread that is running already would stay free
    Redirects(ScratchFolder(folder)).install()
    sys.argv = [module, str(folder)]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
