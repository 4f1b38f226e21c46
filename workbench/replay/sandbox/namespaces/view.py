"""Gives a process a root folder of its own, in which it finds all the user's files and can change only copies.

An overlay shows a folder as it is, and keeps every change in a second folder. One over `/` would do, but Linux lets an
ordinary user overlay no folder that has a mount below it. So such a folder is built again, name by name:

    /            built again, since /dev and /mnt/data are below it
    /home        an overlay
    /mnt         built again
    /mnt/data    an overlay
    /swapfile    the file itself, read-only

Whatever cannot be overlaid is read-only. The user's sockets cannot be reached: an overlay's socket is not the one that a
server listens on, and a folder that is built again has none.
"""

import contextlib
import os
import re
import stat
import tempfile
from pathlib import Path

from workbench.replay.sandbox import linux
from workbench.replay.sandbox.linux import Capability, Mount, Namespace

LAYERS = "layers"
"""The folder within a sandbox's that takes the changes."""

_SYSTEM_FOLDERS = (Path("/dev"), Path("/proc"), Path("/sys"))
_SHARED_MEMORY = Path("/dev/shm")
_USUAL_CAPABILITIES_OF_ROOT = 0x0000_25FB
"""The rights over files, signals, user ids and ports that root has in a container."""


def enter(folder: Path) -> None:
    """Change to the new root, for good. The sandbox's folder is the only one that is still shared with the outside."""
    current = Path.cwd()
    linux.unshare(Namespace.MOUNTS | Namespace.SHARED_MEMORY)
    view = _View(folder / LAYERS, likely_written=[current, Path.home(), Path(os.environ.get("TMPDIR", "/tmp"))])
    view.show(Path("/"))
    view.show_shared_memory()
    view.share(folder)
    linux.replace_root(view.root)
    os.chdir(current)
    _give_up_the_right_to_undo()


class _View:
    def __init__(self, layers: Path, likely_written: list[Path]) -> None:
        self._mounts = _mounts()
        self._likely_written = [path.resolve() for path in likely_written]
        layers.mkdir()
        self._on_disk = layers / "disk"
        self._in_memory = layers / "memory"
        self._on_disk.mkdir()
        self._in_memory.mkdir()
        linux.mount("tmpfs", self._in_memory, "tmpfs")
        if not _can_take_changes(self._on_disk):  # as on NFS, or in a container whose root is an overlay
            self._on_disk = self._in_memory
            if not _can_take_changes(self._in_memory):
                raise OSError(0, "overlays are not allowed")
        self.root = self._on_disk / "root"
        self.root.mkdir()
        linux.mount(self.root, self.root, flags=Mount.BIND)
        linux.mount("", self.root, flags=Mount.UNBINDABLE)  # or a read-only /tmp would contain it again

    def show(self, folder: Path) -> None:
        """Fill a folder's place in the view."""
        if folder == Path("/proc"):
            self._bind(folder)  # NVIDIA's driver writes the names of its threads there
            self._bind_read_only(folder / "sys")
        elif folder in _SYSTEM_FOLDERS:
            self._bind_read_only(folder)
        elif self._has_a_mount_below(folder):
            self._build_again(folder)
        else:
            try:
                self._overlay(folder, self._on_disk)
            except OSError:  # some file systems, such as FAT, cannot be overlaid
                self._bind_read_only(folder)

    def show_shared_memory(self) -> None:
        """Keep a data set that is staged there readable. A DataLoader's workers pass their batches through it."""
        folder = _SHARED_MEMORY.resolve()
        try:
            self._overlay(folder, self._in_memory)
        except OSError:  # something is mounted below it
            linux.mount("tmpfs", self._place_of(folder), "tmpfs")
            self._build_again(folder)

    def share(self, folder: Path) -> None:
        """Put the sandbox's own folder into the view, without the layers, which `rm -r /tmp/*` would otherwise reach."""
        linux.mount(folder, self._place_of(folder), flags=Mount.BIND)
        linux.mount("tmpfs", self._place_of(folder / LAYERS), "tmpfs", Mount.READ_ONLY)

    def _has_a_mount_below(self, folder: Path) -> bool:
        return any(folder in mount.parents for mount in self._mounts)

    def _build_again(self, folder: Path) -> None:
        for name in self._names_in(folder):
            with contextlib.suppress(OSError):  # it has just been deleted, or is not the user's to see
                self._show_entry(folder / name)

    def _names_in(self, folder: Path) -> set[str]:
        """Return the names in a folder. Those that lead to something known are found even if it may not be listed."""
        known = [*self._mounts, *self._likely_written]
        names = {path.relative_to(folder).parts[0] for path in known if folder in path.parents}
        if self._mounts.get(folder) != "autofs":  # a look at the others would have them mounted
            with contextlib.suppress(OSError):
                names.update(entry.name for entry in folder.iterdir())
        return names

    def _show_entry(self, path: Path) -> None:
        if self._mounts.get(path) == "autofs" and not self._has_a_mount_below(path):
            return  # nothing is mounted there now, and from within a namespace nothing can be
        place = self._place_of(path)
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            place.symlink_to(path.readlink())
        elif stat.S_ISDIR(mode):
            place.mkdir()
            self.show(path)
        elif stat.S_ISREG(mode):
            place.touch()
            try:
                self._bind_read_only(path)
            except OSError:
                place.unlink()  # an empty file would pass for the user's
                raise

    def _overlay(self, folder: Path, layers: Path) -> None:
        layer = Path(tempfile.mkdtemp(dir=layers))
        changes = layer / "changes"
        _make_like(folder, changes)
        # An overlay cannot copy another user's folder, such as /scratch/users above the user's own. So it gets a copy.
        for path in self._likely_written:
            for above in reversed([path, *path.parents]):
                if folder in above.parents and above.is_dir():
                    _make_like(above, changes / above.relative_to(folder))
        _mount_overlay(folder, layer, self._place_of(folder))

    def _bind(self, path: Path) -> None:
        linux.mount(path, self._place_of(path), flags=Mount.BIND | Mount.RECURSIVE)

    def _bind_read_only(self, path: Path) -> None:
        self._bind(path)
        try:
            linux.make_read_only(self._place_of(path))
        except OSError as error:  # it is in the view now, so this must not pass for an entry that can be left out
            raise SystemExit(f"read-only mounts need Linux 5.12 ({error.strerror})") from None

    def _place_of(self, path: Path) -> Path:
        return self.root / path.relative_to("/")


