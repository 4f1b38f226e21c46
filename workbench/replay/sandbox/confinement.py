"""How a sandbox is confined, and the harms that this does not prevent."""

from enum import StrEnum

from msgspec import Struct


class Harm(StrEnum):
    """Something that a replayed program might do. Each value completes "It can"."""

    FILES = "change or delete your files, through a shell command or a native library"
    PERMISSIONS = "change the permissions of your files, through a shell command or a native library"
    SHARED_MEMORY = "change or delete what is in shared memory, such as /dev/shm"
    SIGNALS = "end your other processes"
    LEFTOVERS = "leave a process of its own running"
    NETWORK = "use the network, so that each request to a server or a tracker is made again"


class Confinement(Struct, frozen=True):
    obstacle: str
    """Why namespaces cannot be used. It is empty if they can."""
    allows_network: bool
    unprevented: tuple[Harm, ...] = ()

    @property
    def has_namespaces(self) -> bool:
        return not self.obstacle

    @property
    def has_own_network(self) -> bool:
        return self.has_namespaces and not self.allows_network
