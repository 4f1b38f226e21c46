"""Has Linux's Landlock refuse writes and signals. It needs no privileges, and child processes inherit it."""

import ctypes
from pathlib import Path

from workbench.replay.sandbox import linux

_FIRST_USABLE_VERSION = 2
"""That of Linux 5.19. The one before refuses to move a file into another folder, even within the sandbox's."""
_FIRST_VERSION_FOR_FILES = 3
"""That of Linux 6.2. Earlier versions let a process truncate any file."""
_FIRST_VERSION_FOR_SIGNALS = 6
_DEVICES = ("/dev", "/proc")
"""Their files may be written, and none made or removed. NVIDIA's driver truncates one in /proc as it starts."""
_SHARED_MEMORY = "/dev/shm"
"""A DataLoader's workers keep their locks and batches here."""


def protects_files() -> bool:
    return _landlock_version() >= _FIRST_VERSION_FOR_FILES


def protects_processes() -> bool:
    return _landlock_version() >= _FIRST_VERSION_FOR_SIGNALS


def restrict_to(folder: Path) -> None:
    """Restrict this thread, and all that it starts from now on, as far as the system can."""
    if _landlock_version() < _FIRST_USABLE_VERSION:
        return
    from landlock import FSAccess, Ruleset

    harmless = FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.EXECUTE | FSAccess.IOCTL_DEV
    ruleset = Ruleset(FSAccess.all() & ~harmless)
    ruleset.allow(folder)
    ruleset.allow(*_existing(_SHARED_MEMORY))
    ruleset.allow(*_existing(*_DEVICES), rules=FSAccess.all_file() & ~harmless)
    ruleset.apply()
    if protects_processes():
        linux.forbid_signals_to_others()


def _landlock_version() -> int:
    """Return the version of Landlock's interface, or 0 if this system has none."""
    try:
        from landlock import landlock_abi_version

        ctypes.set_errno(0)  # the bindings take an error number that an earlier call left for their own
        return landlock_abi_version()
    except (ImportError, OSError, ValueError):  # they raise ValueError for a kernel's name such as "6.1.85+"
        return 0


def _existing(*folders: str) -> list[str]:
    return [folder for folder in folders if Path(folder).is_dir()]