def _mounts() -> dict[Path, str]:
    """Return the place of each mount, with its type. Linux writes a space in a name as an octal escape."""
    mounts = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, kind, *_ = line.split(b" ")
        name = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), escaped)
        mounts[Path(os.fsdecode(name))] = kind.decode()
    return mounts


def _can_take_changes(layers: Path) -> bool:
    layer = Path(tempfile.mkdtemp(dir=layers))
    for name in ("empty", "changes", "place"):
        (layer / name).mkdir()
    try:
        _mount_overlay(layer / "empty", layer, layer / "place")
        (layer / "place" / "file").touch()
    except OSError:
        return False
    return True


def _mount_overlay(folder: Path, layer: Path, place: Path) -> None:
    """Show a folder at a place, with the changes going into the layer. Descriptors spare escaping the names."""
    (layer / "work").mkdir()
    parts = {"lowerdir": folder, "upperdir": layer / "changes", "workdir": layer / "work"}
    with contextlib.ExitStack() as stack:
        options = ["userxattr", "volatile"]  # the second spares writing to disk what is about to be discarded
        for option, path in parts.items():
            descriptor = os.open(path, os.O_PATH)
            stack.callback(os.close, descriptor)
            options.append(f"{option}=/proc/self/fd/{descriptor}")
        linux.mount("overlay", place, "overlay", options=",".join(options))


def _make_like(original: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    folder.chmod(stat.S_IMODE(original.stat().st_mode) | stat.S_IRWXU)


def _give_up_the_right_to_undo() -> None:
    """Leave the program the rights that the user has, and none to mount or to look into the process that built this."""
    for capability in Capability:
        linux.configure(linux.Setting.DROP_CAPABILITY, capability)  # or root's next command would get it back
    linux.keep_only_capabilities(_USUAL_CAPABILITIES_OF_ROOT if os.geteuid() == 0 else 0)
