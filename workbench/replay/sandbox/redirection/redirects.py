"""Replaces the functions that take a path with ones that go through a `ScratchFolder`.

`open` and the functions of `os` cover `pathlib`, `shutil`, NumPy and most other libraries. PyTorch, safetensors and SQLite
open files from native code, so their functions are replaced one by one. A way to write that is missing here reaches the
operating system, which refuses it only where there is Landlock.
"""

import contextlib
import functools
import glob
import importlib
import io
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from workbench.replay.sandbox.redirection.listing import Listing
from workbench.replay.sandbox.redirection.scratch import ScratchFolder

Function = Callable[..., Any]


class _PathArgument(NamedTuple):
    """An argument that is a path, and how to find the place that the function gets in its stead."""

    keyword: str
    position: int
    locate: Callable[[ScratchFolder, Path], Path]
    follows_link: bool = True
    folder_keyword: str = "dir_fd"


_READ = ScratchFolder.for_reading
_CHANGE = ScratchFolder.for_changing
_OVERWRITE = ScratchFolder.for_overwriting
_CREATE = ScratchFolder.for_creating

_OS_FUNCTIONS = {
    "stat access chdir getxattr listxattr statvfs": [_PathArgument("path", 0, _READ)],
    "lstat readlink": [_PathArgument("path", 0, _READ, follows_link=False)],
    "truncate chmod chown utime chflags setxattr removexattr": [_PathArgument("path", 0, _CHANGE)],
    "lchown lchmod": [_PathArgument("path", 0, _CHANGE, follows_link=False)],
    "mkdir mkfifo mknod": [_PathArgument("path", 0, _CREATE, follows_link=False)],
    "symlink": [_PathArgument("dst", 1, _CREATE, follows_link=False)],
    "link": [
        _PathArgument("src", 0, _CHANGE, folder_keyword="src_dir_fd"),
        _PathArgument("dst", 1, _CREATE, follows_link=False, folder_keyword="dst_dir_fd"),
    ],
}
_LIBRARY_FUNCTIONS = {
    "torch.save": _PathArgument("f", 1, _OVERWRITE),
    "torch.load": _PathArgument("f", 0, _READ),
    "torch.jit.load": _PathArgument("f", 0, _READ),
    "torch.ScriptModule.save": _PathArgument("filename", 1, _OVERWRITE),  # `torch.jit.save` calls these two
    "torch.ScriptFunction.save": _PathArgument("filename", 1, _OVERWRITE),
    "torch.export.save": _PathArgument("f", 1, _OVERWRITE),
    "torch.export.load": _PathArgument("f", 0, _READ),
    "safetensors.serialize_file": _PathArgument("filename", 1, _OVERWRITE),
    "safetensors.safe_open": _PathArgument("filename", 0, _READ),
    "sqlite3.connect": _PathArgument("database", 0, _CHANGE),
}
_NOT_FILES = ("/dev/", "/proc/", "file:", ":memory:")
"""How the names of devices begin, and those that SQLite takes in place of a path."""
_MODULES_OF_THE_IMPORT_SYSTEM = ("posix", "nt", "_io")
"""These keep their functions, so that importing stays quick."""


class _Thread(threading.local):
    is_direct = False
    """Set while the sandbox does its own work, for which it needs the real functions."""


