"""The user's files as a sandboxed program sees them: the originals, with its own changes laid over them.

A change to `/data/best.pt` is made to its copy, `<sandbox>/files/data/best.pt`, and from then on the copy is what the
program reads. A deletion only hides the original. Nothing here writes outside the sandbox's folder.
"""

import errno
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

LARGEST_COPY = 1 << 30
"""Bytes. A larger file, such as a data set that is mapped for writing, is not copied: that could fill the disk."""
_MOST_LINKS = 40


class ScratchFolder:
    """Every method but `resolve` takes a path that `resolve` has returned."""

    def __init__(self, sandbox: Path) -> None:
        self._sandbox = sandbox
        self.copies = sandbox / "files"
        self._hidden: set[Path] = set()
        # This is asked for every folder above every file, and is slow to work out with pathlib.
        self._copy_of = functools.lru_cache(maxsize=1024)(self._find_copy)

    def resolve(self, path: Path, follow_last_link: bool = True, links_followed: int = 0) -> Path:
        """Return the absolute path without symbolic links, be they the user's or the program's."""
        if links_followed > _MOST_LINKS:
            raise _error(errno.ELOOP, path)
        anchor, *names = self._original_of(path.absolute()).parts
        resolved = Path(anchor)
        for position, name in enumerate(names, start=1):
            resolved = resolved.parent if name == ".." else resolved / name
            if position == len(names) and not follow_last_link:
                break
            location = self.for_reading(resolved)
            if location.is_symlink():
                resolved = self.resolve(resolved.parent / location.readlink(), True, links_followed + 1)
        return resolved

    def for_reading(self, path: Path) -> Path:
        """Return where the file is now: its copy if the program has changed it, and otherwise the original."""
        copy = self._copy_of(path)
        if self._is_hidden(path):
            return copy
        if not os.path.lexists(copy):
            return path
        return path if copy.is_dir() and path.is_dir() else copy

    def for_changing(self, path: Path) -> Path:
        """Return the place of the file's copy, which has the original's content if there is an original."""
        copy = self._make_room(path)
        if self._has_only_original(path):
            if _is_folder(path):
                copy.mkdir()
            elif path.lstat().st_size > LARGEST_COPY:
                raise _error(errno.EACCES, path)
            else:
                shutil.copy2(path, copy, follow_symlinks=False)
        return copy

    def for_overwriting(self, path: Path) -> Path:
        """Return the place of the file's copy, without copying content that is about to be discarded."""
        if self._has_only_original(path) and path.is_file():
            self._make_room(path).touch()
        return self.for_changing(path)

    def for_creating(self, path: Path) -> Path:
        """Return the place for a new file, folder or link."""
        if os.path.lexists(self.for_reading(path)):
            raise _error(errno.EEXIST, path)
        return self._make_room(path)

    def is_untouched(self, folder: Path) -> bool:
        """Tell whether the program has changed nothing within the folder."""
        return not self._is_hidden(folder) and not os.path.lexists(self._copy_of(folder))

    def names_in(self, folder: Path) -> list[str]:
        """Return the names in a folder: those of the originals that are not deleted, then the new ones."""
        names = [entry.name for entry in self.for_reading(folder).iterdir()]
        copy = self._copy_of(folder)
        if copy.is_dir():
            names += [entry.name for entry in copy.iterdir()]
        return [name for name in dict.fromkeys(names) if os.path.lexists(self.for_reading(folder / name))]

    def remove_file(self, path: Path) -> None:
        location = self.for_reading(path)
        if not os.path.lexists(location):
            raise _error(errno.ENOENT, path)
        if _is_folder(location):
            raise _error(errno.EISDIR, path)
        self._make_room(path).unlink(missing_ok=True)
        self._hidden.add(path)

    def remove_folder(self, path: Path) -> None:
        if self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)
        self.for_changing(path).rmdir()
        self._hidden.add(path)

    def move(self, source: Path, target: Path, rename: Callable[[Path, Path], None]) -> None:
        """Move a file with `os.rename` or `os.replace`. A folder of the user's may be of any size, and is refused."""
        location = self.for_reading(source)
        if _is_folder(location) and not location.is_relative_to(self._sandbox):
            raise _error(errno.EACCES, source)
        if _is_folder(self.for_reading(target)):
            if self.names_in(target):
                raise _error(errno.ENOTEMPTY, target)
            self.for_changing(target)
        rename(self.for_changing(source), self._make_room(target))
        self._hidden |= {source, target}

    def temporary_folder(self) -> Path:
        """Return a short name for the copy of the usual one: native code can write there, and Python finds the user's files.

        It is a link, since the copy's own path holds TMPDIR twice, and a socket's path may have only about 100 characters.
        """
        if sys.platform == "win32":
            return self._sandbox
        copy = self.for_changing(self._sandbox.parent)
        link = self._sandbox / "t"
        if not link.is_symlink():
            link.symlink_to(copy)
        return link

    def written_names(self) -> set[str]:
        """Return the names of the files that the program has written, and of the folders that it has made."""
        copies = self.copies.rglob("*")
        return {copy.name for copy in copies if not os.path.isdir(self._original_of(copy))}  # noqa: PTH112 (never raises)

    def _make_room(self, path: Path) -> Path:
        """Make the folders above the file's copy, and return the place of the copy."""
        if not self.for_reading(path.parent).is_dir():
            raise _error(errno.ENOENT, path)
        copy = self._copy_of(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return copy

    def _has_only_original(self, path: Path) -> bool:
        return self.is_untouched(path) and os.path.lexists(path)

    def _is_hidden(self, path: Path) -> bool:
        return bool(self._hidden) and not self._hidden.isdisjoint([path, *path.parents])

    def _find_copy(self, path: Path) -> Path:
        if path.is_relative_to(self._sandbox):
            return path
        drive = path.drive.replace(":", "").strip("\\")
        return self.copies.joinpath(drive, *path.parts[1:])

    def _original_of(self, path: Path) -> Path:
        """Undo `_find_copy`. A program gets to know a copy's path from `os.getcwd` or `tempfile`."""
        if not path.is_relative_to(self.copies) or path.drive:
            return path
        return Path("/") / path.relative_to(self.copies)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _error(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), str(path))
