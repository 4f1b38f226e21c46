"""How a sandboxed process is started, and what it is told about itself."""

import os
import sys
from pathlib import Path

from msgspec import Struct

from workbench.replay.sandbox.confinement import Confinement
from workbench.replay.sandbox.namespaces import network, view

SETUP_VARIABLE = "AUTOGRAD_WORKBENCH_REPLAY"
"""Holds the `Setup` as JSON. A process that has it is a replay."""


class Setup(Struct, frozen=True):
    module: str
    """Its `main` is called with the sandbox's folder and this setup. It calls `confine_job` before each job."""
    confinement: Confinement
    redirects: bool
    """Whether Python's writes go to copies in the sandbox's folder."""

    def confine_job(self, folder: Path) -> None:
        """Give this process files and a network that no earlier job has used."""
        if self.confinement.has_own_network:
            network.enter()
        if self.confinement.has_namespaces:
            view.enter(folder)

    def has_tried_the_network(self) -> bool:
        """Tell whether this job has tried to connect to something that its own network does not have."""
        return self.confinement.has_own_network and network.failed_connections() > 0


def python_command(module: str, folder: Path) -> list[str]:
    """Return the command that runs one of the sandbox's modules."""
    return [sys.executable, "-m", module, str(folder)]


def python_variables() -> dict[str, str]:
    """Return the environment in which such a command finds the modules that this process does."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
