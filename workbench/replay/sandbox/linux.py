"""The system calls of Linux that Python 3.11 has no functions for. Each raises an `OSError` if it fails."""

import ctypes
import enum
import os
import struct
from pathlib import Path


class Namespace(enum.IntFlag):
    MOUNTS = 0x00020000
    SHARED_MEMORY = 0x08000000
    USERS = 0x10000000
    PROCESSES = 0x20000000
    NETWORK = 0x40000000


class Mount(enum.IntFlag):
    READ_ONLY = 1
    BIND = 1 << 12
    RECURSIVE = 1 << 14
    UNBINDABLE = 1 << 17
    PRIVATE = 1 << 18


class Setting(enum.IntEnum):
    """The options of `prctl`."""

    SIGNAL_AT_DEATH_OF_PARENT = 1
    DROP_CAPABILITY = 24
    ADOPT_ORPHANS = 36
    NO_NEW_PRIVILEGES = 38


class Capability(enum.IntEnum):
    TRACE_PROCESSES = 19
    MOUNT = 21


# The C library may have no function for these. They have the same numbers on all processors.
_MOUNT_SETATTR = 442
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446

_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_MNT_DETACH = 2
_CAPABILITY_VERSION = 0x20080522
_LANDLOCK_SCOPE_SIGNAL = 2
_LANDLOCK_MOVE_FILES = 1 << 13
_LANDLOCK_RULE_FOR_FOLDER = 1


def unshare(namespaces: Namespace) -> None:
    _call("unshare", namespaces)


def configure(setting: Setting, value: int) -> None:
    _call("prctl", setting, value, 0, 0, 0)


def mount(source: Path | str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", os.fsencode(source), bytes(target), kind.encode(), flags, options.encode())


def make_read_only(target: Path) -> None:
    """Forbid changes to a mount and to all those below it. Devices can still be written to."""
    attributes = (ctypes.c_uint64 * 4)(Mount.READ_ONLY)
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, bytes(target), _AT_RECURSIVE, attributes, ctypes.sizeof(attributes))


def replace_root(new_root: Path) -> None:
    """Make a mount the root of this namespace, and let go of the old one. The man page of `pivot_root` has this way."""
    os.chdir(new_root)
    _call("pivot_root", b".", b".")
    _call("umount2", b".", _MNT_DETACH)


def keep_only_capabilities(mask: int) -> None:
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    effective_permitted_inheritable = (ctypes.c_uint32 * 6)(mask, mask, 0)
    _call("capset", header, effective_permitted_inheritable)


def forbid_signals_to_others() -> None:
    """Let this process signal only those that it starts from now on. The `landlock` package cannot do this.

    Every set of rules forbids moving files between folders unless it says otherwise, so this one has to allow that.
    """
    files_network_scopes = struct.pack("=QQQ", _LANDLOCK_MOVE_FILES, 0, _LANDLOCK_SCOPE_SIGNAL)
    ruleset = _call("syscall", _LANDLOCK_CREATE_RULESET, files_network_scopes, len(files_network_scopes), 0)
    root = os.open("/", os.O_PATH)
    rule = struct.pack("=Qi", _LANDLOCK_MOVE_FILES, root)
    _call("syscall", _LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_FOR_FOLDER, rule, 0)
    configure(Setting.NO_NEW_PRIVILEGES, 1)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(root)
    os.close(ruleset)


def _call(name: str, *arguments: object) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result
