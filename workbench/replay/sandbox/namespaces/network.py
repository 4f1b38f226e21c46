"""The network of a sandbox, which has nothing but its own loopback."""

import socket
import struct
from pathlib import Path

from workbench.replay.sandbox import linux

_SET_INTERFACE_FLAGS = 0x8914
_INTERFACE_IS_UP = 1
_FAILURES = {"Ip:": "OutNoRoutes", "Tcp:": "AttemptFails", "Udp:": "NoPorts"}
"""The counters for an address that there is no route to, and for a port of the loopback on which nobody listens."""


def enter() -> None:
    """Leave the user's network. The new loopback is switched on, since `torch.distributed` needs it."""
    import fcntl  # Windows has none

    linux.unshare(linux.Namespace.NETWORK)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_IS_UP))


def failed_connections() -> int:
    """Return how often anything in this network has tried to reach an address in vain.

    Linux counts these, so a shell command or a native library is noticed too, whatever it prints.
    """
    lines = [line.split() for line in Path("/proc/self/net/snmp").read_text().splitlines()]
    total = 0
    for names, values in zip(lines[::2], lines[1::2], strict=True):
        protocol = names[0]
        if protocol in _FAILURES:
            total += int(values[names.index(_FAILURES[protocol])])
    return total
