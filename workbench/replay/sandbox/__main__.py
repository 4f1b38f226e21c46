"""The start of a sandboxed process: `python -m workbench.replay.sandbox FOLDER`."""

import contextlib
import importlib
import os
import sys
from pathlib import Path

import msgspec

from workbench.replay.sandbox.cleanup import continue_in_kept_child
from workbench.replay.sandbox.namespaces import isolation
from workbench.replay.sandbox.redirection import caches, enforcement
from workbench.replay.sandbox.redirection.redirects import Redirects
from workbench.replay.sandbox.redirection.scratch import ScratchFolder
from workbench.replay.sandbox.setup import SETUP_VARIABLE, Setup


def main(folder: Path, setup: Setup) -> None:
    """Confine this process before any thread has started, since one that is running already would stay free."""
    with contextlib.suppress(OSError):  # if memory runs out, Linux is to end the replay, and not the user's kernel
        Path("/proc/self/oom_score_adj").write_text("1000")
    if setup.confinement.has_namespaces:
        isolation.enter(folder)
    else:
        if sys.platform == "linux":
            continue_in_kept_child(folder)
        enforcement.restrict_to(folder)
        caches.move_into(folder)
    if setup.redirects:
        scratch = ScratchFolder(folder)
        os.environ["TMPDIR"] = str(scratch.temporary_folder())
        Redirects(scratch).install()
    importlib.import_module(setup.module).main(folder, setup)


if __name__ == "__main__":
    main(Path(sys.argv[1]), msgspec.json.decode(os.environ[SETUP_VARIABLE], type=Setup))
