"""Finds the best confinement that this system has."""

import subprocess
import sys
import tempfile
from pathlib import Path

from workbench.replay.sandbox.cleanup import remove_folder
from workbench.replay.sandbox.confinement import Confinement, Harm
from workbench.replay.sandbox.redirection import enforcement
from workbench.replay.sandbox.setup import python_command, python_variables

_SECONDS_FOR_THE_PROBE = 20
"""It takes a fraction of a second, unless a network's disk has stopped answering."""


def best_confinement(allows_network: bool) -> Confinement:
    obstacle = _obstacle_to_namespaces()
    if not obstacle:
        return Confinement(obstacle, allows_network, (Harm.NETWORK,) if allows_network else ())
    is_prevented = {
        Harm.FILES: enforcement.protects_files(),
        Harm.SIGNALS: enforcement.protects_processes(),
        Harm.LEFTOVERS: sys.platform == "linux",
    }
    return Confinement(obstacle, allows_network, tuple(harm for harm in Harm if not is_prevented.get(harm)))


def _obstacle_to_namespaces() -> str:
    """Try them out, since many things can forbid them: a setting, AppArmor, a container's rules or an old kernel."""
    if sys.platform != "linux":
        return "that needs Linux"
    folder = Path(tempfile.mkdtemp(prefix="awb-")).resolve()
    try:
        probe = subprocess.run(
            python_command("workbench.replay.sandbox.namespaces", folder),
            env=python_variables(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_FOR_THE_PROBE,
        )
    except subprocess.TimeoutExpired:
        return "one of this system's mounted disks does not answer"
    finally:
        remove_folder(folder)
    if probe.returncode == 0:
        return ""
    last_line = probe.stderr.strip().rpartition("\n")[2]
    return f"this system does not allow the namespaces that it takes ({last_line})"
