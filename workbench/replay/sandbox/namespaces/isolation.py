"""Moves a process to where it sees no other processes."""

import os
from pathlib import Path

from workbench.replay.sandbox import linux
from workbench.replay.sandbox.cleanup import continue_in_kept_child
from workbench.replay.sandbox.linux import Mount, Namespace


def enter(folder: Path) -> None:
    """Return as the first process of new namespaces. When that one ends, the system ends all the others in them.

    This has to come before any thread is started.
    """
    _enter_user_namespace()
    linux.unshare(Namespace.PROCESSES)
    continue_in_kept_child(folder)
    linux.unshare(Namespace.MOUNTS)
    linux.mount("", Path("/"), flags=Mount.RECURSIVE | Mount.PRIVATE)
    linux.mount("proc", Path("/proc"), "proc")


def _enter_user_namespace() -> None:
    """Gain the right to make the other namespaces, and keep the same user and group.

    Root has to keep its rights over other users' files too. Only a process outside can grant those, so a child does it.
    """
    process = Path(f"/proc/{os.getpid()}")
    reading_end, writing_end = os.pipe()
    helper = os.fork()
    if helper == 0:
        status = 1
        try:
            os.close(writing_end)
            if os.read(reading_end, 1):
                _map_ids(process)
                status = 0
        finally:
            os._exit(status)
    linux.unshare(Namespace.USERS)
    os.write(writing_end, b".")
    os.close(writing_end)
    os.close(reading_end)
    if os.waitpid(helper, 0)[1] != 0:
        raise PermissionError(0, "the user's id cannot be mapped")


def _map_ids(process: Path) -> None:
    (process / "setgroups").write_text("deny")
    for name, own_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        known_ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
        try:
            (process / name).write_text("".join(f"{first} {first} {size}\n" for first, _, size in known_ranges))
        except PermissionError:
            (process / name).write_text(f"{own_id} {own_id} 1\n")
