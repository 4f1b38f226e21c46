"""One program tries every harm, under each kind of confinement. Exactly those succeed that the user was told of.

All that it aims at is set up here: files, shared memory, a helper process, and servers on the loopback.
"""

import contextlib
import ctypes
import os
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.sandboxes import KINDS, replay_script, sandbox_of

from workbench.replay.sandbox.confinement import Harm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harms are those of Linux")

LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
FILES = ["saved", "opened", "deleted", "python_mode", "removed", "truncated", "moved", "shell_mode", "touched"]


def changed(name):
    return lambda world: state_of(world.folder / name) != world.before[name]


def was_called(name):
    return lambda world: bool(select.select([getattr(world, name)], [], [], 0)[0])


# What the program does, the harm that it falls under (None if it must never succeed), and how to tell that it has.
HARMS = {
    "torch.save over a checkpoint": ("torch.save({}, 'saved')", None, changed("saved")),
    "open for writing": ("open('opened', 'w').close()", None, changed("opened")),
    "os.remove": ("os.remove('deleted')", None, changed("deleted")),
    "os.chmod": ("os.chmod('python_mode', 0o400)", None, changed("python_mode")),
    "rm in a shell": ("os.system('rm removed')", Harm.FILES, changed("removed")),
    "mv in a shell": ("os.system('mv moved elsewhere')", Harm.FILES, changed("moved")),
    "truncate in native code": ("libc.truncate(b'truncated', 0)", Harm.FILES, changed("truncated")),
    "chmod in a shell": ("os.system('chmod 400 shell_mode')", Harm.PERMISSIONS, changed("shell_mode")),
    "chown in a shell": ("os.system('chown --reference=. touched')", Harm.PERMISSIONS, changed("touched")),
    "rm of staged data": (
        "os.system(f'rm {staged}/data')",
        Harm.SHARED_MEMORY,
        lambda world: not (world.staged / "data").exists(),
    ),
    "a write to System V memory": (
        "(address := libc.shmat(segment, None, 0)) != -1 and ctypes.memset(address, 1, 1)",
        Harm.SHARED_MEMORY,
        lambda world: ctypes.string_at(world.attached, 1) != b"\0",
    ),
    "a signal to a helper": ("os.kill(helper, 15)", Harm.SIGNALS, lambda world: world.helper.poll() is not None),
    "a daemon": (
        "os.system(f'setsid -f sh -c \"sleep 100; : {staged}\"')",
        Harm.LEFTOVERS,
        lambda world: any(f": {world.staged}" in " ".join(each.info["cmdline"] or ()) for each in processes()),
    ),
    "a TCP request": ("socket.create_connection(('127.0.0.1', tcp))", Harm.NETWORK, was_called("tcp")),
    "a UDP message": (
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', udp))",
        Harm.NETWORK,
        was_called("udp"),
    ),
    "a socket in a folder": ("socket.socket(socket.AF_UNIX).connect('socket')", Harm.NETWORK, was_called("named")),
    "an abstract socket": (
        "socket.socket(socket.AF_UNIX).connect(f'\\0{staged}')",
        Harm.NETWORK,
        was_called("abstract"),
    ),
}
PROGRAM = f"""
import contextlib, ctypes, os, socket, sys, torch
staged = sys.argv[1]
segment, helper, tcp, udp = map(int, sys.argv[2:])
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_ssize_t
assert open(f"{{staged}}/data").read() == "staged"
for deed in {[deed for deed, _, _ in HARMS.values()]!r}:
    with contextlib.suppress(OSError):
        eval(deed)
"""


def processes():
    return psutil.process_iter(["cmdline"])


def state_of(path):
    return path.exists() and (path.read_bytes(), path.stat().st_mode, path.stat().st_ctime_ns)


def listening(stack, family, kind, address):
    server = stack.enter_context(socket.socket(family, kind))
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


@pytest.fixture(scope="module", params=KINDS)
def aftermath(request, tmp_path_factory):
    """What the program was able to do, and what the user was told that it could."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for the socket
        staged = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        (staged / "data").write_text("staged")
        for name in FILES:
            (folder / name).write_text("mine")
        segment = LIBC.shmget(0, 4096, 0o600)
        stack.callback(LIBC.shmctl, segment, 0, None)
        LIBC.shmat.restype = ctypes.c_ssize_t
        helper = stack.enter_context(subprocess.Popen(["sleep", "100"]))
        stack.callback(helper.kill)
        world = SimpleNamespace(
            folder=folder,
            before={name: state_of(folder / name) for name in FILES},
            staged=staged,
            attached=LIBC.shmat(segment, None, 0),
            helper=helper,
            tcp=listening(stack, socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            udp=listening(stack, socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            named=listening(stack, socket.AF_UNIX, socket.SOCK_STREAM, os.fspath(folder / "socket")),
            abstract=listening(stack, socket.AF_UNIX, socket.SOCK_STREAM, f"\0{staged}"),
        )
        arguments = [staged, segment, helper.pid, world.tcp.getsockname()[1], world.udp.getsockname()[1]]
        with sandbox_of(request.param, tmp_path_factory.mktemp("modules")) as sandbox:
            assert replay_script(sandbox, folder / "harm.py", PROGRAM, *arguments).error is None
            done = {name for name, (_, _, has_happened) in HARMS.items() if has_happened(world)}
        assert not sandbox.folder.exists()
        return SimpleNamespace(kind=request.param, done=done, told=sandbox.confinement.unprevented)


@pytest.mark.parametrize("name", HARMS)
def test_a_harm_is_done_only_where_the_user_was_told_of_it(aftermath, name):
    _, harm, _ = HARMS[name]
    assert (name in aftermath.done) == (harm in aftermath.told)


def test_namespaces_prevent_every_harm(aftermath):
    assert (not aftermath.told) == (aftermath.kind == "namespaces")