class Redirects:
    """The replacements of one process. They stay until it ends."""

    def __init__(self, scratch: ScratchFolder) -> None:
        self._scratch = scratch
        self._thread = _Thread()
        self._opened: dict[int, Path] = {}
        """The path of each descriptor from `os.open`. `shutil.rmtree` names files relative to those of folders."""

    def install(self) -> None:
        # In this order, since modules that torch imports keep functions of `os` in default arguments.
        self._replace_python_functions()
        importlib.reload(tempfile)  # so does this one, which is imported already
        with self._directly():  # importing torch looks up thousands of paths, none of them the user's
            self._replace_library_functions()

    def _replace_python_functions(self) -> None:
        redirected: dict[Function, Function] = {
            io.open: self._open,
            os.open: self._os_open,
            os.remove: self._remove,
            os.unlink: self._remove,
            os.rmdir: self._rmdir,
            os.rename: self._rename,
            os.replace: self._rename,
            os.listdir: self._listdir,
            os.scandir: self._scandir,
        }
        for names, arguments in _OS_FUNCTIONS.items():
            for name in vars(os).keys() & names.split():
                redirected[getattr(os, name)] = functools.partial(self._call_with_places, arguments)
        replacements = {id(real): self._replacement(real, function) for real, function in redirected.items()}
        for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            abilities.update([replacements[id(real)] for real in abilities if id(real) in replacements])
        _replace_everywhere(replacements)

    def _replace_library_functions(self) -> None:
        replacements = {}
        for full_name, argument in _LIBRARY_FUNCTIONS.items():
            package, *owners, name = full_name.split(".")
            try:
                owner = functools.reduce(getattr, owners, importlib.import_module(package))
                real = getattr(owner, name)
            except (ImportError, AttributeError):
                continue  # this library, or this function of it, is not installed
            replacements[id(real)] = self._replacement(real, functools.partial(self._call_with_places, [argument]))
            setattr(owner, name, replacements[id(real)])
        _replace_everywhere(replacements)

    def _replacement(self, real: Function, redirected: Function) -> Function:
        @functools.wraps(real, updated=())
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if self._thread.is_direct:
                return real(*args, **kwargs)
            return redirected(real, *args, **kwargs)

        return replacement

    @contextlib.contextmanager
    def _directly(self) -> Iterator[None]:
        self._thread.is_direct = True
        try:
            yield
        finally:
            self._thread.is_direct = False

    def _resolve(self, name: Any, folder: int | None = None, follows_link: bool = True) -> Path | None:
        """Return the path that an argument names, or None if it is a descriptor, a buffer or a device."""
        if not isinstance(name, (str, bytes, os.PathLike)):
            return None
        text = os.fsdecode(name)
        if not text or (text.startswith(_NOT_FILES) and not text.startswith("/dev/shm/")):
            return None
        if folder is not None and folder not in self._opened:
            return None
        path = Path(text) if folder is None else self._opened[folder] / text
        with self._directly():
            return self._scratch.resolve(path, follows_link)

    def _call_with_places(self, arguments: list[_PathArgument], real: Function, /, *args: Any, **kwargs: Any) -> Any:
        positional = list(args)
        for argument in arguments:
            if argument.position < len(positional):
                positional[argument.position] = self._place(positional[argument.position], argument, kwargs)
            elif argument.keyword in kwargs:
                kwargs[argument.keyword] = self._place(kwargs[argument.keyword], argument, kwargs)
        return real(*positional, **kwargs)

    def _place(self, name: Any, argument: _PathArgument, options: dict[str, Any]) -> Any:
        follows_link = options.get("follow_symlinks", argument.follows_link)
        path = self._resolve(name, options.get(argument.folder_keyword), follows_link)
        if path is None:
            return name
        with self._directly():
            return str(argument.locate(self._scratch, path))

    def _open(self, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Open through the replaced `os.open`, so that the file keeps the name that the program gave."""
        if kwargs.get("opener") is None:
            kwargs["opener"] = functools.partial(os.open, mode=0o666)
        return real(*args, **kwargs)

    def _os_open(self, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        resolved = self._resolve(path, dir_fd, follows_link=not flags & getattr(os, "O_NOFOLLOW", 0))
        if resolved is None:
            return real(path, flags, mode, dir_fd=dir_fd)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            locate = _CREATE
        elif flags & os.O_TRUNC:
            locate = _OVERWRITE
        elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            locate = _CHANGE
        else:
            locate = _READ
        with self._directly():
            descriptor = real(str(locate(self._scratch, resolved)), flags, mode)
        self._opened[descriptor] = resolved
        return descriptor

    def _remove(self, real: Function, path: Any, *, dir_fd: int | None = None) -> None:
        resolved = self._resolve(path, dir_fd, follows_link=False)
        with self._directly():
            if resolved is None:
                real(path, dir_fd=dir_fd)
            else:
                self._scratch.remove_file(resolved)

    def _rmdir(self, real: Function, path: Any, *, dir_fd: int | None = None) -> None:
        resolved = self._resolve(path, dir_fd, follows_link=False)
        with self._directly():
            if resolved is None:
                real(path, dir_fd=dir_fd)
            else:
                self._scratch.remove_folder(resolved)

    def _rename(self, real: Function, src: Any, dst: Any, **folders: int | None) -> None:
        source = self._resolve(src, folders.get("src_dir_fd"), follows_link=False)
        target = self._resolve(dst, folders.get("dst_dir_fd"), follows_link=False)
        with self._directly():
            if source is None or target is None:
                real(src, dst, **folders)
            else:
                self._scratch.move(source, target, real)

    def _listdir(self, real: Function, path: Any = None) -> list[Any]:
        names = self._names_if_changed(path)
        return real(path) if names is None else names

    def _scandir(self, real: Function, path: Any = None) -> Any:
        names = self._names_if_changed(path)
        return real(path) if names is None else Listing(path, names)

    def _names_if_changed(self, name: Any) -> list[Any] | None:
        """Return the names in a folder, or None if the system's own listing is right."""
        folder = self._opened.get(name) if isinstance(name, int) else self._resolve("." if name is None else name)
        with self._directly():
            if folder is None or self._scratch.is_untouched(folder):
                return None
            names = self._scratch.names_in(folder)
        return [os.fsencode(each) for each in names] if isinstance(name, bytes) else list(names)


def _replace_everywhere(replacements: dict[int, Function]) -> None:
    """Replace the functions with these ids in every module, also where one has imported them under another name."""
    for module_name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType) or module_name in _MODULES_OF_THE_IMPORT_SYSTEM:
            continue
        namespace = object.__getattribute__(module, "__dict__")  # `vars` would load a module that is lazy
        for name, value in list(namespace.items()):
            if id(value) in replacements:
                namespace[name] = replacements[id(value)]
    globber = getattr(glob, "_StringGlobber", object)  # from Python 3.13, `Path.glob` keeps its functions here
    for name, value in list(vars(globber).items()):
        if isinstance(value, staticmethod) and id(value.__func__) in replacements:
            setattr(globber, name, staticmethod(replacements[id(value.__func__)]))
