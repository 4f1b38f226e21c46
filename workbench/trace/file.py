"""The trace file: a line with the format's number, then gzipped MessagePack. docs/trace-format.md describes it."""

import gzip
import os
import re
import tempfile
import zlib
from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np

from workbench.errors import WorkbenchError
from workbench.trace.checks import check
from workbench.trace.records import Source
from workbench.trace.tables import DTYPES
from workbench.trace.trace import Notes, Trace

FORMAT = 1
LARGEST = 512 << 20
"""Bytes, after decompression: twice what the recorder keeps at most."""

_SIGNATURE = b"autograd-workbench trace "


class _Content(msgspec.Struct):
    notes: Notes
    tables: dict[str, bytes]


def check_writable(path: Path) -> None:
    """Fail now rather than after the run."""
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "It is a folder")
        tempfile.TemporaryFile(dir=path.parent).close()
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, the file is either as it was or complete."""
    check_writable(path)
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(data)
        else:
            partial.write_bytes(data)
            partial.replace(path)
    except OSError as error:
        raise WorkbenchError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)


def write(trace: Trace, path: Path, also_sources: Collection[int] = ()) -> None:
    """Of the sources only those are kept that ran, or that the report points to."""
    needed = {frame.source for frame in trace.notes.frames}.union(also_sources)
    sources = [source if index in needed else Source("") for index, source in enumerate(trace.notes.sources)]
    notes = msgspec.structs.replace(trace.notes, sources=sources)
    content = msgspec.msgpack.encode(_Content(notes, {name: rows.tobytes() for name, rows in trace.tables.items()}))
    write_atomically(path, _SIGNATURE + b"%d\n" % FORMAT + gzip.compress(content, compresslevel=3, mtime=0))


def read(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            first = re.fullmatch(re.escape(_SIGNATURE) + rb"([1-9]\d*)\n", file.readline(64))
            if not first:
                raise WorkbenchError(f"{path} is not a trace file of autograd-workbench.")
            if int(first[1]) > FORMAT:
                raise WorkbenchError(
                    f"{path} has format {int(first[1])}, and this version reads up to {FORMAT}. Please upgrade."
                )
            data = gzip.GzipFile(fileobj=file).read(LARGEST + 1)
        if len(data) > LARGEST:
            raise WorkbenchError(f"{path} holds more than the limit of {LARGEST >> 20} MiB after decompression.")
        content = msgspec.msgpack.decode(data, type=_Content)
        trace = Trace(
            content.notes, {name: np.frombuffer(content.tables[name], dtype) for name, dtype in DTYPES.items()}
        )
        check(trace)
    except EOFError:
        raise WorkbenchError(f"{path} is truncated.") from None
    except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, KeyError, ValueError, RecursionError) as error:
        raise WorkbenchError(f"{path} is damaged: {error}") from None
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None
    return trace
