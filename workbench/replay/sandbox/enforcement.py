"""Has Linux's Landlock refuse writes. It needs no privileges, and child processes inherit it."""

import ctypes
from pathlib import Path

_FIRST_COMPLETE_VERSION = 3
"""That of Linux 6.2. Earlier versions of Landlock let a process truncate any file."""
_DEVICES = ("/dev", "/proc")
"""Their files may be written, and none made or removed. Terminals and GPU drivers need that."""
_SHARED_MEMORY = "/dev/shm"
"""A DataLoader's workers keep their locks and batches here."""


def is_enforced() -> bool:
    """Tell whether this system can stop a process from changing files."""
    return _landlock_version() >= _FIRST_COMPLETE_VERSION


def forbid_writes_outside(folder: Path) -> None:
    """Restrict this thread, and all that it starts from now on, as far as the system can."""
    if _landlock_version() == 0:
        return
    from landlock import FSAccess, Ruleset

    harmless = FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.EXECUTE | FSAccess.IOCTL_DEV
    ruleset = Ruleset(FSAccess.all() & ~harmless)
    ruleset.allow(folder)
    ruleset.allow(*_existing(_SHARED_MEMORY))
    ruleset.allow(*_existing(*_DEVICES), rules=FSAccess.WRITE_FILE)
    ruleset.apply()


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
