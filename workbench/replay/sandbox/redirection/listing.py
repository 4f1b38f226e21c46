"""What `os.scandir` returns for a folder that a sandboxed program has changed. Python's own classes cannot be built."""

import os
import stat
from collections.abc import Callable, Iterable
from typing import Any, Self


class Entry:
    """Stands in for `os.DirEntry`. It asks the replaced `os.stat`, and so sees the program's changes."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        if isinstance(folder, int):
            self._descriptor: int | None = folder
            self.path = name
        else:
            self._descriptor = None
            self.path = os.path.join("." if folder is None else folder, name)  # noqa: PTH118 (it may be bytes)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._descriptor, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._has_type(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._has_type(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._has_type(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def _has_type(self, matches: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return matches(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class Listing:
    """An iterator over entries that is also a context manager."""

    def __init__(self, folder: Any, names: Iterable[Any]) -> None:
        self._entries = (Entry(folder, name) for name in names)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()
